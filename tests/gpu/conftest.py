"""Where there is no CUDA device, the tests marked `gpu` run on a pretend one. Those marked `real_gpu` too skip."""

from contextlib import nullcontext

import pytest
import torch

from tests.support.pretend_cuda import pretend_cuda


@pytest.fixture(autouse=True)
def _cuda(request):
    pretends = request.node.get_closest_marker("gpu") and not torch.cuda.is_available()
    with pretend_cuda() if pretends else nullcontext():
        yield
