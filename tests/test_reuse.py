"""A run's settings or weights, taken to another environment or under other settings."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import supple
from tests.support.agents import same_weights, tiny, trainer_of
from tests.support.envs import UNIT, Counter, Sampled


@pytest.fixture
def simulated(tmp_path):
    agent = tiny("Pendulum-v1", "sprint", num_envs=4, eval_every=1000, random_steps=0).learn(28)
    agent.save(tmp_path)
    return agent


class Robot:
    made = 0

    def __call__(self):
        self.made += 1
        return gymnasium.make("Pendulum-v1")


def test_a_run_that_moves_to_a_robot_makes_one_copy_and_never_repeats_actions(simulated, tmp_path):
    first, second = Robot(), Robot()
    with pytest.warns(supple.SuppleWarning, match="needs a second environment"):
        loaded = supple.Agent.load(tmp_path, first)
    for agent, robot in ((loaded, first), (supple.Agent(second, simulated.config), second)):
        agent.evaluate(1)
        assert (robot.made, agent.config.eval_every, agent.config.resume_episodes) == (1, 0, False)


def test_act_answers_its_own_observation_after_an_overlapped_run(simulated):
    ahead = trainer_of(simulated).actions.to_env(simulated._state.schedule.action_ahead)
    assert (simulated.act(np.ones((4, 3))) != ahead.numpy()).all()


def test_a_new_seed_and_temperature_take_effect_on_load(simulated, tmp_path):
    assert not same_weights(simulated.learn(8), supple.Agent.load(tmp_path, seed=2).learn(8))
    assert supple.Agent.load(tmp_path, temperature={"initial": 0}).learner.temperature.alpha() == 0


@pytest.mark.parametrize("change", [{"reward_scale": 0.1}, {"actor.activation": "tanh"}])
def test_a_setting_that_changes_what_the_weights_mean_is_refused_on_load(simulated, tmp_path, change):
    with pytest.raises(supple.SuppleError, match=f"{next(iter(change))} from"):
        supple.Agent.load(tmp_path, **change)


def test_groups_in_another_order_are_refused(tmp_path):
    tiny(Sampled(spaces.Dict([("a", UNIT), ("b", UNIT)]))).save(tmp_path)
    swapped = Sampled(spaces.Dict([("b", UNIT), ("a", UNIT)]))
    with pytest.raises(supple.SuppleError, match="order"):
        supple.Agent.load(tmp_path, swapped)
    with pytest.raises(supple.SuppleError, match="order"):
        tiny(swapped, init_from=tmp_path)


def test_a_config_starts_from_its_recipe():
    config = supple.Agent(Sampled(), supple.Config(recipe="td3", gamma=0.5)).config
    assert (config.actor.deterministic, config.gamma) == (True, 0.5)


def test_what_was_derived_follows_its_source_in_a_rerun():
    first = tiny(Sampled(), steps=100, critic={"head": "categorical"}).config
    config = supple.Agent(Sampled(), first, steps=900, learning_starts=50, critic={"head": "quantile"}).config
    assert (config.schedule_steps, config.random_steps, config.critic.atoms) == (900, 50, 25)


def test_a_cut_in_the_users_own_loop_restarts_the_acting_state():
    agent = tiny(supple.Spaces(UNIT, UNIT), history=3, random_steps=0, actor={"log_std_bounds": (-20, -19)})
    agent.observe([1], agent.act([1]), 0, [2], False, False)
    np.testing.assert_allclose(agent.act([7]), agent.predict([7])[0], atol=1e-6)


def test_evaluating_in_the_wrapped_training_environment_cuts_its_episode():
    env = Counter(length=4)
    agent = tiny(env, wrappers=[gymnasium.Wrapper]).learn(2)
    agent.evaluate(1, env)
    assert trainer_of(agent.learn(1)).replay.buffer.is_transition[:4].tolist() == [True, True, False, True]
