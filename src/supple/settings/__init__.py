"""Working with the settings tree: reading, merging, storing and checking it."""
