"""The short horizon of brief episodes, on environments whose rewards follow a script."""

import numpy as np
import pytest

import supple
from supple.features import adaptation, horizon
from tests.features.test_plateau import COPIES, WINDOW, Scripted
from tests.support.agents import same_weights, tiny

BRIEF = 20


class Timed(Scripted):
    def __init__(self, pay=(1,), length=BRIEF, is_dense=True, fails_from=np.inf):
        super().__init__(pay)
        self.length, self.is_dense, self.fails_from = length, is_dense, fails_from

    def step(self, action):
        obs, reward, *_ = super().step(action)
        is_over = self.t % self.length == 0
        reward += self.is_dense * self.t % 2 / 100
        return obs, reward, is_over and self.t > self.fails_from, is_over, {"cost": 0.0}


@pytest.fixture(autouse=True)
def in_small(monkeypatch):
    monkeypatch.setattr(adaptation, "WINDOW", WINDOW)
    monkeypatch.setattr(adaptation, "LIFE", 1)
    monkeypatch.setattr(horizon, "BRIEF", BRIEF)


def agent_on(env_kwargs, **settings):
    own = {"num_envs": COPIES, "learning_starts": 40, "updates_per_step": 0.05, "resume_episodes": True}
    return tiny(Timed, "sprint", env_kwargs=env_kwargs, log_every=WINDOW, **own | settings)


def course(agent, windows):
    """For each window, whether the horizon is short at its end."""
    gammas = [agent.learn(WINDOW)._state.features.adaptation.gamma for _ in range(windows)]
    return "".join({0.98: "s", 0.99: "-"}[gamma] for gamma in gammas)


@pytest.mark.parametrize(
    ("env_kwargs", "settings", "expected"),
    [
        ({}, {}, "ss"),
        ({"length": BRIEF + 1}, {}, "--"),
        ({"is_dense": False}, {}, "--"),
        ({"fails_from": 0}, {}, "--"),
        ({"fails_from": WINDOW // COPIES}, {}, "s-"),
        ({}, {"gamma": 0.99}, "--"),
        ({}, {"critic.target_rule": "min", "actor.reduction": "min"}, "--"),
        ({}, {"cost_limit": 1}, "--"),
        ({}, {"num_envs": 1, "safe_action": 0, "resume_episodes": False}, "--"),
    ],
    ids=["brief", "long", "sparse", "failing", "failing later", "a given discount", "no trial", "a cost", "hardware"],
)
def test_only_brief_episodes_with_dense_rewards_and_no_failure_get_it(env_kwargs, settings, expected):
    assert course(agent_on(env_kwargs, **settings), 2) == expected


@pytest.mark.parametrize(
    ("pay", "expected"),
    [
        (list(range(12)), "ssssssssss"),
        ([1] * 11 + [2], "sssssss----------"),
        ([1], "sssssss--------ss"),
        ([1] * 8 + [0], "sssssss-ss"),
    ],
    ids=["rising", "won", "in vain", "lost"],
)
def test_on_a_plateau_the_long_horizon_is_tried(pay, expected):
    assert course(agent_on({"pay": pay}), len(expected)) == expected


def test_a_slow_task_with_brief_episodes_tries_no_longer_horizon_than_gamma(monkeypatch):
    monkeypatch.setattr(adaptation, "forgetting", lambda buffer, lags: [0.01] * lags)
    monkeypatch.setattr(adaptation, "GROWTH_STEPS", WINDOW)
    assert course(agent_on({}), 9) == "sssssss--"


@pytest.mark.parametrize("saved_at", [60, WINDOW + 20])
def test_a_run_resumes_exactly_before_and_after_the_choice(tmp_path, saved_at):
    agent_on({}).learn(saved_at).save(tmp_path)
    resumed = supple.Agent.load(tmp_path, Timed).learn(2 * WINDOW - saved_at)
    assert same_weights(resumed, agent_on({}).learn(2 * WINDOW))
    assert resumed.metrics["train/gamma"][-1] == 0.98


class FailingOnce(Timed):
    def step(self, action):
        obs, reward, _, is_over, info = super().step(action)
        return obs, reward, self.t == 3 * BRIEF, is_over, info


def test_one_failure_ends_it_also_where_many_sound_episodes_have_followed():
    agent = tiny(FailingOnce, "sprint", num_envs=COPIES, learning_starts=40, updates_per_step=0.05)
    assert course(agent, 2) == "s-"
