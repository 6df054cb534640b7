"""Gymnasium's vector environments in each autoreset mode, and EnvPool's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from supple.data import Obs, Step, derive_seed, map_tensors, where_rows
from supple.envs.adapter import Adapter
from supple.errors import EnvError
from supple.spaces import Spaces


class Vector(Adapter):
    def __init__(self, env: Any, spaces: Spaces | None = None) -> None:
        super().__init__(env, spaces or Spaces(env.single_observation_space, env.single_action_space, env.num_envs))
        # Vectors of one environment class may share their `metadata`, so the attribute is the surer of the two.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.ended = torch.zeros(self.spaces.num_envs, dtype=torch.bool)
        self.device: torch.device | None = None

    def reset(self, seed: int) -> Obs:
        return self._first(self.env.reset(seed=seed)[0])

    def _first(self, raw: Any) -> Obs:
        obs, _, self.device = self.groups.read(raw)
        self.ended = torch.zeros(self.spaces.num_envs, dtype=torch.bool, device=self.device)
        return obs

    def step(self, action: Tensor) -> Step:
        raw, reward, terminated, truncated, info = self.env.step(self.actions.answer(action, True, self.device))
        obs = successor = self.groups.from_batch(raw)
        terminated = self.per_env(terminated, torch.bool, "terminated")
        truncated = self.per_env(truncated, torch.bool, "truncated")
        # In NEXT_STEP, the step after an end only resets.
        idle = self.ended if self.mode == AutoresetMode.NEXT_STEP else torch.zeros_like(self.ended)
        self.ended = terminated | truncated
        if self.mode == AutoresetMode.SAME_STEP and self.ended.any():
            successor = self._with_final(obs, info)
        elif self.mode == AutoresetMode.DISABLED and self.ended.any():
            obs = self.groups.from_batch(self.env.reset(options={"reset_mask": self.ended.cpu().numpy()})[0])
        reward = self.per_env(reward, torch.float32, "reward")
        return Step(obs, successor, reward, terminated, truncated, ~idle, len(idle) - int(idle.sum()), info, idle)

    def _with_final(self, obs: Obs, info: dict[str, Any]) -> Obs:
        if "final_obs" not in info:
            raise EnvError(
                'This vector environment says that it resets in the same step, but has no info["final_obs"].'
            )
        final = info["final_obs"]
        if getattr(final, "dtype", None) != np.dtype(object):  # a whole batch, not one entry for each that ended
            return map_tensors(lambda last, new: where_rows(self.ended, last, new), self.groups.from_batch(final), obs)
        rows = self.ended.nonzero()[:, 0]
        lasts = self.groups.from_rows([final[row] for row in rows.tolist()])
        return {name: tensor.index_copy(0, rows, lasts[name].to(tensor.device)) for name, tensor in obs.items()}


class Pool(Vector):
    """EnvPool is seeded only when it is made, so a pool that supple made is made again for each seed."""

    def __init__(self, pool: Any, make: Callable[[int], Any] | None = None) -> None:
        super().__init__(pool, Spaces(pool.observation_space, pool.action_space, len(pool)))
        if pool.is_async:
            raise EnvError("This EnvPool is asynchronous. Make it with batch_size equal to num_envs.")
        self.make = make

    def reset(self, seed: int) -> Obs:
        if self.make is not None:
            self.env.close()
            self.env = self.make(derive_seed(seed, "pool") >> 1)  # each environment adds its index to it
        return self._first(self.env.reset()[0])
