"""The selector: it keeps the policy's score, saves the best policy, and stops the run at `stop_at_return`."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from supple.config import Config
from supple.errors import FileError, warn
from supple.evaluation.evidence import Evidence
from supple.evaluation.score import Score, Stakes, Verdict
from supple.policy import BEST, Policy
from supple.store.folder import RunFolder

SHARE_FOR_BEST = 0.1  # of the training steps, as many may be spent on confirming records
MOST_AHEAD = 1000  # rounds that one rank keeps while it waits for the others


class Selector:
    """It goes by evaluations (`take_verdict`) or, in a run without them, by training episodes (`add_rounds`).

    Every score passes through `_take`, which alone decides what is best and what stops the run.
    """

    def __init__(
        self, config: Config, policy: Policy, stop: Callable[[], None], folder: RunFolder | None, ranks: int = 1
    ) -> None:
        self.config, self.policy, self.stop, self.folder = config, policy, stop, folder
        target = config.stop_at_return
        self.evidence = None if target is None else Evidence(target, config.eval_episodes)
        self.score: Score | None = None
        self.is_doubted = False  # whatever the score, it has not been shown to reach `stop_at_return`
        self.is_outdated = False  # an evaluation has been skipped since
        self.best: float | None = None
        self.limit_of_best = config.cost_limit  # the `cost_limit` that the best policy was held to
        self.spent_on_best = 0
        self.training_cost: Callable[[], float | None] = lambda: None  # of a recent episode, under `cost_limit`
        self.recent: list[float] = []  # the returns of the training episodes that stand for the policy
        self.ahead = [deque[Sequence[float]](maxlen=MOST_AHEAD) for _ in range(ranks)]

    @property
    def has_reached(self) -> bool:
        target, score = self.config.stop_at_return, self.policy.score
        return target is not None and score is not None and score >= target and not self.is_doubted

    @property
    def training_score(self) -> Score | None:
        return Score.of(self.recent) if self.recent else None

    def take_up(self, best: float | None) -> None:
        """The score of the folder's best policy. One that was held to a looser `cost_limit` gives way to any other."""
        self.best = None if self._is_tighter_than(self.limit_of_best) else best

    def _is_tighter_than(self, limit: float | None) -> bool:
        return limit is not None and self.config.cost_limit is not None and self.config.cost_limit < limit

    def stakes(self, step: int) -> Stakes:
        """What an evaluation at this step has to know."""
        steps = self.config.steps
        is_affordable = self.spent_on_best <= SHARE_FOR_BEST * step or (steps is not None and step >= steps)
        return Stakes(self.best, self.folder is not None and is_affordable, self.evidence, step)

    def take_verdict(self, verdict: Verdict) -> None:
        self.spent_on_best += verdict.spent_on_best
        self.evidence, self.is_outdated = verdict.evidence, False
        self._take(verdict.score, verdict.has_reached, verdict.may_be_best, verdict.cost)

    def skip_evaluation(self) -> None:
        """Episodes that miss the target before any has met it only count as seen. Training has shown such ones."""
        self.is_outdated = True
        self.evidence = self.evidence and self.evidence._replace(seen=self.evidence.seen + self.config.eval_episodes)

    def add_rounds(self, by_rank: Sequence[Sequence[Sequence[float]]]) -> None:
        """Each rank's new rounds of training episodes. Ranks count alike, as the environments within a round do."""
        for waiting, rounds in zip(self.ahead, by_rank, strict=True):
            waiting.extend(rounds)
        while all(self.ahead):
            returns = [value for waiting in self.ahead for value in waiting.popleft()]
            self.recent = (self.recent + returns)[-max(2 * self.config.eval_episodes, len(returns)) :]
            if self.evidence is not None and not self.config.eval_every:
                self.evidence = self.evidence.after(returns, math.fsum(self.recent) / len(self.recent))
        if not self.config.eval_every and self._training_shows_target():
            self.take_training_score()

    def take_training_score(self) -> Score | None:
        """Makes the recent training episodes the policy's score."""
        if (score := self.training_score) is not None:
            self._take(score, self._training_shows_target(), score.episodes >= self.config.eval_episodes)
        return score

    def _training_shows_target(self) -> bool:
        evidence = self.evidence
        return evidence is not None and evidence.is_enough and Score.of(self.recent).mean >= evidence.target

    def _take(self, score: Score, has_reached: bool, may_be_best: bool, cost: float | None = None) -> None:
        """Where no evaluation gives a `cost`, that of the training episodes counts."""
        if not math.isfinite(score.mean):
            return
        cost = self.training_cost() if cost is None else cost
        if self.config.cost_limit is not None and (cost is None or cost > self.config.cost_limit):
            has_reached = may_be_best = False
        self.score, self.policy.score = score, score.mean
        self.is_doubted = not has_reached
        if has_reached:
            self.stop()
        if may_be_best and (self.best is None or score.mean > self.best):
            try:
                if self.folder is not None:
                    self.policy.save(self.folder.own_path() / BEST)
                self.best, self.limit_of_best = score.mean, self.config.cost_limit
            except FileError as error:
                warn(f"{error} Training goes on.")

    _SAVED = ("best", "is_doubted", "is_outdated", "spent_on_best", "recent")

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED} | {
            "score": self.policy.score,
            "limit_of_best": self.limit_of_best,
            "score_in_full": self.score and list(self.score),
            "evidence": self.evidence and list(self.evidence),
            "ahead": [list(waiting) for waiting in self.ahead],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED})
        self.recent, self.policy.score = list(self.recent), state["score"]
        self.score = state["score_in_full"] and Score(*state["score_in_full"])
        self.limit_of_best = state.get("limit_of_best")
        self.is_doubted |= self._is_tighter_than(self.limit_of_best)
        if len(state["ahead"]) == len(self.ahead):
            self.ahead = [deque(waiting, MOST_AHEAD) for waiting in state["ahead"]]
        if self.evidence is not None and state["evidence"]:
            stored = Evidence(*state["evidence"])._replace(eval_episodes=self.config.eval_episodes)
            self.is_doubted |= stored.target < self.evidence.target
            self.evidence = stored if stored.target == self.evidence.target else self.evidence
