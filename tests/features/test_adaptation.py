"""The settings that are `auto`, on processes whose correlation is known: xₜ₊₁ = ρ·xₜ + noise."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import supple
from supple.core.learn import target_rules
from supple.features import adaptation
from supple.features.pace import forgetting
from tests.support.agents import same_weights, tiny, trainer_of


class Drifting(gymnasium.Env):
    """Its entries are in very different units, and the last is constant. Each step pays 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (9,), np.float32), spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, rho=0.95, fails=False):
        self.rho, self.fails = rho, fails

    def observe(self):
        return np.float32([*(self.x * 10.0 ** np.arange(-4, 4)), 7])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(size=8), 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = self.rho * self.x + (1 - self.rho**2) ** 0.5 * self.np_random.normal(size=8), self.t + 1
        return self.observe(), 1.0, self.fails and self.t == 12, self.t == 12, {}


class Backups(supple.Callback):
    def on_update_start(self, run, event):
        self.last = event.batch


def agent_on(rho=0.95, fails=False, **settings):
    own = {"num_envs": 4, "learning_starts": 600, "updates_per_step": 0.05, "batch_size": 64, "resume_episodes": True}
    return tiny(Drifting, "sprint", env_kwargs={"rho": rho, "fails": fails}, **own | settings)


def latest(agent, name):
    return agent.metrics[f"train/{name}"][-1]


@pytest.mark.parametrize("rho", [0.2, 0.9])
def test_forgetting_is_one_less_the_correlation_in_any_units(rho):
    buffer = trainer_of(agent_on(rho, learning_starts=10**6).learn(1800)).replay.buffer
    assert forgetting(buffer, 4) == pytest.approx([1 - rho**lag for lag in (1, 2, 3, 4)], rel=0.12)


class Crashing(Drifting):
    """Its last entry is a contact force: faint noise, until the step that ends an episode."""

    def observe(self):
        return np.float32([*super().observe()[:-1], 1000 if self.t == 12 else self.np_random.random()])


def test_a_sensor_that_spikes_at_a_fall_counts_no_more_than_any_other():
    agent = tiny(Crashing, "sprint", num_envs=4, learning_starts=1800).learn(1808)
    expected = [(8 * (1 - 0.95**lag) + 1) / 9 for lag in (1, 2, 3, 4)]
    assert forgetting(trainer_of(agent).replay.buffer, 4) == pytest.approx(expected, rel=0.12)
    assert latest(agent, "n_step") == 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("rho", "steps"), [(0.2, 1), (0.6, 1), (0.74, 2), (0.81, 3), (0.95, 4)])
def test_a_backup_lasts_while_half_of_the_correlation_is_left(rho, steps, overlap):
    backups = Backups()
    agent = agent_on(rho, overlap=overlap, callbacks=[backups]).learn(660)
    assert latest(agent, "n_step") == steps
    assert backups.last.reward.max() == pytest.approx(sum(0.99**j for j in range(steps)))


@pytest.mark.parametrize(
    ("rho", "fails", "settings", "rule"),
    [
        (0.95, False, {}, target_rules.mean),
        (0.95, True, {}, target_rules.lowest),
        (0.2, False, {}, target_rules.lowest),
        (0.95, False, {"n_step": 1}, target_rules.lowest),
        (0.95, False, {"critic.target_rule": "own"}, target_rules.own),
    ],
)
def test_only_a_slow_task_that_cannot_fail_takes_the_mean_of_the_critics(rho, fails, settings, rule):
    assert agent_on(rho, fails, **settings).learn(660).learner.target_rule is rule


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"action_repeat": 2}, 2), ({"tracking": [(0, 1)]}, 2), ({"learning_starts": 40}, 2), ({"action_repeat": 5}, 1)],
)
def test_held_actions_set_points_and_a_short_warm_up(settings, steps):
    assert latest(agent_on(**settings).learn(660), "n_step") == steps


@pytest.mark.parametrize(("rho", "n_step", "steps"), [(0.2, "auto", 2), (0.81, "auto", 3), (0.2, 1, 1)])
def test_min_n_step_raises_what_was_measured_and_not_what_was_given(rho, n_step, steps):
    backups = Backups()
    agent_on(rho, min_n_step=2, n_step=n_step, callbacks=[backups]).learn(660)
    assert backups.last.reward.max() == pytest.approx(sum(0.99**j for j in range(steps)))


@pytest.fixture
def quick_growth(monkeypatch):
    monkeypatch.setattr(adaptation, "GROWTH_STEPS", 800)


@pytest.mark.usefixtures("quick_growth")
@pytest.mark.parametrize(
    ("rho", "settings", "gamma", "steps"),
    [
        (0.95, {}, 0.99**0.5, 4),
        (0.2, {}, 0.99, 1),
        (0.95, {"gamma": 0.99}, 0.99, 4),
        (0.95, {"gamma": 0.9, "final_gamma": "auto"}, 0.9**0.5, 4),
        (0.2, {"final_gamma": 0.5, "n_step": 3}, 0.5, 3),
    ],
)
def test_the_discount_moves_unless_it_was_given(rho, settings, gamma, steps):
    backups = Backups()
    agent_on(rho, callbacks=[backups], **settings).learn(860)
    assert backups.last.discount.min() == pytest.approx(gamma**steps)


@pytest.mark.usefixtures("quick_growth")
@pytest.mark.parametrize(
    ("rho", "fails", "settings", "first", "last"),
    [
        (0.95, True, {}, 0.99**3, 0.99**0.5),
        (0.81, True, {}, 0.99**3, 0.99),
        (0.2, True, {}, 0.99, 0.99),
        (0.95, False, {}, 0.99, 0.99**0.5),
        (0.95, True, {"gamma": 0.99}, 0.99, 0.99),
        (0.95, True, {"final_gamma": 0.999}, 0.99, 0.999),
    ],
)
def test_a_slow_task_that_can_fail_opens_with_a_shorter_horizon(rho, fails, settings, first, last):
    backups = Backups()
    agent = agent_on(rho, fails, callbacks=[backups], **settings)
    for steps, done in ((640, 0.8), (220, 1)):
        agent.learn(steps)
        gamma = 1 - (1 - first) ** (1 - done) * (1 - last) ** done
        shortest = backups.last.discount[backups.last.discount > 0].min()
        assert shortest == pytest.approx(gamma ** latest(agent, "n_step"), abs=2e-4)


def test_a_discount_given_on_resume_ends_the_shorter_opening(tmp_path):
    agent_on(fails=True).learn(640).save(tmp_path)
    assert latest(supple.Agent.load(tmp_path, Drifting).learn(40), "gamma") == pytest.approx(0.99**3)
    resumed = supple.Agent.load(tmp_path, Drifting, gamma=0.9).learn(40)
    assert trainer_of(resumed).discount == pytest.approx(0.9)


def test_pretraining_measures_the_log_stays_cautious_and_looks_far_at_once():
    env, episodes = Drifting(), []
    for seed in range(50):
        observations = [env.reset(seed=seed)[0], *(env.step(None)[0] for _ in range(12))]
        episodes += [
            {"observations": observations, "actions": [[0]] * 12, "rewards": [1] * 12, "terminations": [0] * 12}
        ]
    backups = Backups()
    agent = agent_on(callbacks=[backups])
    agent.add_demonstrations(episodes)
    assert agent.pretrain(2).learner.target_rule is target_rules.lowest
    assert backups.last.discount.min() == pytest.approx(0.99**2)
    assert latest(agent, "n_step") == 4


def test_a_discount_given_on_resume_or_over_a_runs_file_stays(tmp_path):
    agent_on(run_dir=tmp_path).learn(20).close()
    assert supple.Agent(Drifting, tmp_path / "config.yaml").config.final_gamma == "auto"
    assert supple.Agent(Drifting, tmp_path / "config.yaml", gamma=0.9).config.final_gamma is None
    assert supple.Agent.load(tmp_path, Drifting, gamma=0.9).config.final_gamma is None


@pytest.mark.usefixtures("quick_growth")
@pytest.mark.parametrize(("saved_at", "fails"), [(400, False), (700, False), (700, True)])
def test_a_run_resumes_exactly_before_and_after_the_choice(tmp_path, saved_at, fails):
    agent_on(fails=fails).learn(saved_at).save(tmp_path)
    resumed, whole = supple.Agent.load(tmp_path, Drifting).learn(900 - saved_at), agent_on(fails=fails).learn(900)
    assert same_weights(resumed, whole)
    assert (latest(resumed, "n_step"), latest(resumed, "gamma")) == (4, pytest.approx(0.99**0.5))


@pytest.mark.usefixtures("quick_growth")
def test_compiled_code_follows_the_choice_and_the_discount():
    calm = {"actor.eps": 1e-3, "critic.eps": 1e-3}  # or Adam magnifies the rounding of gradients near zero
    eager, native = (agent_on(compile=compile, **calm).learn(860).learner for compile in (False, True))
    torch.testing.assert_close(native.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)
