"""The stages between an eager update and a captured one, for comparing them."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from supple.learn import graphs


@contextmanager
def without_capture():
    """On a GPU, graphs are compiled but not captured."""
    with patch.object(graphs, "_captured", lambda compiled, state, _: lambda tensors: compiled(*state, *tensors)):
        yield


@contextmanager
def compiled_as_on_a_gpu():
    """On the CPU, graphs go through `torch.compile` as a GPU's do, up to the generation of code."""

    def build(graph, inputs, _):
        compiled = torch.compile(graph.trace(*inputs), backend="aot_eager", fullgraph=True, dynamic=False)
        return lambda tensors: compiled(*graph.state, *tensors)

    with patch.object(graphs.Graph, "_ahead_of_time", build):
        yield
