"""The stages between an eager update and a captured one, for comparing them."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from supple.learn import graphs


@contextmanager
def without_capture():
    """On a GPU, graphs are compiled but not captured."""
    with patch.object(graphs, "_captured", lambda compiled, state, _: lambda tensors: compiled(*state, *tensors)):
        yield


def build_with(backend):
    """In place of `Graph._ahead_of_time`."""

    def build(graph, inputs, _):
        compiled = torch.compile(graph.trace(*inputs), backend=backend, fullgraph=True, dynamic=False)
        return lambda tensors: partial(compiled, *graph.state, *tensors)

    return build


@contextmanager
def compiled_as_on_a_gpu():
    """On the CPU, graphs go through `torch.compile` as a GPU's do, up to the generation of code."""
    with patch.object(graphs.Graph, "_ahead_of_time", build_with("aot_eager")):
        yield
