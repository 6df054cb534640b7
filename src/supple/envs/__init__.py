"""Adapters: every kind of environment behind one `Step`."""
