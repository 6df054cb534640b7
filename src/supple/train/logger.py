"""What a run keeps of its progress: its episodes, rows of metrics, the latest score, and the best policy."""

import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from supple.collect.episodes import Episodes
from supple.collect.rollouts import Evaluation
from supple.collect.source import Source
from supple.errors import FileError, warn
from supple.policy import BEST
from supple.runs.folder import RunFolder
from supple.runs.metrics import History
from supple.runs.names import EDGE_MASS_WARNING, SECONDS, STEP
from supple.train.callbacks import Callbacks
from supple.train.progress import ProgressBar
from supple.train.stop import Stop
from supple.train.trainer import Trainer

_COUNTS = ("time/episodes", "rollout/dropped_steps", "workers/restarts")


class Logger:
    def __init__(
        self, trainer: Trainer, source: Source, callbacks: Callbacks, stop: Stop, folder: RunFolder | None
    ) -> None:
        self.trainer, self.source, self.callbacks, self.stop, self.folder = trainer, source, callbacks, stop, folder
        self.config, self.policy, self.ranks = trainer.config, trainer.policy, trainer.ranks
        fields = trainer.soundness.fields
        self.episodes = Episodes(trainer.spaces.num_envs, fields, self.config.log_info, self.config.eval_episodes)
        self.history = History()
        self.best: float | None = None
        self.waiting: dict[str, float] = {}  # for the next row
        self.logged_step = 0
        self.seconds = 0.0  # of training, over all processes that have worked on the run
        self.logged_seconds = 0.0
        self._timer = time.monotonic()
        self._warned_of_edges = False

    def restart_timer(self) -> None:
        self._timer = time.monotonic()

    def read_timer(self) -> float:
        now = time.monotonic()
        self.seconds, self._timer = self.seconds + now - self._timer, now
        return self.seconds

    def settle_episodes(self) -> None:
        """Tells of the episodes that have ended."""
        ended = self.episodes.settle()
        for episode in ended:
            self.callbacks.emit("on_episode", episode)
        # Several ranks go by the episodes of all, when they log.
        if ended and self.stop.at_return is not None and not self.config.eval_every and self.ranks.size == 1:
            self.stop.ask_if_enough(self._recent_return())

    def _recent_return(self) -> float | None:
        enough = self.episodes.count >= self.config.eval_episodes
        return self.episodes.mean_return(self.config.eval_episodes) if enough else None

    def add_evaluation(self, result: Evaluation) -> None:
        self.waiting |= result.metrics()
        self._score(result.mean_return)

    def log(self) -> None:
        """Adds a row. Without evaluations, the recent training episodes are the policy's score."""
        updater, step = self.trainer.updater, self.trainer.clock.now
        self.settle_episodes()
        updater.check_divergence()
        metrics = self.callbacks.take_metrics() | self.episodes.take_metrics() | updater.metrics(step)
        own = (metrics | self.source.take_metrics(), self._recent_return())
        rows, returns = zip(*self.ranks.gather(own), strict=True)
        if not self.config.eval_every and None not in returns:
            self._score(fmean(returns))
            if self.ranks.size > 1:
                self.stop.ask_if_enough(fmean(returns))
        self._add_row(step, _pooled(rows))
        for sums in updater.sums().values():
            sums.zero_()

    def log_remainder(self) -> None:
        if self.trainer.clock.now > self.logged_step:
            self.log()

    def show(self, bar: ProgressBar) -> None:
        latest = self.policy.score if self.config.eval_every else None
        bar.show(self.source.clock.now, self.episodes.mean_return(self.config.eval_episodes), latest)

    def _score(self, mean_return: float) -> None:
        if not math.isfinite(mean_return):
            return
        self.policy.score = mean_return
        if self.best is None or mean_return > self.best:
            try:
                if self.folder is not None:
                    self.policy.save(self.folder.own_path() / BEST)
                self.best = mean_return
            except FileError as error:
                warn(f"{error} Training goes on.")

    def _add_row(self, step: int, metrics: Mapping[str, float]) -> None:
        seconds = self.read_timer()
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


def _pooled(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One row from those of the ranks: their counts added, and the rest averaged."""
    columns = {name: [row[name] for row in rows if name in row] for some in rows for name in some}
    return {name: sum(values) / (1 if name in _COUNTS else len(values)) for name, values in columns.items()}
