"""Observation groups: the named leaves of an observation space, and raw observations as tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from supple.config import Config
from supple.data import Obs, copy_as_tensor
from supple.errors import SpaceError, suggest, warn

PLAIN = "obs"  # the name of the only group of a space that is no Dict or Tuple
PRIVILEGED = ("critic", "privileged_state")
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # as Gymnasium's goal environments name them


@dataclass(frozen=True)
class Group:
    """One leaf of the observation space. Inside nested spaces its name is dotted: `arm.joints`, `pair.0`."""

    path: tuple[str | int, ...]
    space: Any
    max_length: int

    @cached_property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or PLAIN

    @cached_property
    def mask_name(self) -> str:
        return f"{self.name}_mask"

    @cached_property
    def kind(self) -> Literal["vector", "discrete", "image", "sequence"]:
        match self.space:
            case spaces.Box() if self.space.dtype == np.uint8 and len(self.space.shape) > 3:
                raise SpaceError(f"The group {self.name!r} is a stack of images. Pass one frame, and set `history`.")
            case spaces.Box() if self.space.dtype == np.uint8 and len(self.space.shape) > 1:
                return "image"
            case spaces.Box() | spaces.MultiBinary():
                return "vector"
            case spaces.Discrete() | spaces.MultiDiscrete():
                return "discrete"
            case spaces.Sequence(feature_space=spaces.Box() | spaces.Discrete() | spaces.Dict() as item):
                if item.is_np_flattenable:
                    return "sequence"
        raise SpaceError(
            f"The observation {self.name!r} is a {self.space}, which supple cannot read. Use Box, Discrete, "
            "MultiDiscrete, MultiBinary or Sequence, alone or in a Dict or Tuple; or leave it out of "
            "`actor.observations` and `critic.observations`."
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.kind == "sequence":
            return (self.max_length, spaces.flatdim(self.space.feature_space))
        return tuple(self.space.shape)

    @cached_property
    def dtype(self) -> torch.dtype:
        return {"image": torch.uint8, "discrete": torch.int64}.get(self.kind, torch.float32)

    @cached_property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] < self.shape[0]

    def pick(self, obs: Any) -> Any:
        try:
            for key in self.path:
                obs = obs[key]
        except (KeyError, IndexError, TypeError):
            has = f"has the keys {list(obs.keys())}" if hasattr(obs, "keys") else f"is a {type(obs).__name__}"
            raise SpaceError(f"The observation lacks the group {self.name!r}: it {has}.") from None
        return obs

    def is_batch(self, value: Any) -> bool:
        if self.kind != "sequence":
            if isinstance(value, tuple) and any(isinstance(part, dict) for part in value):
                raise SpaceError("The observation is a tuple. `reset` returns (obs, info): pass only the first.")
            return (value.ndim if hasattr(value, "ndim") else _list_depth(value)) > len(self.shape)
        return _list_depth(value) > 1 + len(self.space.feature_space.shape or ())

    def tensors(self, values: Any) -> Obs:
        """From this group's value for each environment."""
        if self.kind == "sequence":
            return self._pad(values)
        if isinstance(values, list) and isinstance(values[0], Tensor):
            values = torch.stack(values)
        try:
            tensor = copy_as_tensor(values, self.dtype)
        except (ValueError, TypeError) as error:
            raise SpaceError(f"The observation {self.name!r} is not an array of shape {self.shape}: {error}") from None
        if tensor.shape[1:] != self.shape:
            raise SpaceError(
                f"The observation {self.name!r} has the shape {tuple(tensor.shape[1:])}, "
                f"but its space has {self.shape}."
            )
        return {self.name: tensor}

    def _pad(self, lists: Any) -> Obs:
        item_space = self.space.feature_space
        padded = np.zeros((len(lists), *self.shape), np.float32)
        mask = np.zeros((len(lists), self.max_length), bool)
        for row, items in enumerate(lists):
            if isinstance(items, Mapping):  # a stacked Sequence of Dicts
                items = list(gymnasium.vector.utils.iterate(self.space.stacked_feature_space, items))
            if len(items) > self.max_length:
                warn(f"A list in {self.name!r} has more than {self.max_length} items, and is cut. Raise `max_length`.")
            for column, item in enumerate(items[: self.max_length]):
                item = item.cpu() if isinstance(item, Tensor) else item
                if item_space.shape is not None and np.shape(item) != item_space.shape:
                    raise SpaceError(
                        f"An item of {self.name!r} has the shape {tuple(np.shape(item))}, "
                        f"but its space has {item_space.shape}."
                    )
                padded[row, column], mask[row, column] = np.asarray(spaces.flatten(item_space, item)), True
        return {self.name: torch.from_numpy(padded), self.mask_name: torch.from_numpy(mask)}


def _list_depth(value: Any) -> float:
    """How deeply lists and arrays nest. An empty list inside another can only be one environment's list."""
    if hasattr(value, "ndim") and getattr(value, "dtype", None) != np.dtype(object):
        return value.ndim
    if isinstance(value, Mapping) or not hasattr(value, "__len__"):
        return 0
    empty = (isinstance(part, list | tuple) and not part for part in value)
    return math.inf if any(empty) else 1 + max(map(_list_depth, value), default=0)


class Groups(tuple[Group, ...]):
    """Some groups of an observation space, in the order in which they are joined."""

    @staticmethod
    def read_by(network: Literal["actor", "critic"], space: gymnasium.Space, config: Config) -> "Groups":
        leaves = [Group(path, leaf, config.max_length) for path, leaf in leaves_of(space)]
        names: Sequence[str] | None = getattr(config, network).observations
        if names is None:
            hidden = PRIVILEGED if network == "actor" else ()
            chosen = [leaf for leaf in leaves if not set(leaf.path) & set(hidden)]
        else:
            chosen = []
            for name in names:
                matches = [leaf for leaf in leaves if leaf.name == name or leaf.name.startswith(f"{name}.")]
                if not matches:
                    known = [leaf.name for leaf in leaves]
                    raise SpaceError(
                        f"`{network}.observations` names the group {name!r}, but the environment has only {known}."
                        + suggest(name, known)
                    )
                chosen += matches
        if not chosen:
            raise SpaceError(f"The {network} has no observation to read. Name a group in `{network}.observations`.")
        return Groups(chosen)

    @staticmethod
    def stored(space: gymnasium.Space, config: Config) -> "Groups":
        """What replay keeps: those that either network reads, and those that hindsight needs."""
        both = Groups.read_by("actor", space, config) + Groups.read_by("critic", space, config)
        if config.replay.hindsight:
            both += _goals(space, config)
        return Groups({group.name: group for group in both}.values())

    def layout(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor of one observation."""
        layout = {}
        for group in self:
            layout[group.name] = (group.shape, group.dtype)
            if group.kind == "sequence":
                layout[group.mask_name] = ((group.max_length,), torch.bool)
        return layout

    def zeros(self, *leading: int) -> Obs:
        return {name: torch.zeros(leading + shape, dtype=dtype) for name, (shape, dtype) in self.layout().items()}

    def from_batch(self, obs: Any) -> Obs:
        """From a vector environment's observation, in which each group has a leading axis."""
        return {name: tensor for group in self for name, tensor in group.tensors(group.pick(obs)).items()}

    def from_rows(self, rows: Sequence[Any]) -> Obs:
        """From one observation for each environment."""
        return {
            name: tensor for group in self for name, tensor in group.tensors([group.pick(row) for row in rows]).items()
        }

    def read(self, obs: Any) -> tuple[Obs, bool, torch.device | None]:
        """From one observation or a batch. Also says whether it was a batch, and its device if it held tensors."""
        telling = next((group for group in self if group.kind != "sequence"), self[0])
        value = telling.pick(obs)
        is_batch = telling.is_batch(value)
        tensors = self.from_batch(obs) if is_batch else self.from_rows([obs])
        return tensors, is_batch, value.device if isinstance(value, Tensor) else None


def _goals(space: gymnasium.Space, config: Config) -> tuple[Group, ...]:
    leaves = dict(leaves_of(space))
    goals = [Group((name,), leaves[name,], config.max_length) for name in (ACHIEVED, DESIRED) if (name,) in leaves]
    if len(goals) < 2 or goals[0].shape != goals[1].shape or {goal.kind for goal in goals} - {"vector", "discrete"}:
        raise SpaceError(
            f"`replay.hindsight` needs a Dict observation whose {ACHIEVED!r} and {DESIRED!r} are vectors of one shape, "
            f"but the environment has {space!s:.300}. Add them, or leave `replay.hindsight` at 0."
        )
    return tuple(goals)


def leaves_of(space: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, space
