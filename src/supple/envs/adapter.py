"""What every adapter offers."""

from typing import Any

import torch
from torch import Tensor

from supple.config import Config
from supple.data import Obs, Step, copy_as_tensor
from supple.errors import EnvError
from supple.spaces import ActionMap, Groups, Spaces


class Adapter:
    """`env` is the user's object. `owned` says that supple made it, and so closes it."""

    groups: Groups
    actions: ActionMap

    def __init__(self, env: Any, spaces: Spaces) -> None:
        self.env, self.spaces = env, spaces
        self.owned = False

    def bind(self, groups: Groups, config: Config) -> None:
        """Says which groups to deliver. It comes after construction, because the recipe needs `spaces` first."""
        self.groups, self.actions = groups, ActionMap(self.spaces.action_space, config.action_bounds)

    def reset(self, seed: int) -> Obs:
        raise NotImplementedError

    def step(self, action: Tensor) -> Step:
        """`action` is in the environment's units, on any device."""
        raise NotImplementedError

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
        tensor = copy_as_tensor(value, dtype).reshape(-1)
        if len(tensor) != self.spaces.num_envs:
            raise EnvError(
                f"The environment gave {len(tensor)} values as {what}, "
                f"but should give one for each of its {self.spaces.num_envs} environments."
            )
        return tensor


def own_state(env: Any) -> list[Any]:
    return [layer.state_dict() for layer in _stateful_layers(env)]


def load_own_state(env: Any, states: list[Any]) -> None:
    for layer, state in zip(_stateful_layers(env), states, strict=False):
        layer.load_state_dict(state)


def _stateful_layers(env: Any) -> list[Any]:
    """The environment, its wrappers and a vector's copies: those that have `state_dict` and `load_state_dict`."""
    inside = getattr(env, "__dict__", {})
    inner = [inside["env"]] if "env" in inside else inside["envs"] if isinstance(inside.get("envs"), list) else []
    is_stateful = all(hasattr(type(env), method) for method in ("state_dict", "load_state_dict"))
    return [env] * is_stateful + [layer for part in inner for layer in _stateful_layers(part)]
