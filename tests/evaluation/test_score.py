import numpy as np
import pytest

from supple.evaluation.evidence import Evidence
from supple.evaluation.rollouts import Evaluation
from supple.evaluation.score import Score, Stakes, judge

RANDOM = np.random.default_rng(0)


def player(draw):
    return lambda _: Evaluation(list(draw(5)), [10] * 5, None)


def verdicts(draw, target):
    return [judge(player(draw), Stakes(evidence=Evidence(target, 5, seen=100))) for _ in range(200)]


def test_a_score_is_a_mean_and_its_standard_error():
    assert Score.of([1, 3]) == (2, 1, 2)
    assert (str(Score.of([1000, 3000])), str(Score.of([5]))) == ("2,000.0 ± 1,000.0", "5.0")


@pytest.mark.parametrize(
    "draw", [lambda n: RANDOM.normal(95, 20, n), lambda n: np.where(RANDOM.random(n) < 0.2, 20.0, 115.0)]
)
def test_a_policy_just_below_the_target_is_often_lucky_but_seldom_confirmed_and_costs_little(draw):
    found = verdicts(draw, 100)
    assert np.mean([verdict.evaluation.mean_return >= 100 for verdict in found]) > 0.2
    assert np.mean([verdict.has_reached for verdict in found]) < 0.05
    assert np.mean([verdict.score.episodes for verdict in found]) < 10


def test_a_policy_well_above_the_target_is_confirmed_and_a_steady_one_needs_no_margin():
    assert np.mean([verdict.has_reached for verdict in verdicts(lambda n: RANDOM.normal(130, 20, n), 100)]) > 0.9
    steady = verdicts(lambda n: [500.0] * n, 500)[0]
    assert (steady.has_reached, steady.score.episodes) == (True, 20)


@pytest.mark.parametrize(
    ("history", "episodes"), [({"seen": 100}, 20), ({"seen": 100, "worst": 50, "met": 9, "missed": 9}, 35), ({}, 70)]
)
def test_a_steady_policy_plays_on_where_a_good_one_has_failed_before_or_the_run_has_seen_little(history, episodes):
    verdict = judge(player(lambda n: [110.0] * n), Stakes(evidence=Evidence(100, 5, **history)))
    assert (verdict.has_reached, verdict.score.episodes) == (True, episodes)


@pytest.mark.parametrize(("trained", "expected"), [(1500, (False, 5)), (3000, (True, 80))])
def test_a_policy_a_little_above_the_target_plays_on_at_once_where_that_is_cheap_beside_the_run(trained, expected):
    evidence = Evidence(100, 5, seen=100, worst=0, met=9, missed=9)
    verdict = judge(player(lambda n: [101.0] * n), Stakes(evidence=evidence, trained=trained))
    assert (verdict.has_reached, verdict.score.episodes) == expected  # 0.95 ** 75 is under 1 in 40


def test_a_policy_that_has_collapsed_does_not_pass_on_the_evidence_of_earlier_ones():
    evidence = Evidence(100, 5, seen=100, worst=90, met=1, attempts=1, fresh=[200] * 50)
    assert evidence.is_enough
    assert not judge(player(lambda n: [95.0] * n), Stakes(evidence=evidence)).has_reached


@pytest.mark.parametrize(
    ("best", "is_affordable", "expected"),
    [(0, True, (10, True, 0)), (11, True, (10, True, 0)), (9, True, (6, True, 50)), (9, False, (10, False, 0))],
)
def test_only_a_close_record_costs_another_round(best, is_affordable, expected):
    rounds = iter([[6, 8, 10, 12, 14], [2] * 5])
    verdict = judge(player(lambda _: next(rounds)), Stakes(best, is_affordable))
    assert (verdict.score.mean, verdict.may_be_best, verdict.spent_on_best) == expected
