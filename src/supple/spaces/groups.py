"""Observation groups: the named leaves of an observation space, and raw observations as tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from supple.config import Config, Images
from supple.errors import SpaceError, suggest, warn
from supple.spaces.images import shrunk, shrunk_shape
from supple.system.tensors import Obs, copy_as_tensor, has_shape

PLAIN = "obs"  # the name of the only group of a space that is no Dict or Tuple
PRIVILEGED = ("critic", "privileged_state")
SMALLEST_CAMERA = 32  # pixels a side
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # as Gymnasium's goal environments name them
_ARRAY = frozenset((np.ndarray,))


@dataclass(frozen=True)
class Group:
    """One leaf of the observation space. Inside nested spaces its name is dotted: `arm.joints`, `pair.0`."""

    path: tuple[str | int, ...]
    space: Any
    max_length: int
    levels: tuple[float, float] | None = None  # of an image that is no uint8: the values that 0 and 255 stand for
    side: int | None = None  # to which an image is shrunk

    @cached_property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or PLAIN

    @cached_property
    def mask_name(self) -> str:
        return f"{self.name}_mask"

    @cached_property
    def kind(self) -> Literal["vector", "discrete", "image", "sequence"]:
        match self.space:
            case spaces.Box() if self.levels or (self.space.dtype == np.uint8 and len(self.space.shape) > 1):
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
        """As it is stored and read."""
        return shrunk_shape(self.raw_shape, self.image_axes, self.side) if self.kind == "image" else self.raw_shape

    @cached_property
    def raw_shape(self) -> tuple[int, ...]:
        if self.kind == "sequence":
            return (self.max_length, spaces.flatdim(self.space.feature_space))
        return tuple(self.space.shape)

    @cached_property
    def dtype(self) -> torch.dtype:
        return {"image": torch.uint8, "discrete": torch.int64}.get(self.kind, torch.float32)

    @cached_property
    def channels_last(self) -> bool:
        return len(self.raw_shape) >= 3 and self.raw_shape[-1] < self.raw_shape[-3]

    @property
    def image_axes(self) -> tuple[int, int]:
        """Of the height and the width, counted from the end."""
        return (-3, -2) if self.channels_last else (-2, -1)

    @property
    def is_camera(self) -> bool:
        """A smaller image may be a grid of symbols."""
        return self.kind == "image" and min(self.raw_shape[axis] for axis in self.image_axes) >= SMALLEST_CAMERA

    @property
    def space_as_read(self) -> Any:
        if self.shape == self.raw_shape:
            return self.space
        return spaces.Box(self.space.low.min(), self.space.high.max(), self.shape, self.space.dtype)

    def in_own_size(self, batch: Tensor) -> Tensor:
        """A batch of raw images, shrunk. Any other batch stays as it is."""
        if self.shape == self.raw_shape or batch.shape[1:] == self.shape:
            return batch
        levels = self.quantised(batch) if batch.is_floating_point() and self.levels else batch
        return shrunk(levels, self.shape, self.image_axes)

    @cached_property
    def is_plain(self) -> bool:
        return self.name == PLAIN and isinstance(self.space, spaces.Box)

    def pick_from_each(self, rows: Sequence[Any]) -> list[Any]:
        return list(rows if self.is_plain and _ARRAY.issuperset(map(type, rows)) else map(self.pick, rows))

    def pick(self, obs: Any) -> Any:
        """A plain observation and a group of that name stand for each other: a robot with `vary` adds `critic`."""
        if self.is_plain:
            is_grouped = isinstance(obs, dict) and PLAIN in obs
            if is_grouped or isinstance(obs, np.ndarray | Tensor | list):
                return obs[PLAIN] if is_grouped else obs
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
        try:
            if isinstance(values, list) and isinstance(values[0], Tensor):
                values = torch.stack(values)
            tensor = copy_as_tensor(values, torch.float32) if self.kind == "vector" else _in_own_type(values)
        except (ValueError, TypeError, RuntimeError):
            tensor = self._row_by_row(values)
        if not (shape := tuple(tensor.shape)) or shape[1:] != self.raw_shape:
            tensor = self._reshaped(tensor)
        return {self.name: tensor if self.kind == "vector" else self.in_own_size(self._whole(tensor))}

    def _row_by_row(self, values: Any) -> Tensor:
        """One copy may give 0.3 where another gives [0.3]."""
        try:
            return torch.cat([self._reshaped(copy_as_tensor(row, torch.float32).cpu()[None]) for row in values])
        except SpaceError:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            raise SpaceError(
                f"The observation {self.name!r} is not an array of shape {self.raw_shape}: {error}"
            ) from None

    def _reshaped(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim or not has_shape(tensor.shape[1:], self.raw_shape):
            raise SpaceError(
                f"The observation {self.name!r} has the shape {tuple(tensor.shape[1:])}, "
                f"but its space has {self.raw_shape}."
            )
        return tensor.reshape(len(tensor), *self.raw_shape)

    def _whole(self, given: Tensor) -> Tensor:
        """As the levels of an image or as discrete values. What that loses is told of, unless it is on a GPU."""
        is_as_stored = given.dtype == self.dtype and not self.levels
        if is_as_stored and (self.kind == "image" or not given.is_cpu or self._are_choices(given)):
            return given
        whole = self.quantised(given) if self.levels else given.to(self.dtype)
        if given.is_cpu:
            values = given.double().numpy()
            low, high = self.levels or ((0, 255) if self.kind == "image" else self._ends)
            slack = (high - low) / 255 if self.levels else 0
            is_kept = (values >= low - slack) & (values <= high + slack) & (bool(slack) | (values == values.round()))
            if not is_kept.all():
                self._tell_of_loss(values[~is_kept][0])
        return whole

    def quantised(self, image: Tensor) -> Tensor:
        assert self.levels is not None
        low, high = self.levels
        return ((image.float() - low) * (255 / (high - low)) + 0.5).nan_to_num(0.0).clamp(0, 255).to(torch.uint8)

    @property
    def counts(self) -> np.ndarray:
        """How many values each entry of a discrete group may take."""
        return np.asarray(self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec, np.int64)

    @cached_property
    def _ends(self) -> tuple[Any, Any]:
        """The lowest and highest discrete value."""
        if not self.shape:
            return int(self.space.start), int(self.space.start) + int(self.counts.sum()) - 1
        return self.space.start.astype(np.int64), self.space.start.astype(np.int64) + self.counts - 1

    def _are_choices(self, values: Any) -> bool:
        low, high = self._ends
        if not self.shape and 0 < values.shape[0] <= 64:  # for so few, a list is several times as quick
            return low <= min(listed := values.tolist()) and max(listed) <= high
        return not (((array := np.asarray(values)) < low) | (array > high)).any()

    def _tell_of_loss(self, value: Any) -> None:
        if vars(self).setdefault("_first_lost", value) is not value:
            return
        cure = "Declare a space that holds every value."
        if self.kind == "image":
            cure = "Set `images.bounds` to its range." if self.levels else "Give whole numbers from 0 to 255."
        held = f"the range {self.levels}" if self.levels else f"its space {self.space!s:.200}"
        warn(
            f"The observation {self.name!r} has the value {value:g}, which {held} cannot hold, so the networks cannot "
            f"tell it from others. {cure} This is said once."
        )

    @cached_property
    def _choices_in_an_item(self) -> list["Group"]:
        leaves = leaves_of(self.space.feature_space)
        return [
            Group(path, leaf, 0) for path, leaf in leaves if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]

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
                if item_space.shape is not None and not has_shape(np.shape(item), item_space.shape):
                    raise SpaceError(
                        f"An item of {self.name!r} has the shape {tuple(np.shape(item))}, "
                        f"but its space has {item_space.shape}."
                    )
                for leaf in self._choices_in_an_item:
                    if not leaf._are_choices(np.reshape(value := leaf.pick(item), (1, *leaf.shape))):
                        raise SpaceError(f"An item of {self.name!r} has the value {value}, outside {leaf.space}.")
                padded[row, column], mask[row, column] = np.asarray(spaces.flatten(item_space, item)), True
        return {self.name: torch.from_numpy(padded), self.mask_name: torch.from_numpy(mask)}


def _in_own_type(values: Any) -> Tensor:
    return values.detach().clone() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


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
        leaves = [Group(path, leaf, config.max_length, side=config.images.size) for path, leaf in leaves_of(space)]
        leaves = [_as_image(leaf, config.images) if leaf.name in config.images.groups else leaf for leaf in leaves]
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
        chosen = [leaf for leaf in chosen if 0 not in (leaf.space.shape or ())]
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
        return {name: tensor for group in self for name, tensor in group.tensors(group.pick_from_each(rows)).items()}

    def in_own_size(self, obs: Obs) -> Obs:
        """For tensors that have not come through `read`, as an export's do not."""
        return obs | {group.name: group.in_own_size(obs[group.name]) for group in self}

    def device_of(self, obs: Any) -> torch.device | None:
        """None where it holds arrays."""
        value = next((group for group in self if group.kind != "sequence"), self[0]).pick(obs)
        return value.device if isinstance(value, Tensor) else None

    def read(self, obs: Any) -> tuple[Obs, bool, torch.device | None]:
        """From one observation or a batch. Also says whether it was a batch, and its device if it held tensors."""
        telling = next((group for group in self if group.kind != "sequence"), self[0])
        value = telling.pick(obs)
        is_batch = telling.is_batch(value)
        tensors = self.from_batch(obs) if is_batch else self.from_rows([obs])
        return tensors, is_batch, value.device if isinstance(value, Tensor) else None


def _as_image(group: Group, settings: Images) -> Group:
    space = group.space
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        raise SpaceError(
            f"`images.groups` names {group.name!r}, which is a {space!s:.200}. Name a Box with two axes or more."
        )
    low, high = settings.bounds or (float(space.low.min()), float(space.high.max()))
    if not 0 < high - low < 1e30:
        raise SpaceError(
            f"The image {group.name!r} has values from {low} to {high}. Set `images.bounds` to its darkest and "
            "brightest value, such as (0, 1), (-1, 1) or (0, 255)."
        )
    return group if space.dtype == np.uint8 else replace(group, levels=(low, high))


def check_images(groups: "Groups", config: Config) -> None:
    names = [group.name for group in groups]
    for name in set(config.images.groups) - set(names):
        raise SpaceError(f"`images.groups` names {name!r}, but the networks read {names}.{suggest(name, names)}")
    for group in groups if config.critic.encoder is None else ():
        if group.kind == "vector" and sum(size >= SMALLEST_CAMERA for size in group.shape) >= 2:
            warn(
                f"The observation {group.name!r}, {group.space.dtype} of shape {group.shape}, is read as "
                f"{math.prod(group.shape):,} separate numbers. If it is an image, name it in `images.groups`: it then "
                "gets convolutions, and a quarter of the memory."
            )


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
