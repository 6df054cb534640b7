"""Each simulator's interface, on stand-ins. `test_real_simulators.py` runs the packages themselves."""

import gymnasium
import numpy as np
import pytest
import torch

import supple
from supple.errors import EnvError, SpaceError
from tests.support import simulators as sim
from tests.support.agents import tiny, trainer_of

STEPS = 16 * len(sim.LENGTHS)
WITH_FINAL = {
    "Isaac Lab": sim.IsaacLab,
    "Isaac Lab, direct": sim.IsaacLabDirect,
    "Isaac Lab, wrapped": lambda: gymnasium.wrappers.OrderEnforcing(gymnasium.Wrapper(sim.IsaacLab())),
    "Isaac Lab for rsl_rl": lambda: sim.RslRlWrapper(sim.IsaacLab()),
    "mjlab": lambda: sim.Mjlab(auto_reset=False),
    "mjlab for rsl_rl": lambda: sim.RslRlWrapper(sim.Mjlab(auto_reset=False)),
    "rsl_rl": sim.RslRl,
    "ManiSkill": lambda: gymnasium.wrappers.OrderEnforcing(sim.BaseEnv()),
    "ManiSkill's vector": sim.ManiSkillVectorEnv,
    "ManiSkill's vector, not resetting": lambda: sim.ManiSkillVectorEnv(auto_reset=False),
    "ManiSkill's vector, wrapped": lambda: gymnasium.vector.VectorWrapper(sim.ManiSkillVectorEnv()),
}
WITHOUT_FINAL = {
    "Isaac Lab": lambda: sim.IsaacLab(compute_final_obs=False),
    "mjlab": sim.Mjlab,
    "mjlab for rsl_rl": lambda: sim.RslRlWrapper(sim.Mjlab()),
    "rsl_rl": lambda: sim.RslRl(final=False),
    "rsl_rl 2": sim.RslRl2,
    "MuJoCo Playground": sim.RSLRLBraxWrapper,
}


def bounded(env, **settings):
    return tiny(env, action_bounds=(-1, 1), **settings)


@pytest.mark.parametrize("name", WITH_FINAL)
def test_replay_holds_the_true_transitions(name):
    agent = bounded(WITH_FINAL[name]()).learn(STEPS)
    assert (agent.step_count, agent.config.num_envs) == (STEPS, 3)
    for group in trainer_of(agent).replay.buffer.obs:
        sim.assert_true_replay(agent, group)
    sim.assert_whole_episodes(agent.evaluate(6))


@pytest.mark.parametrize("name", WITHOUT_FINAL)
def test_time_outs_without_a_final_observation_are_left_out_with_one_warning(name):
    with pytest.warns(supple.SuppleWarning, match="no final observation") as caught:
        agent = bounded(WITHOUT_FINAL[name]()).learn(STEPS)
    assert len(caught) == 1
    for group in trainer_of(agent).replay.buffer.obs:
        sim.assert_true_replay(agent, group, final=False)
    sim.assert_whole_episodes(agent.evaluate(6))


@pytest.mark.parametrize("wrap", [lambda env: env, sim.RslRlWrapper])
def test_a_finite_horizon_makes_time_outs_terminations(wrap):
    agent = bounded(wrap(sim.IsaacLab(is_finite_horizon=True))).learn(STEPS)
    sim.assert_true_replay(agent, all_terminate=True)


@pytest.mark.parametrize(
    ("make", "actor", "critic"),
    [
        (sim.IsaacLab, ["policy"], ["policy", "critic.terms"]),
        (sim.IsaacLabDirect, ["policy"], ["policy", "critic"]),
        (sim.Mjlab, ["actor"], ["actor", "critic"]),
        (sim.RslRl2, ["policy"], ["policy", "critic"]),
        (sim.RSLRLBraxWrapper, ["state"], ["state", "privileged_state"]),
    ],
)
def test_only_the_critic_reads_the_privileged_group(make, actor, critic):
    learner = bounded(make()).learner
    assert [group.name for group in learner.actor.encoder.groups] == actor
    assert [group.name for group in learner.critic.encoder.groups] == critic


@pytest.mark.parametrize("make", [sim.IsaacLab, sim.Mjlab, sim.RslRl])
def test_unbounded_actions_ask_for_bounds(make):
    with pytest.raises(SpaceError, match="action_bounds"):
        tiny(make())


@pytest.mark.parametrize(
    ("make", "limit"), [(sim.RSLRLBraxWrapper, 1), (lambda: sim.RslRlWrapper(sim.IsaacLab(), clip_actions=3), 3)]
)
def test_a_wrapper_that_clips_actions_gives_the_bounds(make, limit):
    assert tiny(make()).policy.spaces.action_space == gymnasium.spaces.Box(-limit, limit, (1,), np.float32)


def test_discrete_actions_reach_isaac_lab_as_a_column():
    sim.assert_true_replay(tiny(sim.IsaacLabDirect(gymnasium.spaces.Discrete(3))).learn(STEPS))


def test_a_simulator_behind_an_id_is_made_once(monkeypatch):
    made = []

    def make(**keywords):
        made.append(sim.IsaacLab(**keywords))
        return made[-1]

    spec = gymnasium.envs.registration.EnvSpec("Isaac-Counter-v0", make, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    agent = bounded(spec.id, recipe="sprint", eval_every=None, env_kwargs={"is_finite_horizon": True}).learn(STEPS)
    assert len(made) == 1
    sim.assert_true_replay(agent, all_terminate=True)


def test_mjlabs_log_holds_both_the_step_and_the_reset():
    keys = ["log.Metrics/speed", "log.Episode_Reward/alive"]
    metrics = bounded(sim.Mjlab(auto_reset=False), log_info=keys).learn(STEPS).metrics
    assert [metrics[f"info/{key}"] for key in keys] == [[2.0], [0.25]]


@pytest.mark.parametrize("make", [sim.BaseEnv, sim.ManiSkillVectorEnv])
def test_maniskills_success_is_read_before_the_reset(make):
    assert tiny(make()).evaluate(6).success_rate == 0.5  # every other episode


def test_an_rsl_rl_environment_that_cannot_be_reset_says_so():
    env = sim.RslRl()
    env.episode_length_buf = torch.zeros(3)
    agent = bounded(env).learn(STEPS)
    with pytest.warns(supple.SuppleWarning, match="Give it a `reset`"):
        agent.evaluate(3)


def test_rsl_rl_1_is_refused():
    class Legged(sim.RslRl):
        def step(self, action):
            return None, *super().step(action)

    with pytest.raises(EnvError, match="returned 5 values"):
        bounded(Legged()).learn(3)


def test_a_bare_playground_environment_names_its_wrapper():
    class MjxEnv:
        __module__ = "mujoco_playground._src.mjx_env"

        def step(self, state, action): ...

    with pytest.raises(EnvError, match="RSLRLBraxWrapper"):
        tiny(MjxEnv())


def test_a_run_goes_on_in_a_new_simulator(tmp_path):
    bounded(sim.IsaacLab()).learn(STEPS).save(tmp_path)
    agent = supple.Agent.load(tmp_path, sim.IsaacLab())
    with pytest.warns(supple.SuppleWarning, match="episodes are cut"):
        agent.learn(STEPS)
    for stored in sim.stored_transitions(agent):
        assert stored == 2 * stored[:16]
