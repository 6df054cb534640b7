"""Large buffers, taken part by part."""

import pytest
import torch
from torch.nn import functional

from supple.accel import link, program, tiles
from supple.accel.build import toolchain
from supple.accel.program import Program
from supple.accel.team import Team
from supple.accel.trace import trace
from tests.support import programs

SEEDS = (5, 20, 48, 68, 69, 73, 74, 77)  # of functions whose steps can be cut


@pytest.fixture
def made(monkeypatch):
    """All the tiles of the programs that are built."""
    found = []

    def tiled(steps):
        steps = tiles.tiled(steps)
        found.extend(step for step in steps if isinstance(step, tiles.Tiles))
        return steps

    monkeypatch.setattr(program, "tiled", tiled)
    return found


def test_convolutions_on_a_large_batch_agree_with_pytorch_on_any_number_of_threads(made):
    @torch.enable_grad()
    def function(images, *weights):
        first, second, bias = weights = [x.detach().requires_grad_() for x in weights]
        maps = functional.conv2d(images.movedim(-1, 1) / 255, first, None, 2, 1).tanh()
        maps = functional.conv2d(maps - maps.mean(0), second, bias, 2, 1).tanh()  # the mean needs every part first
        return maps.detach(), *torch.autograd.grad(maps.square().mean(), weights)

    generator = torch.Generator().manual_seed(0)
    given = [torch.randint(256, (64, 64, 64, 3), generator=generator, dtype=torch.uint8)]
    given += [torch.randn(shape, generator=generator) / 5 for shape in ((16, 3, 3, 3), (8, 16, 3, 3), (8,))]
    native = Program(trace(function, tuple(given)), toolchain())
    alone = native.run(given, None)
    assert made
    torch.testing.assert_close(alone, list(function(*given)), rtol=1e-4, atol=1e-5)
    for threads in (2, 3, 20):
        torch.testing.assert_close(native.run(given, Team(native.runtime, threads)), alone, rtol=0, atol=0)


def test_random_functions_agree_with_pytorch_in_parts(made, monkeypatch):
    for module, name, value in (
        (tiles, "LARGE", 1),
        (tiles, "FEWEST_ROWS", 1),
        (tiles, "PARTS", 2),
        (link, "PARTS", 2),
    ):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(link, "LANES", 2)
    for seed in SEEDS:
        programs.check(seed)
    assert len(made) >= len(SEEDS)
