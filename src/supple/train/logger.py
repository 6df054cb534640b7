"""What a run keeps of its progress: its episodes, rows of metrics, the latest score, and the best policy."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from supple.collect.episodes import Episodes
from supple.collect.offline import Offline
from supple.collect.source import Source
from supple.errors import FileError, warn
from supple.policy import BEST
from supple.runs.folder import RunFolder
from supple.runs.metrics import History
from supple.runs.names import SECONDS, STEP, TRAINING_SCORE
from supple.train.callbacks import Callbacks
from supple.train.progress import ProgressBar
from supple.train.score import Score, Stakes, Verdict
from supple.train.stop import Stop
from supple.train.trainer import Trainer
from supple.train.watch import Watch

SHARE_FOR_BEST = 0.1  # of the training steps, as many may be spent on confirming records
_COUNTS = ("time/episodes", "rollout/dropped_steps", "workers/restarts")


class Logger:
    def __init__(
        self, trainer: Trainer, source: Source, callbacks: Callbacks, stop: Stop, folder: RunFolder | None
    ) -> None:
        self.trainer, self.source, self.callbacks, self.stop, self.folder = trainer, source, callbacks, stop, folder
        self.config, self.policy, self.ranks = trainer.config, trainer.policy, trainer.ranks
        self.episodes = Episodes(trainer.spaces.num_envs, trainer.soundness.fields, self.config, self.ranks.size)
        self.history = History()
        self.watch = Watch(trainer, self.episodes, self.history, folder)
        self.score: Score | None = None
        self.is_doubted = False  # whatever the score, it has not been shown to reach `stop_at_return`
        self.best: float | None = None
        self.spent_on_best = 0
        self.recent_spread = 0.0  # each evaluation's variance counts half as much as the next one's
        self.waiting: dict[str, float] = {}  # for the next row
        self.logged_step = 0
        self.seconds = 0.0  # of training, over all processes that have worked on the run
        self.logged_seconds = 0.0
        self._timer = time.monotonic()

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
        if ended and self.config.stop_at_return is not None and not self.config.eval_every and self.ranks.size == 1:
            score = self._training_score([self.episodes.scored])
            if score is not None and self._shows_target(score):
                self._take_score(score, has_reached=True, may_be_best=True)

    def _training_score(self, returns_by_rank: Sequence[Sequence[float]]) -> Score | None:
        returns = [value for own in returns_by_rank for value in own]
        return Score.of(returns) if returns else None

    def _shows_target(self, score: Score) -> bool:
        """Of training episodes, as many as an evaluation has raise the hope, and as many again confirm it."""
        target = self.config.stop_at_return
        return target is not None and score.episodes >= 2 * self.config.eval_episodes and score.at_least >= target

    @property
    def has_reached(self) -> bool:
        target, score = self.config.stop_at_return, self.policy.score
        return target is not None and score is not None and score >= target and not self.is_doubted

    def stakes(self) -> Stakes:
        now, steps = self.source.clock.now, self.config.steps
        is_affordable = self.spent_on_best <= SHARE_FOR_BEST * now or (steps is not None and now >= steps)
        return Stakes(self.best, self.folder is not None and is_affordable, self.recent_spread)

    def add_verdict(self, verdict: Verdict) -> None:
        self.waiting |= verdict.evaluation.metrics()
        self.spent_on_best += verdict.spent_on_best
        self.recent_spread = math.sqrt((self.recent_spread**2 + verdict.score.spread**2) / 2)
        self._take_score(verdict.score, verdict.has_reached, verdict.may_be_best)

    def log(self, is_last: bool = False) -> None:
        """Adds a row. Without evaluations, the recent training episodes are the policy's score."""
        updater, step = self.trainer.updater, self.trainer.clock.now
        self.settle_episodes()
        updater.check_divergence()
        metrics = self.callbacks.take_metrics() | self.episodes.take_metrics() | updater.metrics(step)
        metrics |= self.trainer.adaptation.metrics()
        own = (metrics | self.source.take_metrics(), list(self.episodes.scored))
        rows, returns = zip(*self.ranks.gather(own), strict=True)
        if not self.config.eval_every and (score := self._training_score(returns)):
            self.waiting |= dict(zip(TRAINING_SCORE, score, strict=True))
            self._take_score(score, self._shows_target(score), score.episodes >= self.config.eval_episodes)
        self._add_row(step, _pooled(rows))
        for sums in updater.sums().values():
            sums.zero_()
        row = next(self.history.rows(-1))
        self.watch.look_if_due(row, is_last)
        self.callbacks.emit("on_log", row)

    def log_remainder(self) -> None:
        if self.trainer.clock.now > self.logged_step or isinstance(self.source, Offline):
            self.log(is_last=True)

    def show(self, bar: ProgressBar) -> None:
        evaluated = self.score if self.config.eval_every else None
        bar.show(self.source.clock.now, self._training_score([self.episodes.scored]), evaluated)

    def _take_score(self, score: Score, has_reached: bool, may_be_best: bool) -> None:
        if not math.isfinite(score.mean):
            return
        self.score, self.policy.score = score, score.mean
        self.is_doubted = self.config.stop_at_return is not None and not has_reached
        if has_reached:
            self.stop.ask()
        if may_be_best and (self.best is None or score.mean > self.best):
            try:
                if self.folder is not None:
                    self.policy.save(self.folder.own_path() / BEST)
                self.best = score.mean
            except FileError as error:
                warn(f"{error} Training goes on.")

    def _add_row(self, step: int, metrics: Mapping[str, float]) -> None:
        seconds = self.read_timer()
        fps = (step - self.logged_step) / max(seconds - self.logged_seconds, 1e-9)
        row = {**self.waiting, **metrics, STEP: step, SECONDS: round(seconds, 3), "time/fps": round(fps, 1)}
        self.history.add({name: value for name, value in row.items() if not math.isnan(value)})
        self.waiting, self.logged_step, self.logged_seconds = {}, step, seconds

    _SAVED = (
        "best",
        "is_doubted",
        "spent_on_best",
        "recent_spread",
        "waiting",
        "logged_step",
        "seconds",
        "logged_seconds",
    )

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self._SAVED}
        score = {"score": self.policy.score, "score_in_full": self.score and list(self.score)}
        return own | score | {"history": self.history.state_dict(), "watch": self.watch.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED})
        self.policy.score = state["score"]
        self.score = state["score_in_full"] and Score(*state["score_in_full"])
        self.history.load_state_dict(state["history"])
        self.watch.load_state_dict(state["watch"])


def _pooled(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One row from those of the ranks: their counts added, and the rest averaged."""
    columns = {name: [row[name] for row in rows if name in row] for some in rows for name in some}
    return {name: sum(values) / (1 if name in _COUNTS else len(values)) for name, values in columns.items()}
