"""Demonstrations, in a ring of one column that grows and so never forgets."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from supple.data import Chunk, Obs, leaves
from supple.replay.ring import Ring

FIRST_SLOT = 2**48  # in a checkpoint, their chunks follow replay's from here on


class Segment(NamedTuple):
    """T steps in a row. Actions are in the learner's units."""

    obs: Obs  # [T + 1, ...]
    action: Tensor
    reward: Tensor
    terminated: bool
    ended: bool

    def digest(self) -> str:
        return hashlib.sha256(b"".join(part.cpu().numpy().tobytes() for part in leaves(self))).hexdigest()[:16]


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
        """A further call, with another rank's state, adds the segments that are not yet held."""
        stored = self._empty(state["ring"]["rows"])
        stored.load(state["ring"], ((start - FIRST_SLOT, tensors) for start, tensors in chunks))
        self.digests.update(state["digests"].split())
        if not self.used:
            self.ring, self.used = stored, int(stored.newest) + 1
            return
        held = {segment.digest() for segment in _segments(self.ring)}
        for segment in _segments(stored):
            if segment.digest() not in held:
                self.add(segment)


def _segments(ring: Ring) -> Iterator[Segment]:
    first = 0
    for last in (~ring.is_transition[: int(ring.newest) + 1]).nonzero()[:, 0].tolist():
        obs = {name: field[first : last + 1] for name, field in ring.obs.items()}
        yield Segment(obs, ring.action[first:last], ring.reward[first:last], bool(ring.terminated[last - 1]), True)
        first = last + 1
