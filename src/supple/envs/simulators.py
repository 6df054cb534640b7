"""Robot simulators' own interfaces, each as a `BatchedEnv`. None of their packages is imported."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from supple.envs.batched import BatchedStep
from supple.errors import EnvError, warn
from supple.spaces import Spaces


class Lab:
    """Isaac Lab, manager-based or direct, and mjlab: a `gymnasium.Env`'s methods, for a whole batch."""

    def __init__(self, env: Any) -> None:
        self.env, self.spaces = env, _declared_spaces(env)

    def reset(self, seed: int) -> Any:
        obs, extras = self.env.reset(seed=seed)
        return obs if isinstance(obs, tuple) else (obs, extras)

    def step(self, action: Tensor) -> BatchedStep:
        is_discrete = isinstance(self.spaces.action_space, spaces.Discrete)
        obs, reward, terminated, truncated, extras = self.env.step(action[:, None] if is_discrete else action)
        if getattr(_cfg(self.env), "is_finite_horizon", False):  # the time limit is part of the task
            terminated = terminated | truncated
        return _with_mjlab_reset(self.env, (obs, reward, terminated, truncated, extras.get("final_obs"), extras))


class RslRl:
    """rsl_rl's `VecEnv`, and the wrappers that Isaac Lab, mjlab and MuJoCo Playground have for it.

    It declares no spaces, so they are read off an observation. `limit` is where the environment clips actions.
    """

    def __init__(self, env: Any, limit: float | None) -> None:
        self.env, self.has_stepped = env, False
        limit = np.inf if limit is None else limit
        actions = spaces.Box(-limit, limit, (env.num_actions,), np.float32)
        self.spaces = Spaces(_space_of(self._observe()), actions, env.num_envs)

    def reset(self, seed: int) -> Any:
        """The interface has neither `seed` nor `reset`, though most environments do."""
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif self.has_stepped:
            self._time_out()
        return self._observe()

    def _time_out(self) -> None:
        env = self.env
        env.episode_length_buf[:] = env.max_episode_length
        if not env.step(torch.zeros(env.num_envs, env.num_actions, device=env.device))[2].all():
            warn(
                f"{type(env).__name__} has no `reset`, and a full `episode_length_buf` did not end its episodes, "
                "so the next returns cover only parts of them. Give it a `reset` method."
            )

    def _observe(self) -> Any:
        seen = self.env.get_observations()
        return _groups(*seen) if isinstance(seen, tuple) else _groups(seen, {})

    def step(self, action: Tensor) -> BatchedStep:
        result, self.has_stepped = self.env.step(action), True
        if len(result) != 4:
            raise EnvError(
                f"The environment's `step` returned {len(result)} values. Since version 2, rsl_rl's `VecEnv` has four: "
                "obs, rewards, dones, extras. Update it, or wrap it as a `supple.BatchedEnv`."
            )
        obs, reward, dones, extras = result
        dones = dones.bool()
        # Some environments write `time_outs` only in steps with a reset, so it may be stale elsewhere.
        truncated = dones & extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(dones)
        step = (_groups(obs, extras), reward, dones & ~truncated, truncated, extras.get("final_obs"), extras)
        return _with_mjlab_reset(self.env, step)


class ManiSkill:
    """Its environments never reset by themselves. Its vector wrapper resets them, unless told not to."""

    def __init__(self, env: Any) -> None:
        self.env, self.spaces = env, _declared_spaces(env)

    def reset(self, seed: int) -> Any:
        return self.env.reset(seed=seed)[0]

    def step(self, action: Tensor) -> BatchedStep:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if "final_observation" in info:  # `info` now tells of the reset, and `final_info` of the step
            return obs, reward, terminated, truncated, info["final_observation"], info["final_info"]
        step = (obs, reward, terminated, truncated, None, info)
        return _with_reset(step, lambda ended: self.env.reset(options={"env_idx": ended}))


def _with_mjlab_reset(env: Any, step: BatchedStep) -> BatchedStep:
    if getattr(_cfg(env), "auto_reset", True):
        return step
    return _with_reset(step, lambda ended: env.unwrapped.reset(env_ids=ended))


def _with_reset(step: BatchedStep, reset: Callable[[Tensor], tuple[Any, Mapping[str, Any]]]) -> BatchedStep:
    """Resets the environments that ended. Finding them is a host sync, as it is inside these simulators."""
    ended = (step[2] | step[3]).nonzero()[:, 0]
    if not len(ended):
        return step
    final, reward, terminated, truncated, _, info = map(_copy, step)  # a reset writes over the simulator's buffers
    obs, after = reset(ended)
    if "log" in after:  # mjlab sums up an episode as it resets it
        info["log"] = {**info.get("log", {}), **after["log"]}
    return obs, reward, terminated, truncated, final, info


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(part) for key, part in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def _cfg(env: Any) -> Any:
    return getattr(getattr(env, "unwrapped", None), "cfg", None)


def _groups(obs: Any, extras: Mapping[str, Any]) -> Any:
    """Before version 3, rsl_rl gave the actor's observation as a tensor, and the other groups in the extras."""
    return {"policy": obs, **extras.get("observations", {})} if isinstance(obs, Tensor) else obs


def _space_of(batch: Any) -> gymnasium.Space:
    if isinstance(batch, Mapping):
        return spaces.Dict([(name, _space_of(group)) for name, group in batch.items() if group is not None])
    if batch.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]), np.float32)


def _declared_spaces(env: Any) -> Spaces:
    """Those of the outermost wrapper that has any."""
    while not hasattr(env, "single_observation_space") and hasattr(env, "env"):
        env = env.env
    observation, action = _as_gymnasium(env.single_observation_space), _as_gymnasium(env.single_action_space)
    return Spaces(observation, action, env.unwrapped.num_envs)


def _as_gymnasium(space: Any) -> gymnasium.Space:
    """mjlab has a Box and a Dict of its own."""
    if isinstance(space, gymnasium.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict([(name, _as_gymnasium(part)) for name, part in space.spaces.items()])
    low, high = (np.full(space.shape, end, space.dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
