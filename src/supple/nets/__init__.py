"""Layers with an ensemble axis, encoders, actors, critics, value heads and normalisers."""
