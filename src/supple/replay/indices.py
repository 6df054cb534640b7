"""Which stored transitions a batch is made of.

A way of sampling has two phases. `draw` makes random numbers, with the samples on their last axis, and `locate` turns
any slice of them into rows of the buffer, with no further randomness and no read-back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from supple.config import Config
from supple.data import Random, take
from supple.replay.buffer import ReplayBuffer

# A draw may land on a row that is no transition, so each sample takes the first of several that does not.
# Moving to a neighbouring row would favour episodes' ends, and bias the value of a chance termination.
CANDIDATES = 4


class Numbers(NamedTuple):
    """Each is [candidate, sample]."""

    env: Tensor  # an index; or in [0, 1), where the environments differ in pace
    position: Tensor  # from 0, the oldest row, to 1, the newest


class Uniform:
    """Every stored transition alike."""

    wants_errors = False  # whether the odds follow the critics' errors

    def __init__(self, history: int) -> None:
        self.history = history

    def draw(self, buffer: ReplayBuffer, random: Random, size: int) -> Numbers:
        env = random.uniform(CANDIDATES, size) if buffer.is_uneven else random.integers(buffer.envs, CANDIDATES, size)
        return Numbers(env, random.uniform(CANDIDATES, size))

    def locate(self, buffer: ReplayBuffer, numbers: Numbers) -> tuple[Tensor, Tensor]:
        """The row number and the environment of each sample."""
        env = _by_rows_stored(buffer, numbers.env) if numbers.env.is_floating_point() else numbers.env
        newest = take(buffer.newest, env)
        # Once the buffer has wrapped, its oldest rows have lost their history.
        stored = torch.where(newest < buffer.rows, newest, buffer.rows - self.history)
        row = newest - stored + (numbers.position * stored).long()
        first = take(buffer.is_transition, buffer.slot(row, env)).max(0, keepdim=True).indices
        return row.gather(0, first)[0], env.gather(0, first)[0]

    def sample(self, buffer: ReplayBuffer, random: Random, size: int) -> tuple[Tensor, Tensor]:
        return self.locate(buffer, self.draw(buffer, random, size))

    def take_errors(self, error: Tensor) -> None:
        """Each row's error in the update just made, if `wants_errors`."""


class Recent(Uniform):
    """With a density of (position from oldest to newest) to the power `recency`."""

    def __init__(self, history: int, recency: float) -> None:
        super().__init__(history)
        self.exponent = 1 / (1 + recency)

    def locate(self, buffer: ReplayBuffer, numbers: Numbers) -> tuple[Tensor, Tensor]:
        return super().locate(buffer, numbers._replace(position=numbers.position**self.exponent))


def make_indices(config: Config) -> Uniform:
    return Recent(config.history, config.replay.recency) if config.replay.recency else Uniform(config.history)


def _by_rows_stored(buffer: ReplayBuffer, uniform: Tensor) -> Tensor:
    """Environments in proportion to their rows, or the few steps of a slow or lost worker would be drawn too often."""
    ends = buffer.newest.clamp(0, buffer.rows).cumsum(0)
    return torch.bucketize(uniform * ends[-1], ends[:-1], right=True)
