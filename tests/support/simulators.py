"""One batched simulator with known transitions, behind each simulator's interface.

The stand-ins follow the sources of Isaac Lab 3.0, mjlab 1.6, rsl_rl 2.3 and 6.1, MuJoCo Playground 0.2 and
ManiSkill 3.0. Like those, they write each step over the buffers of the one before.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import supple
from tests.support.agents import trainer_of
from tests.support.envs import UNIT, Counter

LENGTHS = (2, 3, 5)
PAIR = Counter.observation_space
UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,), np.float32)


class World:
    """A `Counter` for each of `LENGTHS`, in tensors. It reads nothing back."""

    def __init__(self, device="cpu"):
        self.lengths = torch.tensor(LENGTHS, device=device)
        self.obs = torch.tensor([[-1.0, 0.0]] * len(LENGTHS), device=device)
        self.reward = torch.zeros(len(LENGTHS), device=device)
        self.terminated, self.truncated = torch.zeros(2, len(LENGTHS), dtype=torch.bool, device=device)

    def advance(self, action):
        assert action.device == self.obs.device
        assert action.shape == (len(LENGTHS), 1)
        self.obs[:, 1] += 1
        episode, t = self.obs.unbind(1)
        self.reward.copy_(10 * episode + t)
        self.terminated.copy_((t >= self.lengths) & (episode % 2 == 0))
        self.truncated.copy_((t >= self.lengths) & (episode % 2 == 1))
        return self.terminated | self.truncated

    def restart(self, where=None):
        where = torch.ones_like(self.terminated) if where is None else where
        self.obs[:, 0] += where
        self.obs[:, 1] *= ~where

    def restart_rows(self, rows):
        self.restart(None if rows is None else torch.zeros_like(self.terminated).index_fill(0, rows, True))
        for buffer in (self.reward, self.terminated, self.truncated):
            buffer.zero_()


def true_transitions(length, *, time_outs=True, terminal_successors=True, all_terminate=False):
    """What a `Counter` does, without end, as (obs, reward, next_obs, terminated)."""
    for episode in range(1000):
        for t in range(1, length + 1):
            terminated = t == length and (all_terminate or episode % 2 == 0)
            if time_outs or terminated or t < length:
                successor = None if terminated and not terminal_successors else (episode, t)
                yield (episode, t - 1), 10 * episode + t, successor, terminated


def stored_transitions(agent, group=None):
    """For each environment, what replay holds, from the oldest on."""
    buffer = trainer_of(agent).replay.buffer
    obs = buffer.obs[group or next(iter(buffer.obs))].tolist()
    return [
        [
            (
                tuple(obs[slot]),
                float(buffer.reward[slot]),
                tuple(obs[slot + buffer.envs]),
                bool(buffer.terminated[slot]),
            )
            for slot in range(env, newest * buffer.envs, buffer.envs)
            if buffer.is_transition[slot]
        ]
        for env, newest in enumerate(buffer.newest.tolist())
    ]


def assert_true_replay(agent, group=None, *, final=True, lengths=LENGTHS, all_terminate=False):
    """Without a `final` observation, time-outs are missing, and what follows a termination does not matter."""
    for length, stored in zip(lengths, stored_transitions(agent, group), strict=True):
        assert len(stored) > 2 * length  # both kinds of end
        if not final:
            stored = [(obs, reward, None if ends else after, ends) for obs, reward, after, ends in stored]
        true = true_transitions(length, time_outs=final, terminal_successors=final, all_terminate=all_terminate)
        assert stored == [next(true) for _ in stored]


def assert_whole_episodes(evaluation, lengths=LENGTHS):
    """Two for each environment: an episode e of length n returns 10·e·n + n(n + 1)/2."""
    assert sorted(evaluation.lengths) == sorted(lengths * 2)
    for total, n in zip(evaluation.returns, evaluation.lengths, strict=True):
        assert total % (10 * n) == n * (n + 1) / 2


class TensorEnv:
    """A `supple.BatchedEnv`."""

    def __init__(self, device="cpu", final=True):
        self.world, self.gives_final = World(device), final
        self.spaces = supple.Spaces(PAIR, UNIT, len(LENGTHS))

    def reset(self, seed):
        self.world.restart()
        return self.world.obs

    def step(self, action):
        world = self.world
        ended = world.advance(action)
        final = torch.where(ended[:, None], world.obs, torch.nan) if self.gives_final else None
        info = {"t": world.obs[:, 1].clone(), "success": world.terminated}
        world.restart(ended)
        return world.obs, world.reward, world.terminated, world.truncated, final, info


class ArrayEnv(TensorEnv):
    def reset(self, seed):
        return super().reset(seed).numpy()

    def step(self, action):
        *values, info = super().step(torch.from_numpy(action))
        return *(x if x is None else x.numpy() for x in values), {key: x.numpy() for key, x in info.items()}


class IsaacLab(gymnasium.Env):
    """`ManagerBasedRLEnv`. `extras` lasts, so its `final_obs` is stale in a step with no reset."""

    is_vector_env = True
    num_envs = len(LENGTHS)

    def __init__(self, compute_final_obs=True, is_finite_horizon=False, device="cpu"):
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)
        self.world, self.extras = World(device), {}
        self.single_observation_space = spaces.Dict([("policy", PAIR), ("critic", spaces.Dict(terms=PAIR))])
        self.single_action_space = UNBOUNDED
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def groups(self, obs):
        return {"policy": obs, "critic": {"terms": obs}}

    def reset(self, seed=None, env_ids=None, options=None):
        self.world.restart()
        return self.groups(self.world.obs), self.extras

    def step(self, action):
        world = self.world
        ended = world.advance(action)
        if ended.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self.groups(world.obs.clone())
            self.extras["log"] = {"Episode_Reward/alive": torch.tensor(0.25)}
            world.restart(ended)
        return self.groups(world.obs), world.reward, world.terminated, world.truncated, self.extras


class IsaacLabDirect(IsaacLab):
    """`DirectRLEnv`. Its `observation_space` describes `policy` alone, and discrete actions are [env, 1]."""

    def __init__(self, action_space=UNBOUNDED):
        super().__init__()
        self.single_observation_space = spaces.Dict([("policy", PAIR), ("critic", PAIR)])
        self.single_action_space = action_space
        self.observation_space = gymnasium.vector.utils.batch_space(PAIR, self.num_envs)

    def groups(self, obs):
        return {"policy": obs, "critic": obs}


@dataclass
class MjlabBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class MjlabDict:
    spaces: dict = field(default_factory=dict)


class Mjlab:
    """`ManagerBasedRlEnv`, which is no `gymnasium.Env`."""

    is_vector_env = True
    num_envs = len(LENGTHS)

    def __init__(self, auto_reset=True):
        self.cfg = SimpleNamespace(auto_reset=auto_reset, is_finite_horizon=False)
        self.world, self.extras, self.unwrapped = World(), {}, self
        self.single_observation_space = MjlabDict({"actor": MjlabBox((2,)), "critic": MjlabBox((2,))})
        self.single_action_space = MjlabBox((1,))

    def get_observations(self):
        return {"actor": self.world.obs, "critic": self.world.obs}

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.world.restart_rows(env_ids)
        self.extras["log"] = {"Episode_Reward/alive": torch.tensor(0.25)}
        return self.get_observations(), self.extras

    def step(self, action):
        world, self.extras["log"] = self.world, {"Metrics/speed": torch.tensor(2.0)}
        ended = world.advance(action)
        if self.cfg.auto_reset:
            world.restart(ended)
        return self.get_observations(), world.reward, world.terminated, world.truncated, self.extras


class RslRlWrapper:
    """The `RslRlVecEnvWrapper` of Isaac Lab and of mjlab. `World` counts resets, so this one's own is left out."""

    def __init__(self, env, clip_actions=None):
        self.env, self.unwrapped, self.clip_actions = env, env.unwrapped, clip_actions
        self.num_envs, self.num_actions = env.num_envs, 1

    def get_observations(self):
        base = self.unwrapped
        return base.groups(base.world.obs) if isinstance(base, IsaacLab) else base.get_observations()

    def reset(self):
        return self.env.reset()

    def step(self, action):
        obs, reward, terminated, truncated, extras = self.env.step(action)
        if not self.unwrapped.cfg.is_finite_horizon:
            extras["time_outs"] = truncated
        return obs, reward, (terminated | truncated).long(), extras


class RslRl:
    """The bare `VecEnv`: it has no `reset`. It writes `time_outs` only in steps with a reset."""

    num_envs, num_actions, device = len(LENGTHS), 1, "cpu"

    def __init__(self, final=True):
        self.world, self.gives_final, self.extras = World(), final, {}
        self.world.restart()
        self.max_episode_length, self.episode_length_buf = self.world.lengths, self.world.obs[:, 1]

    def get_observations(self):
        return {"policy": self.world.obs, "critic": self.world.obs}

    def step(self, action):
        world = self.world
        ended = world.advance(action)
        if ended.any():
            self.extras["time_outs"] = world.truncated.clone()
            if self.gives_final:
                self.extras["final_obs"] = {name: obs.clone() for name, obs in self.get_observations().items()}
        world.restart(ended)
        return {"policy": world.obs, "critic": world.obs}, world.reward, ended.long(), self.extras


class RslRl2(RslRl):
    """Version 2: a tensor for the actor, and the other groups in the extras."""

    def __init__(self):
        super().__init__(final=False)

    def get_observations(self):
        return self.world.obs, {"observations": {"critic": self.world.obs}}

    def step(self, action):
        obs, reward, dones, extras = super().step(action)
        return obs["policy"], reward, dones, extras | {"observations": {"critic": obs["critic"]}}


class RSLRLBraxWrapper:
    """MuJoCo Playground's. Its flags are floats, and `get_observations` puts every environment back to its start."""

    __module__ = "mujoco_playground._src.wrapper_torch"
    num_envs, num_actions, seed = len(LENGTHS), 1, 0

    def reset(self):
        self.world = World()
        self.world.restart()
        return {"state": self.world.obs, "privileged_state": self.world.obs}

    get_observations = reset

    def step(self, action):
        world = self.world
        ended = world.advance(action)
        world.restart(ended)
        extras = {"time_outs": world.truncated.float(), "observations": {"critic": world.obs}, "log": {}}
        return {"state": world.obs, "privileged_state": world.obs}, world.reward, ended.float(), extras


class BaseEnv(gymnasium.Env):
    """ManiSkill's. It never resets by itself."""

    __module__ = "mani_skill.envs.sapien_env"
    num_envs, single_observation_space, single_action_space = len(LENGTHS), PAIR, UNIT
    observation_space = gymnasium.vector.utils.batch_space(PAIR, num_envs)
    action_space = gymnasium.vector.utils.batch_space(UNIT, num_envs)

    def __init__(self):
        self.world = World()

    def reset(self, seed=None, options=None):
        self.world.restart_rows((options or {}).get("env_idx"))
        return self.world.obs, {"success": self.world.terminated}

    def step(self, action):
        world = self.world
        world.advance(action)
        return world.obs, world.reward, world.terminated, world.truncated, {"success": world.terminated}


class ManiSkillVectorEnv(gymnasium.vector.VectorEnv):
    """It says SAME_STEP, also with `auto_reset=False`."""

    def __init__(self, auto_reset=True):
        self._env, self.auto_reset, self.num_envs = BaseEnv(), auto_reset, len(LENGTHS)
        self.single_observation_space, self.single_action_space = PAIR, UNIT
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, action):
        *values, info = self._env.step(action)
        obs, reward, terminated, truncated = (value.clone() for value in values)
        ended = terminated | truncated
        if self.auto_reset and ended.any():
            final = {"final_observation": obs, "final_info": {"success": info["success"].clone()}}
            obs, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= final | {"_final_observation": ended, "_final_info": ended}
        return obs, reward, terminated, truncated, info
