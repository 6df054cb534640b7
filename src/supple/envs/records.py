"""What it takes to reach each copy's present state again: how its episode began, and the actions since."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

LONGEST_RECORD = 100_000  # steps of an episode; a longer one is cut on resume
TIDY_EVERY = 1000  # steps


class Records:
    """The actions are kept by the step, so that a step costs the same for any number of copies."""

    def __init__(self, count: int) -> None:
        self.beginnings: list[Mapping[str, Any] | None] = [None] * count
        self.earlier: list[list[Any]] = [[] for _ in range(count)]  # each copy's actions before `latest`
        self.latest: list[np.ndarray] = []  # each is [copy, ...]
        self.firsts = [0] * count  # where each copy's episode begins among those

    def begin(self, number: int, beginning: Mapping[str, Any] | None, actions: Sequence[Any] = ()) -> None:
        """With None, the copy has no record until its next episode."""
        self.beginnings[number], self.earlier[number], self.firsts[number] = beginning, list(actions), len(self.latest)

    def add(self, actions: np.ndarray) -> None:
        if len(self.latest) >= TIDY_EVERY:
            self._deal_out()
        self.latest.append(actions.copy())

    def _deal_out(self) -> None:
        steps, self.latest = np.array(self.latest), []
        for number, (earlier, first) in enumerate(zip(self.earlier, self.firsts, strict=True)):
            if first < len(steps):
                earlier.extend(steps[first:, number].copy())
            if self.beginnings[number] is None or len(earlier) > LONGEST_RECORD:
                self.begin(number, None)
        self.firsts = [0] * len(self.firsts)

    def stored(self) -> list[dict[str, Any] | None]:
        self._deal_out()
        pairs = zip(self.beginnings, self.earlier, strict=True)
        return [None if beginning is None else {**beginning, "actions": np.array(own)} for beginning, own in pairs]
