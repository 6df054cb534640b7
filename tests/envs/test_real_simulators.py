"""The simulators' own packages, on a CPU. Each test skips where its package is absent."""

from itertools import pairwise

import gymnasium
import numpy as np
import pytest

import supple
from tests.support import simulators as sim
from tests.support.agents import tiny, trainer_of

pytestmark = pytest.mark.slow  # they compile their physics
LIMIT = 5


def assert_episodes_of_five(agent, group, *, final):
    """After two episodes of each environment."""
    for stored in sim.stored_transitions(agent, group):
        kept = LIMIT if final else LIMIT - 1
        assert len(stored) == 2 * kept
        assert not any(terminated for *_, terminated in stored)
        follows = [before[2] == after[0] for before, after in pairwise(stored)]
        assert follows == [index != kept - 1 for index in range(2 * kept - 1)]
    assert agent.metrics["rollout/ep_len_mean"] == [LIMIT]
    assert agent.metrics["train/n_updates"][-1] > 0
    assert agent.evaluate(4).lengths == [LIMIT] * 4


def learn_two_episodes(env, *, final=True, **settings):
    agent = tiny(env, learning_starts=4, **settings)
    steps = 2 * LIMIT * agent.config.num_envs
    if final:
        return agent.learn(steps)
    with pytest.warns(supple.SuppleWarning, match="no final observation"):
        return agent.learn(steps)


@pytest.mark.parametrize("for_rsl_rl", [False, True])
@pytest.mark.parametrize("auto_reset", [False, True])
def test_mjlab(auto_reset, for_rsl_rl):
    pytest.importorskip("mjlab")
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset = 2, auto_reset
    cfg.episode_length_s = (LIMIT - 0.5) * cfg.sim.mujoco.timestep * cfg.decimation
    env = ManagerBasedRlEnv(cfg, "cpu")
    agent = learn_two_episodes(
        RslRlVecEnvWrapper(env) if for_rsl_rl else env, final=not auto_reset, action_bounds=(-1, 1)
    )
    assert list(trainer_of(agent).replay.buffer.obs) == ["actor", "critic"]
    assert_episodes_of_five(agent, "critic", final=not auto_reset)


def test_rsl_rl():
    base = pytest.importorskip("rsl_rl.env").VecEnv
    from tensordict import TensorDict

    class Env(sim.RslRl, base):
        def get_observations(self):
            return TensorDict(super().get_observations(), [self.num_envs])

        def step(self, action):
            _, reward, dones, extras = super().step(action)
            final = {"final_obs": TensorDict(extras["final_obs"], [self.num_envs])} if dones.any() else {}
            return self.get_observations(), reward, dones, extras | final

    agent = tiny(Env(), action_bounds=(-1, 1)).learn(48)
    sim.assert_true_replay(agent)
    sim.assert_whole_episodes(agent.evaluate(6))


def test_mujoco_playground():
    playground = pytest.importorskip("mujoco_playground")
    from mujoco_playground import wrapper_torch

    task = playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    agent = learn_two_episodes(wrapper_torch.RSLRLBraxWrapper(task, 2, 1, LIMIT, 1), final=False)
    assert agent.policy.spaces.action_space == gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    assert_episodes_of_five(agent, "state", final=False)


@pytest.mark.parametrize("form", ["id", "vector", "vector without resets", "single"])
def test_maniskill(form):
    pytest.importorskip("mani_skill.envs")
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    wrappers = {
        "id": [],
        "vector": [ManiSkillVectorEnv],
        "vector without resets": [lambda env: ManiSkillVectorEnv(env, auto_reset=False)],
        "single": [CPUGymWrapper],
    }
    # An arm in an empty scene: PickCube and Cartpole need Vulkan, even with no camera.
    keywords = {"obs_mode": "state", "render_backend": "none", "max_episode_steps": LIMIT}
    with learn_two_episodes("mani_skill.envs:Empty-v1", env_kwargs=keywords, wrappers=wrappers[form]) as agent:
        assert_episodes_of_five(agent, "obs", final=True)
