"""What the pretend device refuses. On a real one, these check the pretence."""

import pytest
import torch

pytestmark = pytest.mark.gpu

SLIPS = {
    "adding": lambda host, gpu: host + gpu,
    "adding to a view": lambda host, gpu: host + (2 * gpu)[:],
    "adding to one of several results": lambda host, gpu: host + gpu.sort().values,
    "writing to the host": lambda host, gpu: host[0].add_(gpu[0]),
    "stacking": lambda host, gpu: torch.stack([host[0], gpu[0]]),
    "indexing the host": lambda host, gpu: host[gpu.long()],
    "numpy": lambda host, gpu: gpu.numpy(),
    "pinning": lambda host, gpu: gpu.pin_memory(),
    "the host's generator": lambda host, gpu: torch.rand(2, device=gpu.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_that_the_cpu_forgives_is_caught(slip):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        SLIPS[slip](torch.ones(2), torch.ones(2, device="cuda"))


def test_values_are_real_and_a_move_is_a_copy():
    host = torch.tensor([1.0, 2.0])
    gpu = host.to("cuda").mul_(host[1])
    assert (gpu.device.type, gpu.cpu().device.type) == ("cuda", "cpu")
    assert (host.tolist(), gpu.tolist()) == ([1, 2], [2, 4])
