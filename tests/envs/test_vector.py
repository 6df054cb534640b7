"""Gymnasium's vector environments, EnvPool's, and Stable-Baselines3's."""

from functools import partial

import envpool
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import supple
from supple.errors import EnvError
from tests.support import simulators as sim
from tests.support.agents import same_weights, tiny, trainer_of
from tests.support.envs import Constant, Counter

STEPS = 60
COUNTERS = [partial(Counter, length) for length in sim.LENGTHS]
modes = pytest.mark.parametrize("mode", AutoresetMode)


def as_dict(env):
    space = spaces.Dict(first=sim.PAIR, second=sim.PAIR)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: {"first": obs, "second": obs}, space)


def as_tuple(env):
    return gymnasium.wrappers.TransformObservation(env, lambda obs: (obs, obs), spaces.Tuple([sim.PAIR] * 2))


def counters(wrap):
    return [lambda make=make: wrap(make()) for make in COUNTERS]


class Altered(gymnasium.vector.VectorEnv):
    """A same-step vector whose final observation has another key, or none."""

    def __init__(self, key, metadata):
        self.inner = SyncVectorEnv(COUNTERS, autoreset_mode=AutoresetMode.SAME_STEP)
        self.key, self.metadata, self.num_envs = key, metadata, self.inner.num_envs
        self.single_observation_space, self.single_action_space = sim.PAIR, Counter.action_space
        self.reset = self.inner.reset

    def step(self, actions):
        *values, info = self.inner.step(actions)
        return *values, {self.key: info["final_obs"]} if self.key and "final_obs" in info else {}


@modes
@pytest.mark.parametrize("wrap", [lambda env: env, as_dict, as_tuple])
def test_replay_holds_the_same_transitions_in_each_autoreset_mode(mode, wrap):
    # Without `copy`, a vector writes each observation over the last.
    agent = tiny(SyncVectorEnv(counters(wrap), copy=False, autoreset_mode=mode)).learn(STEPS)
    for group in trainer_of(agent).replay.buffer.obs:
        sim.assert_true_replay(agent, group)
    assert agent.step_count == sum(map(len, sim.stored_transitions(agent)))
    sim.assert_whole_episodes(agent.evaluate(6))


@modes
def test_episodes_and_info_leave_out_the_steps_that_only_reset(mode):
    agent = tiny(SyncVectorEnv([Counter] * 2, autoreset_mode=mode), log_info=["t"]).learn(12)
    expected = {"rollout/ep_len_mean": [3], "rollout/ep_rew_mean": [(6 + 36) / 2], "time/episodes": [4], "info/t": [2]}
    assert {name: agent.metrics[name] for name in expected} == expected


@modes
def test_success_is_read_from_the_step_that_ends_an_episode(mode):
    class Succeeding(Counter):
        def step(self, action):
            *values, _ = super().step(action)
            return *values, {"is_success": values[2]}

    agent = tiny(SyncVectorEnv([partial(Succeeding, length) for length in sim.LENGTHS], autoreset_mode=mode))
    assert agent.evaluate(6).success_rate == 0.5


@modes
def test_info_may_be_a_list(mode):
    env = gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv(counters(as_dict), autoreset_mode=mode))
    sim.assert_true_replay(tiny(env).learn(STEPS))


def test_vectors_of_one_class_keep_their_own_modes():
    for env in [SyncVectorEnv(COUNTERS, autoreset_mode=mode) for mode in AutoresetMode]:
        sim.assert_true_replay(tiny(env).learn(STEPS))


def test_a_vector_of_processes():
    env = AsyncVectorEnv(COUNTERS, autoreset_mode=AutoresetMode.SAME_STEP)
    try:
        sim.assert_true_replay(tiny(env).learn(STEPS))
    finally:
        env.close()


def test_a_same_step_vector_with_no_final_observation_loses_only_its_time_outs():
    with pytest.warns(supple.SuppleWarning, match="no final observation") as caught:
        agent = tiny(Altered(None, {"autoreset_mode": AutoresetMode.SAME_STEP})).learn(STEPS)
    assert len(caught) == 1
    sim.assert_true_replay(agent, final=False)


def test_a_vector_in_the_style_before_gymnasium_1():
    sim.assert_true_replay(tiny(Altered("final_observation", {})).learn(STEPS))


def test_gymnasiums_own_vectorised_cart_pole():
    agent = tiny(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")).learn(200)
    assert_cart_pole(agent)


def assert_cart_pole(agent):
    """Each stored step follows the cart's Euler rule, which a reset would break, and ends where the pole falls."""
    stored = [step for own in sim.stored_transitions(agent) for step in own]
    assert len(stored) == agent.step_count
    assert any(terminated for *_, terminated in stored)
    for obs, reward, after, terminated in stored:
        assert after[0] == pytest.approx(obs[0] + 0.02 * obs[1], abs=1e-6)
        assert (reward, terminated) == (1, abs(after[2]) > np.radians(12))
    result = agent.evaluate(5)
    assert result.returns == result.lengths


@pytest.mark.parametrize(
    "make",
    [
        lambda: "envpool:CartPole-v1",
        lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4),
        lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(envpool.make_gymnasium("CartPole-v1", num_envs=4)),
    ],
    ids=["id", "instance", "wrapped"],
)
@pytest.mark.filterwarnings("error:EnvPool seeds")
def test_envpool(make):
    assert_cart_pole(tiny(make(), num_envs=4).learn(200))


def test_an_envpool_id_follows_the_seed():
    first, again, other = (tiny("envpool:Pendulum-v1", num_envs=2, seed=seed).learn(40) for seed in (1, 1, 2))
    assert same_weights(first, again)
    starts = [own[0][0] for agent in (first, other) for own in sim.stored_transitions(agent)]
    assert len(set(starts)) == 4
    assert first.evaluate(1, seed=3).returns == first.evaluate(1, seed=3).returns != first.evaluate(1, seed=4).returns


def test_an_envpool_id_takes_env_kwargs():
    assert tiny("envpool:Pendulum-v1", env_kwargs={"max_episode_steps": 7}).evaluate(2).lengths == [7, 7]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: "envpool:Pendulun-v1", {}, "Did you mean 'Pendulum-v1'"),
        (lambda: "envpool:Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "env_kwargs"),
        (lambda: "envpool:Pendulum-v1", {"wrappers": [as_dict]}, "cannot wrap an EnvPool id"),
        (lambda: envpool.make_gymnasium("Pendulum-v1", num_envs=4, batch_size=2), {}, "asynchronous"),
        (lambda: envpool.make_dm("Pendulum-v1"), {}, 'env_type="gymnasium"'),
    ],
)
def test_an_unusable_envpool_is_refused(make, settings, message):
    with pytest.raises(EnvError, match=message):
        tiny(make(), **settings)


@pytest.mark.parametrize("wrap", [Monitor, as_dict, as_tuple])
def test_stable_baselines(wrap):
    agent = tiny(DummyVecEnv(counters(wrap))).learn(STEPS)
    for group in trainer_of(agent).replay.buffer.obs:
        sim.assert_true_replay(agent, group)
    sim.assert_whole_episodes(agent.evaluate(6))


def test_stable_baselines_wrappers_shape_the_final_observation():
    agent = tiny(VecFrameStack(VecMonitor(DummyVecEnv([Counter])), 2), log_info=["t"]).learn(6)
    assert sim.stored_transitions(agent)[0][-1] == ((1, 1, 1, 2), 13, (1, 2, 1, 3), False)
    assert agent.metrics["info/t"] == [2]


def test_stable_baselines_follows_the_seed():
    first, again = (tiny(DummyVecEnv([partial(gymnasium.make, "Pendulum-v1")] * 2)).learn(40) for _ in range(2))
    assert same_weights(first, again)


def test_termination_wins_over_a_time_limit_in_stable_baselines():
    agent = tiny(DummyVecEnv([partial(Constant, limit=1, terminates=True)])).learn(3)
    assert [terminated for *_, terminated in sim.stored_transitions(agent)[0]] == [True] * 3


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: VecMonitor(VecNormalize(env))])
def test_vec_normalize_is_refused_with_its_counterparts(wrap):
    with pytest.raises(EnvError, match=r"VecNormalize.*normalize_observations.*reward_scale"):
        tiny(wrap(DummyVecEnv(COUNTERS)))
