"""Runs compared on one page. Nothing here imports PyTorch or a run's code, or takes a run's lock."""
