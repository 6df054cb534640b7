"""The methods of Gymnasium's goal environments, wherever wrappers and vectors keep them."""

from collections.abc import Callable
from typing import Any

from supple.envs.layers import layers


def goal_method(env: Any, name: str) -> Callable[..., Any] | None:
    """The outermost one, of the first copy."""
    for layer in layers(env[0] if isinstance(env, list) else env):
        if hasattr(type(layer), name) or name in getattr(layer, "__dict__", {}):
            return getattr(layer, name)
    copies = getattr(layer, "__dict__", {}).get("envs")
    return goal_method(copies, name) if isinstance(copies, list) and copies else None
