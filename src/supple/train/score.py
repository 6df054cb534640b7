"""A policy's score, how sure it is, and the tests that keep luck from stopping a run or choosing its best policy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from supple.collect.rollouts import Evaluation

MARGIN = 2.0  # standard errors
FEWEST, MOST = 15, 40  # fresh episodes that confirm a return. Fewer would miss a policy that falls now and then.
FEWEST_ROUNDS, MOST_ROUNDS = 3, 8  # the same for a user whose episodes are so dear that an evaluation has one or two


class Score(NamedTuple):
    mean: float
    error: float  # the mean's standard error; 0 for a single episode
    episodes: int

    @classmethod
    def of(cls, returns: Sequence[float]) -> "Score":
        count, mean = len(returns), float(np.mean(returns))
        varies = math.isfinite(mean) and min(returns) < max(returns)
        return cls(mean, float(np.std(returns, ddof=1)) / math.sqrt(count) if varies else 0.0, count)

    @property
    def at_least(self) -> float:
        return self.mean - MARGIN * self.error

    @property
    def spread(self) -> float:
        """The standard deviation of the episodes' returns."""
        return self.error * math.sqrt(self.episodes)

    def __str__(self) -> str:
        return f"{self.mean:,.1f}" + f" ± {self.error:,.1f}" * (self.episodes > 1)


class Stakes(NamedTuple):
    """What the run so far brings to an evaluation."""

    best: float | None = None  # the score to beat
    may_confirm_best: bool = True  # whether steps may be spent on a close call
    recent_spread: float = 0.0  # of the episodes' returns within the evaluations before this one


class Verdict(NamedTuple):
    evaluation: Evaluation
    score: Score  # of that evaluation's episodes and any further ones
    has_reached: bool
    may_be_best: bool
    spent_on_best: int  # steps


def judge(play: Callable[[], Evaluation], target: float | None, stakes: Stakes) -> Verdict:
    """Each call of `play` gives an evaluation on new seeds.

    A record that is clear of the noise, as most are while the curve rises, costs no further episode.
    """
    first, best = play(), stakes.best
    fresh, has_reached = ([], False) if target is None else _confirm(first.returns, play, target, stakes.recent_spread)
    score = Score.of(first.returns + fresh)
    if fresh or best is None or not score.at_least <= best < score.mean:
        return Verdict(first, score, has_reached, True, 0)
    if not stakes.may_confirm_best:
        return Verdict(first, score, False, False, 0)
    second = play()
    return Verdict(first, Score.of(first.returns + second.returns), False, True, sum(second.lengths))


def _confirm(
    first: list[float], play: Callable[[], Evaluation], target: float, recent_spread: float
) -> tuple[list[float], bool]:
    """A sequential test. The episodes that raised the hope may end it, but only fresh ones can bear it out.

    Episodes in which a policy happens not to fall look alike, so it passes early only if the recent spread agrees.
    """
    fewest, most = min(FEWEST, FEWEST_ROUNDS * len(first)), min(MOST, MOST_ROUNDS * len(first))
    fresh: list[float] = []
    while True:
        seen = Score.of(first + fresh)
        if not seen.mean - MARGIN * seen.error * math.sqrt(min(seen.episodes / most, 1)) >= target:
            return fresh, False  # at this rate it would not pass in the end
        if len(fresh) >= fewest:
            score = Score.of(fresh)
            if len(fresh) >= most:
                return fresh, score.at_least >= target
            if score.mean - MARGIN * max(score.spread, recent_spread) / math.sqrt(len(fresh)) >= target:
                return fresh, True
        fresh += play().returns
