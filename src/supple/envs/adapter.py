"""What every adapter offers."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from supple.config import Config
from supple.envs.layers import load_own_state, own_state
from supple.envs.step import Step
from supple.errors import EnvError, SettingError
from supple.spaces import ActionMap, Groups, Spaces
from supple.system.tensors import Obs, copy_as_vector, to_device, where_rows


class Adapter:
    """`env` is the user's object. `owned` says that supple made it, and so closes it."""

    groups: Groups
    actions: ActionMap
    can_limit_episodes = False

    def __init__(self, env: Any, spaces: Spaces) -> None:
        self.env, self.spaces = env, spaces
        self.owned = False
        self.seconds = 0.0  # in the environments' own `step`, where they are stepped one by one
        self.processor_seconds = 0.0  # of those
        self.device: torch.device | None = None  # of the environment's tensors; None where it gives arrays

    @property
    def innermost(self) -> "Adapter":
        """Itself, unless it is around another."""
        return self

    def bind(self, groups: Groups, config: Config) -> None:
        """Says which groups to deliver. It comes after construction, because the recipe needs `spaces` first."""
        self.groups, self.actions = groups, ActionMap(self.spaces.action_space, config.action_bounds)
        if config.max_episode_steps and not self.can_limit_episodes:
            raise SettingError(
                f"`max_episode_steps` cannot end the episodes of a {type(self.env).__name__}, which resets by itself. "
                "Give it a time limit where it is made, or pass a function that makes one environment."
            )

    def hand_out(self) -> Any:
        """`env`, for a callback that may change it."""
        return self.env

    def reset(self, seed: int) -> Obs:
        raise NotImplementedError

    def narrow_info(self, keys: Set[str] | None) -> None:
        """Nobody reads other keys of `info` from now on, so they need not come from other processes. None is all."""

    def begin(self, action: Tensor) -> None:
        """May come before `step`, with the same action, so that other processes step while this one updates."""

    def step(self, action: Tensor) -> Step:
        """`action` is in the environment's units, on any device."""
        raise NotImplementedError

    def send(self, action: Tensor) -> None:
        """A step whose outcome nobody reads. No reset follows it, where that can be helped."""
        self.step(action)

    def pause(self) -> bool:
        """No step will come for a while. Returns whether that has ended the episodes, so that a `reset` is due."""
        return False

    def rest(self, index: int) -> None:
        """Nobody reads this environment's rows until the next `reset`, so it need not be stepped."""

    def close(self) -> None:
        if self.owned and hasattr(self.env, "close"):
            self.env.close()

    def state_dict(self) -> dict[str, Any]:
        return {"own": own_state(self.env)}

    def resume(self, state: dict[str, Any], obs: Obs | None) -> bool:
        """Restores what can be. Returns whether the episodes now stand at `obs`; if not, the caller resets."""
        load_own_state(self.env, state.get("own", []))
        return False

    def per_env(self, value: Any, dtype: torch.dtype, what: str) -> Tensor:
        try:
            tensor = copy_as_vector(value, dtype)
        except (TypeError, ValueError):
            raise EnvError(
                f"The environment gave a {type(value).__name__} as {what}, but should give numbers."
            ) from None
        if tensor.numel() != self.spaces.num_envs:
            raise self._miscounted(len(tensor), f"values as {what}")
        return tensor if self.device is None else to_device(tensor, self.device)

    def batch_of(self, raw: Any, what: str = "observations") -> Obs:
        obs = self.groups.from_batch(raw)
        for tensor in obs.values():
            if len(tensor) != self.spaces.num_envs:
                raise self._miscounted(len(tensor), what)
        return obs

    def first_batch(self, raw: Any) -> Obs:
        """Of a reset. It also tells where the environment's tensors are."""
        self.device = self.groups.device_of(raw)
        return self.batch_of(raw)

    def _miscounted(self, count: int, what: str) -> EnvError:
        return EnvError(
            f"The environment gave {count} {what}, "
            f"but should give one for each of its {self.spaces.num_envs} environments."
        )


def with_final(step: Step, final: Obs) -> Step:
    """For a simulator that resets in the same step. `final` counts only where an episode ended."""
    ended = step.terminated | step.truncated
    return step._replace(successor={name: where_rows(ended, final[name], new) for name, new in step.obs.items()})


def without_final(step: Step) -> Step:
    """Nothing bootstraps from a termination, so only time-outs are lost."""
    return step._replace(real=step.terminated | ~step.truncated)
