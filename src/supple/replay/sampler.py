"""Batches: samples of replay and of demonstrations, mixed and augmented."""

from collections.abc import Sequence
from typing import Any

import torch

from supple.config import Config
from supple.data import Batch, Random, map_tensors
from supple.replay.demonstrations import Demonstrations
from supple.replay.hindsight import Hindsight
from supple.replay.ring import Ring
from supple.replay.shifts import shift_images
from supple.replay.symmetry import Symmetry
from supple.replay.windows import Windows
from supple.spaces import Groups
from supple.tape import Tape


class Sampler:
    def __init__(self, ring: Ring, groups: Groups, symmetry: Symmetry | None, config: Config) -> None:
        self.symmetry, self.config = symmetry, config
        self.images = [group for group in groups if group.kind == "image" and config.images.shift]
        self.random = Random(config.seed, "replay", ring.device)
        replay = config.replay
        self.hindsight = Hindsight(replay.hindsight, replay.hindsight_draws) if replay.hindsight else None
        self.demonstrations = Demonstrations(ring)
        self.windows = Windows(ring, self.random, self.hindsight, config)
        self.demo_windows = Windows(self.demonstrations.ring, self.random, self.hindsight, config)
        self.draws = config.batch_size // (1 + len(config.symmetry))
        if config.recurrent.memory:
            self.draws //= config.recurrent.length
        self.tape = Tape(enabled=ring.device.type == "cpu" and self.hindsight is None)

    @torch.no_grad()
    def sample(self, count: int) -> list[Batch]:
        """`count` fresh batches. They are gathered together, which costs little more than gathering one."""
        shown = round(self.config.replay.demo_fraction * self.draws) if self.demonstrations.used else 0
        self.demo_windows.ring = self.demonstrations.ring  # which is replaced as it grows
        may_change = shown or self.windows.ring.is_uneven  # in a way that a tape would not follow
        joined = self._gather(count, shown) if may_change else self.tape.run(self._gather, count, shown)
        for group in self.images:
            for obs in (joined.obs, joined.next_obs):
                obs[group.name] = shift_images(obs[group.name], group, self.config.images.shift, self.random)
        batches = [joined] if count == 1 else _split(joined, count)
        return batches if self.symmetry is None else [self.symmetry.augment(batch) for batch in batches]

    def _gather(self, count: int, shown: int) -> Batch:
        """`count` batches in one, each with `shown` demonstrations."""
        shares = ((self.windows, self.draws - shown), (self.demo_windows, shown))
        joined, *others = (windows.sample(count * draws) for windows, draws in shares if draws)
        if others:
            joined = map_tensors(lambda *parts: _interleaved(parts, count), joined, *others)
        weight = joined.weight.view(count, -1)
        return joined._replace(weight=(weight / weight.mean(1, keepdim=True).clamp(min=1e-9)).flatten())


def _interleaved(parts: tuple[torch.Tensor, ...], count: int) -> torch.Tensor:
    """Joined so that each of `count` equal pieces has its share of every part."""
    return torch.cat([part.unflatten(0, (count, -1)) for part in parts], 1).flatten(0, 1)


def _split(joined: Batch, count: int) -> list[Batch]:
    def parts(field: Any) -> Sequence[Any]:
        if isinstance(field, dict):
            return [dict(zip(field, own, strict=True)) for own in zip(*map(parts, field.values()), strict=True)]
        return field.chunk(count)

    return [Batch(*fields) for fields in zip(*map(parts, joined), strict=True)]
