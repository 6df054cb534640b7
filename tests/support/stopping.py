"""Runs with no learner and no simulator: episodes are drawn from a known distribution, and the selector judges them."""

import heapq
from types import SimpleNamespace

import numpy as np

from supple.config import Config
from supple.core.collect.rounds import Rounds
from supple.evaluation.rollouts import Evaluation
from supple.evaluation.score import judge
from supple.evaluation.selector import Selector


def two_outcomes(share, bad, good, lengths=(100, 100), noise=0.0):
    """An episode's return and length. That share of them goes badly."""

    def draw(random, step):
        is_good = int(random.random() >= share)
        return (bad, good)[is_good] + noise * random.standard_normal(), lengths[is_good]

    return draw


def endings(draw, copies, random):
    """For each episode as it ends: the run's steps, its environment, its return and its length."""
    under_way = [(length, env, value, length) for env in range(copies) for value, length in [draw(random, 0)]]
    heapq.heapify(under_way)
    while True:
        now, env, value, length = under_way[0]
        yield now * copies, env, value, length
        value, length = draw(random, now * copies)
        heapq.heapreplace(under_way, (now + length, env, value, length))


def new_selector(target, eval_every, ranks=1):
    config = Config(stop_at_return=target, eval_episodes=5, eval_every=eval_every)
    return Selector(config, SimpleNamespace(score=None), lambda: None, None, ranks)


def stop_by_training(draw, target, steps, seed, copies=1):
    """The step at which the run stops, or None."""
    selector, rounds, lengths = new_selector(target, 0), Rounds(copies), np.ones(copies)
    for step, env, value, _ in endings(draw, copies, np.random.default_rng(seed)):
        if step > steps:
            break
        rounds.add(np.array([env]), np.array([value]), np.array([True]), lengths)
        if rounds.complete:
            selector.add_rounds([rounds.take()])
        if selector.has_reached:
            return step
    return None


def stop_by_evaluations(draw, target, steps, seed, every=10_000):
    """The steps of training and of evaluation that the run has taken when it stops, or None."""
    selector, random, played = new_selector(target, every), np.random.default_rng(seed), []

    def play(needed):
        returns, lengths = zip(*(draw(random, step) for _ in range(5)), strict=True)
        played.extend(lengths)
        return Evaluation(list(returns), list(lengths), None)

    for step in range(every, steps + 1, every):
        selector.take_verdict(judge(play, selector.stakes(step)))
        if selector.has_reached:
            return step + sum(played)
    return None
