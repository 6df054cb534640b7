"""What a run keeps of its progress: rows of metrics, the latest score, and the best policy."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from supple.errors import FileError, warn
from supple.policy import BEST, Policy
from supple.runs.folder import RunFolder
from supple.runs.metrics import History
from supple.runs.names import EDGE_MASS_WARNING, SECONDS, STEP

_COUNTS = ("time/episodes", "rollout/dropped_steps", "workers/restarts")


def pooled(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One row from those of the ranks: their counts added, and the rest averaged."""
    columns = {name: [row[name] for row in rows if name in row] for some in rows for name in some}
    return {name: sum(values) / (1 if name in _COUNTS else len(values)) for name, values in columns.items()}


class Journal:
    def __init__(self, policy: Policy, folder: RunFolder | None) -> None:
        self.policy, self.folder = policy, folder
        self.history = History()
        self.best: float | None = None
        self.waiting: dict[str, float] = {}  # for the next row
        self.logged_step = 0
        self.seconds = 0.0  # of training, over all processes that have worked on the run
        self.logged_seconds = 0.0
        self._clock = time.monotonic()
        self._warned_of_edges = False

    def restart_clock(self) -> None:
        self._clock = time.monotonic()

    def read_clock(self) -> float:
        now = time.monotonic()
        self.seconds, self._clock = self.seconds + now - self._clock, now
        return self.seconds

    def score(self, mean_return: float) -> None:
        if not math.isfinite(mean_return):
            return
        self.policy.score = mean_return
        if self.best is None or mean_return > self.best:
            try:
                if self.folder is not None:
                    self.policy.save(self.folder.path / BEST)
                self.best = mean_return
            except FileError as error:
                warn(f"{error} Training goes on.")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        seconds = self.read_clock()
        fps = (step - self.logged_step) / max(seconds - self.logged_seconds, 1e-9)
        row = {**self.waiting, **metrics, STEP: step, SECONDS: round(seconds, 3), "time/fps": round(fps, 1)}
        self.history.add({name: value for name, value in row.items() if not math.isnan(value)})
        self.waiting, self.logged_step, self.logged_seconds = {}, step, seconds
        # A fresh critic spreads its mass evenly, so the first updates say nothing.
        if (
            row.get("train/edge_mass", 0) > EDGE_MASS_WARNING
            and row["train/n_updates"] >= 100
            and not self._warned_of_edges
        ):
            self._warned_of_edges = True
            warn(
                f"{row['train/edge_mass']:.0%} of the critic's target lies on the edges of its support, so values "
                "are cut off. Set reward_scale='auto', or widen `critic.support`."
            )

    _SAVED = ("best", "waiting", "logged_step", "seconds", "logged_seconds")

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self._SAVED}
        return own | {"score": self.policy.score, "history": self.history.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED})
        self.policy.score = state["score"]
        self.history.load_state_dict(state["history"])
