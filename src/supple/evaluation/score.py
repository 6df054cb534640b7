"""A policy's score, how sure it is, and the tests that keep luck from stopping a run or choosing its best policy."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from supple.evaluation.evidence import Evidence

if TYPE_CHECKING:  # it imports PyTorch, which a report does without
    from supple.evaluation.rollouts import Evaluation

MARGIN = 2.0  # standard errors
MOST, MOST_ROUNDS = 40, 8  # further episodes, and evaluations, that one policy gets to confirm its return

Play = Callable[[float], "Evaluation"]  # on new seeds: `eval_episodes`, or more where so many are needed anyway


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

    def __str__(self) -> str:
        return f"{self.mean:,.1f}" + f" ± {self.error:,.1f}" * (self.episodes > 1)


class Stakes(NamedTuple):
    """What the run so far brings to an evaluation."""

    best: float | None = None  # the score to beat
    may_confirm_best: bool = True  # whether steps may be spent on a close call
    evidence: Evidence | None = None  # for `stop_at_return`
    trained: int = 0  # steps


class Verdict(NamedTuple):
    evaluation: "Evaluation"
    score: Score  # of that evaluation's episodes and any further ones
    has_reached: bool
    may_be_best: bool
    spent_on_best: int  # steps
    evidence: Evidence | None
    cost: float | None = None  # the mean over all those episodes


def judge(play: Play, stakes: Stakes) -> Verdict:
    """A record that is clear of the noise, as most are while the curve rises, costs no further episode."""
    costs = list[float]()

    def play_and_note(needed: float) -> "Evaluation":
        costs.extend((evaluation := play(needed)).costs)
        return evaluation

    return _judge_returns(play_and_note, stakes)._replace(cost=float(np.mean(costs)) if costs else None)


def _judge_returns(play: Play, stakes: Stakes) -> Verdict:
    first, best, evidence = play(0), stakes.best, stakes.evidence
    fresh, has_reached = list[float](), False
    if evidence is not None:
        affordable = stakes.trained / float(np.mean(first.lengths)) - evidence.seen
        fresh, has_reached, evidence = _confirm(first.returns, play, evidence, affordable)
    score = Score.of(first.returns + fresh)
    if fresh or best is None or not score.at_least <= best < score.mean:
        return Verdict(first, score, has_reached, True, 0, evidence)
    if not stakes.may_confirm_best:
        return Verdict(first, score, False, False, 0, evidence)
    second = play(0)
    return Verdict(first, Score.of(first.returns + second.returns), False, True, sum(second.lengths), evidence)


def _confirm(
    first: list[float], play: Play, evidence: Evidence, affordable: float
) -> tuple[list[float], bool, Evidence]:
    """Plays on for as long as this policy is on course to pass.

    The evidence may include earlier policies, so this one's own further episodes also have to be above the target.
    One that has not missed yet may play the `affordable` episodes, with which the run has played as many steps as it
    has trained. It would otherwise wait through many evaluations for the same evidence.
    """
    evidence, fresh = evidence.after(first, Score.of(first).mean), list[float]()
    usual = max(min(MOST, MOST_ROUNDS * len(first)), evidence.unseen)
    while True:
        if len(fresh) >= evidence.fewest_fresh and evidence.is_enough and Score.of(fresh).at_least >= evidence.target:
            return fresh, True, evidence
        own = Score.of(first + fresh)
        most = max(usual, affordable) if min(first + fresh) >= evidence.target else usual
        at_the_end = own.mean - MARGIN * own.error * math.sqrt(min(own.episodes / most, 1))
        to_go = max(evidence.episodes_to_go(first + fresh), 1)
        if not at_the_end >= evidence.target or to_go > most - len(fresh):
            return fresh, False, evidence
        returns = play(max(to_go, evidence.unseen) if fresh else 0).returns  # most attempts that fail do so at once
        fresh += returns
        evidence = evidence.after(returns, Score.of(first + fresh).mean)
