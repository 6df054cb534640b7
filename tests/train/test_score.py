import numpy as np
import pytest

from supple.collect.rollouts import Evaluation
from supple.train.score import Score, Stakes, judge

RANDOM = np.random.default_rng(0)


def player(draw):
    return lambda: Evaluation(list(draw(5)), [10] * 5, None)


def verdicts(draw, target):
    return [judge(player(draw), target, Stakes()) for _ in range(400)]


def test_a_score_is_a_mean_and_its_standard_error():
    assert Score.of([1, 3]) == (2, 1, 2)
    assert Score.of([1, 3, 5]).spread == pytest.approx(2)
    assert (str(Score.of([1000, 3000])), str(Score.of([5]))) == ("2,000.0 ± 1,000.0", "5.0")


@pytest.mark.parametrize(
    "draw", [lambda n: RANDOM.normal(95, 20, n), lambda n: np.where(RANDOM.random(n) < 0.2, 20.0, 115.0)]
)
def test_a_policy_just_below_the_target_is_often_lucky_but_seldom_confirmed_and_costs_little(draw):
    found = verdicts(draw, 100)
    assert np.mean([verdict.evaluation.mean_return >= 100 for verdict in found]) > 0.2
    assert np.mean([verdict.has_reached for verdict in found]) < 0.04
    assert np.mean([verdict.score.episodes for verdict in found]) < 10


def test_a_policy_well_above_the_target_is_confirmed_and_a_steady_one_needs_no_margin():
    assert np.mean([verdict.has_reached for verdict in verdicts(lambda n: RANDOM.normal(125, 20, n), 100)]) > 0.9
    steady = judge(player(lambda n: [500.0] * n), 500, Stakes())
    assert (steady.has_reached, steady.score.episodes) == (True, 20)


@pytest.mark.parametrize(("recent_spread", "fresh"), [(0, 15), (19, 15), (24, 25), (1000, 40)])
def test_a_steady_policy_plays_as_many_episodes_as_the_recent_spread_needs_and_no_more_than_forty(recent_spread, fresh):
    verdict = judge(player(lambda n: [110.0] * n), 100, Stakes(recent_spread=recent_spread))
    assert (verdict.has_reached, verdict.score.episodes) == (True, 5 + fresh)


def test_the_recent_spread_catches_a_policy_that_falls_too_seldom_for_twenty_episodes_to_show_it():
    random = np.random.default_rng(1)
    falling = player(lambda n: np.where(random.random(n) < 0.1, 0.0, 103.0))  # a mean of 93, and a spread of 31

    def share_confirmed(stakes):
        return np.mean([judge(falling, 100, stakes).has_reached for _ in range(1000)])

    assert share_confirmed(Stakes()) == pytest.approx(0.9**20, abs=0.03)
    assert share_confirmed(Stakes(recent_spread=31)) == pytest.approx(0.9**45, abs=0.008)


@pytest.mark.parametrize(
    ("best", "is_affordable", "expected"),
    [(0, True, (10, True, 0)), (11, True, (10, True, 0)), (9, True, (6, True, 50)), (9, False, (10, False, 0))],
)
def test_only_a_close_record_costs_another_round(best, is_affordable, expected):
    rounds = iter([[6, 8, 10, 12, 14], [2] * 5])
    verdict = judge(player(lambda _: next(rounds)), None, Stakes(best, is_affordable))
    assert (verdict.score.mean, verdict.may_be_best, verdict.spent_on_best) == expected
