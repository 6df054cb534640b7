"""`supple.BatchedEnv`."""

import gymnasium
import numpy as np
import pytest

import supple
from supple.errors import EnvError, SpaceError
from tests.support import simulators as sim
from tests.support.agents import same_weights, tiny

STEPS = 48
kinds = pytest.mark.parametrize("kind", [sim.TensorEnv, sim.ArrayEnv])


def altered(index, change):
    """An `ArrayEnv` with one of its step's six values changed."""

    class Altered(sim.ArrayEnv):
        def step(self, action):
            return tuple(change(x) if place == index else x for place, x in enumerate(super().step(action)))

    return Altered()


@kinds
def test_replay_holds_the_true_transitions(kind):
    assert isinstance(kind(), supple.BatchedEnv)
    agent = tiny(kind()).learn(STEPS)
    sim.assert_true_replay(agent)
    result = agent.evaluate(6)
    sim.assert_whole_episodes(result)
    assert result.success_rate == 0.5


def test_arrays_and_tensors_learn_the_same():
    assert same_weights(tiny(sim.TensorEnv()).learn(STEPS), tiny(sim.ArrayEnv).learn(STEPS))


@kinds
def test_with_no_final_observation_time_outs_are_left_out_with_one_warning(kind):
    with pytest.warns(supple.SuppleWarning, match="no final observation") as caught:
        agent = tiny(kind(final=False)).learn(STEPS).learn(STEPS)
    assert len(caught) == 1
    sim.assert_true_replay(agent, final=False)


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (0, lambda obs: obs.astype(np.float64)),
        (1, lambda reward: reward[:, None]),
        (2, lambda flags: flags.astype(int).tolist()),
        (3, lambda flags: flags.astype(np.float32)),
        (5, lambda info: None),
    ],
)
def test_values_may_come_in_other_types(index, change):
    sim.assert_true_replay(tiny(altered(index, change)).learn(STEPS))


@pytest.mark.parametrize("change", [lambda info: info, lambda info: [{"t": t} for t in info["t"]]])
def test_info_is_a_dict_of_batches_or_a_list_of_dicts(change):
    assert tiny(altered(5, change), log_info=["t"]).learn(6).metrics["info/t"] == [1.5]


def test_it_may_also_be_a_gymnasium_environment_and_reset_like_one():
    class Both(sim.TensorEnv, gymnasium.Env):
        def reset(self, seed):
            return super().reset(seed), {}

    sim.assert_true_replay(tiny(Both()).learn(STEPS))


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda obs: obs[:, :1], SpaceError, r"shape \(1,\), but its space has \(2,\)"),
        (0, lambda obs: obs[:2], EnvError, "2 observations.*3 environments"),
        (1, lambda reward: 1.0, EnvError, "1 values as reward.*3 environments"),
        (1, lambda reward: {"alive": reward}, EnvError, "dict as reward"),
        (2, lambda flags: flags[:2], EnvError, "2 values as terminated"),
        (4, lambda final: final[:1], EnvError, "1 final observations.*3 environments"),
    ],
)
def test_a_value_that_does_not_fit_is_named(index, change, error, message):
    with pytest.raises(error, match=message):
        tiny(altered(index, change)).learn(STEPS)


def test_a_step_in_gymnasiums_form_is_refused():
    class Five(sim.TensorEnv):
        def step(self, action):
            return super().step(action)[:5]

    with pytest.raises(EnvError, match="final_obs, info"):
        tiny(Five()).learn(3)


def test_spaces_are_checked():
    env = sim.TensorEnv()
    env.spaces = (sim.PAIR, sim.UNIT, 3)
    with pytest.raises(EnvError, match=r"supple\.Spaces"):
        tiny(env)
    env.spaces = supple.Spaces(sim.PAIR, sim.UNIT, 4)
    with pytest.raises(EnvError, match="each of 4 environments"):
        tiny(env).learn(4)
