"""A policy as a file that runs without supple."""

SUFFIXES = (".onnx", ".c", ".pt2")
