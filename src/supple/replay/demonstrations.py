"""Demonstrations, in a ring of one column that grows and so never forgets."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from supple.data import Chunk, Obs
from supple.replay.ring import Ring

FIRST_SLOT = 2**48  # in a checkpoint, their chunks follow replay's from here on


class Segment(NamedTuple):
    """T steps in a row. Actions are in the learner's units."""

    obs: Obs  # [T + 1, ...]
    action: Tensor
    reward: Tensor
    terminated: bool
    ended: bool


class Demonstrations:
    def __init__(self, like: Ring) -> None:
        self.ring = like
        self.ring = self._empty(2)
        self.used = 0  # rows
        self.digests: set[str] = set()  # of the whole episodes that were added

    def _empty(self, rows: int) -> Ring:
        return Ring(self.ring.obs_layout, self.ring.action.shape[1], rows, 1, self.ring.device)

    def add(self, segment: Segment) -> None:
        """It goes on from the last segment if that has not ended, and stopped where this one starts."""
        follows = bool(self.ring.is_open) and all(
            torch.equal(field[self.used - 1].cpu(), segment.obs[name][0].cpu()) for name, field in self.ring.obs.items()
        )
        first = self.used - follows
        last = first + len(segment.reward)
        if last + 1 >= self.ring.rows:
            old, self.ring = self.ring, self._empty(max(last + 2, 2 * self.ring.rows))
            for name, field in self.ring.fields.items():
                field[: self.used] = old.fields[name][: self.used]
        ring = self.ring
        for name, field in ring.obs.items():
            field[first : last + 1] = segment.obs[name]
        ring.action[first:last], ring.reward[first:last] = segment.action, segment.reward
        ring.is_transition[first:last], ring.terminated[last - 1] = True, segment.terminated
        ring.newest[0], ring.is_open[0], self.used = last, not segment.ended, last + 1

    def chunks(self) -> Iterator[Chunk]:
        return (chunk._replace(start=FIRST_SLOT + chunk.start) for chunk in self.ring.chunks())

    def state_dict(self) -> dict[str, Any]:
        return {"ring": self.ring.state_dict(), "digests": " ".join(sorted(self.digests))}

    def load(self, state: Mapping[str, Any], chunks: Iterable[tuple[int, Mapping[str, Tensor]]]) -> None:
        self.ring = self._empty(state["ring"]["rows"])
        self.ring.load(state["ring"], ((start - FIRST_SLOT, tensors) for start, tensors in chunks))
        self.used, self.digests = int(self.ring.newest) + 1, set(state["digests"].split())
