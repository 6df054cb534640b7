"""Other libraries' checkpoints, as agents."""

from supple.importers.importing import import_checkpoint

__all__ = ["import_checkpoint"]
