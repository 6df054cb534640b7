import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import supple
from tests.support.agents import tiny, trainer_of
from tests.support.envs import Sampled

BOX = spaces.Box(-1, 1, (2,), np.float32)


def explore(envs, steps, recipe="ddpg", **settings):
    """[step, env, action] at one observation, less the policy's own action there."""
    agent = tiny(supple.Spaces(BOX, BOX, envs), recipe, **{"random_steps": 0, "replay.capacity": 10_000} | settings)
    obs = np.random.default_rng(0).normal(size=(envs, 2))
    return agent, np.array([agent.act(obs) for _ in range(steps)]) - agent.predict(obs)[0]


def correlation(noise):
    return np.corrcoef(noise[:-1].ravel(), noise[1:].ravel())[0, 1]


def test_gaussian_noise_has_its_sigma_and_no_memory():
    _, noise = explore(500, 6, exploration={"noise": {"kind": "gaussian", "sigma": 0.05}})
    assert (noise.std(), correlation(noise)) == (pytest.approx(0.05, rel=0.05), pytest.approx(0, abs=0.05))


def test_ornstein_uhlenbeck_noise_decays_and_restarts_with_the_episode():
    agent, noise = explore(500, 30, exploration={"noise": {"kind": "ou", "sigma": 0.2, "theta": 20}})
    assert noise[0].std() == pytest.approx(0.2 * 0.01**0.5, rel=0.1)
    assert correlation(noise[15:]) == pytest.approx(1 - 20 * 0.01, abs=0.03)
    agent.act(np.zeros((500, 2)), episode_start=True)
    assert trainer_of(agent).explorer.added.std() == pytest.approx(0.02, rel=0.1)


def test_a_mix_gives_each_environment_one_kind_by_weight_for_an_episode():
    _, noise = explore(2000, 3, exploration={"noise": [{"kind": "none", "weight": 3}, {"kind": "gaussian"}]})
    quiet = (noise == 0).all(-1)
    assert quiet.mean() == pytest.approx(0.75, abs=0.04)
    assert (quiet == quiet[0]).all()


def test_parameter_noise_holds_for_an_episode_at_its_distance_and_spares_the_norms():
    agent, noise = explore(6, 2, actor={"norm": "layer"}, exploration={"noise": {"kind": "parameter", "sigma": 0.1}})
    np.testing.assert_array_equal(noise[0], noise[1])
    parameter_noise, obs = trainer_of(agent).explorer.parameter_noise, np.random.default_rng(0).normal(size=(6, 2))
    first, inputs = dict(parameter_noise.offsets), ({"obs": torch.tensor(obs).float()}, torch.zeros(6, 0))
    for offsets in first.values():
        assert not any("norms" in name for name in offsets)
        changed = {name: weight + offsets.get(name, 0) for name, weight in agent.learner.actor.named_parameters()}
        moved = torch.func.functional_call(agent.learner.actor, changed, inputs)[0] - agent.learner.actor(*inputs)[0]
        assert moved.norm(dim=1).mean().item() == pytest.approx(0.1, rel=0.03)
    agent.act(obs, episode_start=[True] + [False] * 5)
    assert [parameter_noise.offsets[env] is first[env] for env in range(6)] == [False] + [True] * 5


def test_held_noise_lasts_k_steps_with_odds_of_one_over_k_squared():
    _, noise = explore(3000, 4, "sac", exploration={"hold": 3})
    steps_held = np.cumprod((noise == noise[0]).all(-1), 0).sum(0)
    np.testing.assert_allclose(np.bincount(steps_held) / 3000, np.array([0, 36, 9, 4]) / 49, atol=0.025)


@pytest.mark.parametrize(("warmup_std", "std"), [(None, 3**-0.5), (0.1, 0.1)])
def test_warm_up_actions_are_uniform_or_a_squashed_gaussian(warmup_std, std):
    _, actions = explore(2000, 1, random_steps=10, actor={"zero_head": True}, exploration={"warmup_std": warmup_std})
    assert actions.std() == pytest.approx(std, rel=0.05)


def test_predict_is_deterministic_unless_asked_and_act_explores():
    agent, obs = tiny(supple.Spaces(BOX, BOX), random_steps=0), np.zeros(2)
    np.testing.assert_array_equal(agent.predict(obs)[0], agent.predict(obs)[0])
    assert (agent.predict(obs, deterministic=False)[0] != agent.predict(obs, deterministic=False)[0]).all()
    assert (agent.act(obs) != agent.act(obs)).all()


@pytest.mark.parametrize(("reward", "share"), [(lambda t: -1.0, 1 / 2), (lambda t: float(t), 1 / 17)])
@pytest.mark.filterwarnings("ignore:The environment")
def test_a_noise_fades_only_as_rewards_differ_and_its_share_is_saved(reward, share, tmp_path):
    def env():
        steps = itertools.count(1)
        return gymnasium.wrappers.TransformReward(Sampled(), lambda _: reward(next(steps)))

    noise = [{"kind": "ou", "fade": 100}, {"kind": "none"}]
    agent = tiny(env, num_envs=2, updates_per_step=0, exploration={"noise": noise}).learn(400)
    assert agent.metrics["rollout/fading_noise_share"] == [pytest.approx(share, rel=0.01)]
    agent.save(tmp_path)
    explorer = trainer_of(supple.Agent.load(tmp_path, env)).explorer
    chosen = []
    for _ in range(500):
        explorer.restart(torch.ones(2, dtype=torch.bool))
        explorer.act({"obs": torch.zeros(2, 3)}, at_random=False)
        chosen += (explorer.choice == 0).tolist()
    assert np.mean(chosen) == pytest.approx(share, abs=0.04)


SEARCHING = {"noise": [{"kind": "gaussian", "sigma": 0.5, "fade": 1e9}, {"kind": "none"}]}


def test_a_fading_noise_ends_within_an_episode_that_does_not(monkeypatch):
    monkeypatch.setattr("supple.core.collect.exploration.LONGEST_SEARCH", 5)
    _, noise = explore(200, 8, exploration=SEARCHING)
    assert (noise != 0).any(-1).mean(1) == pytest.approx([0.5] * 5 + [0] * 3, abs=0.1)


def test_the_score_of_one_environment_leaves_out_the_episodes_that_searched():
    still = {"actor.zero_head": True, "updates_per_step": 0, "random_steps": 0, "log_every": 70}
    agent = tiny(Sampled, "ddpg", exploration=SEARCHING, **still).learn(350)
    assert agent.metrics["rollout/ep_rew_mean"][-1] < -0.5
    assert set(agent.metrics["rollout/score"]) == {0}


def test_the_default_searches_alike_with_one_copy_of_your_own_and_with_a_shipped_id():
    own, shipped = (supple.Agent(env, compile=False).config for env in (Sampled, "Pendulum-v1"))
    assert (own.num_envs, shipped.num_envs) == (1, 16)
    assert own.exploration == shipped.exploration
    assert own.exploration.noise


@pytest.mark.parametrize(
    "real", [{"control_period": 0.01}, {"safe_action": 0}, {"base": lambda obs: np.zeros(2)}, {"cost_limit": 1}]
)
def test_a_run_on_hardware_does_not_search_unless_it_is_told_to(real):
    assert not supple.Agent(Sampled, compile=False, **real).config.exploration.noise
    assert supple.Agent(Sampled, compile=False, exploration=SEARCHING, **real).config.exploration.noise


def start_of(env, recipe, **settings):
    temperature = supple.Agent(env, recipe, compile=False, **settings).config.temperature
    return temperature.initial, temperature.in_backup


def test_only_several_joints_in_simulation_start_wide(tmp_path):
    narrow = (0.01, True)
    assert start_of(Sampled, "sprint", run_dir=tmp_path) == (0.1, False)
    assert start_of("Pendulum-v1", "sprint") == start_of("CartPole-v1", "sprint") == narrow
    assert start_of(Sampled, "frugal") == (0.1, True)
    assert start_of(Sampled, "frugal", safe_action=0) == start_of("Pendulum-v1", "frugal") == narrow
    for recipe in ("sprint", tmp_path / "config.yaml"):
        assert start_of(Sampled, recipe, temperature={"learn": False}) == narrow
        assert start_of(Sampled, recipe, safe_action=0) == start_of(Sampled, recipe, cost_limit=1) == narrow
        assert start_of(Sampled, recipe, safe_action=0, temperature={"initial": 0.2})[0] == 0.2


@pytest.mark.parametrize(("learned", "on_hardware"), [(0.003, 0.003), (0.08, 0.01)])
def test_a_run_that_moves_to_hardware_keeps_its_alpha_unless_that_is_still_wide(learned, on_hardware, tmp_path):
    simulated = tiny(Sampled, "sprint").learn(100)
    simulated.learner.temperature.log_alpha.detach().fill_(np.log(learned))
    simulated.save(tmp_path)
    assert supple.Agent.load(tmp_path, Sampled).learner.temperature.alpha() == pytest.approx(learned)
    assert supple.Agent.load(tmp_path, Sampled, safe_action=0).learner.temperature.alpha() == pytest.approx(on_hardware)


def test_a_simulated_run_that_moves_to_hardware_stops_searching(tmp_path):
    tiny(Sampled, "sprint", run_dir=tmp_path).learn(10).close()
    assert supple.Agent.load(tmp_path, Sampled).config.exploration.noise
    assert not supple.Agent.load(tmp_path, Sampled, safe_action=0).config.exploration.noise
    assert not supple.Agent(Sampled, tmp_path / "config.yaml", safe_action=0).config.exploration.noise
    assert supple.Agent.load(tmp_path, Sampled, safe_action=0, exploration=SEARCHING).config.exploration.noise
