"""Collecting, updating, evaluating and logging."""
