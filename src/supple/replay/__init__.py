"""The ring of stored steps, and the batches that are built from it."""
