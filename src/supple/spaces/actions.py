"""The one map between the learner's actions and the environment's."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from supple.data import copy_as_tensor
from supple.errors import SpaceError

UNBOUNDED = 1e30  # simulators often write the largest float32 for "no bound"


class ActionMap(nn.Module):
    """Inside the learner an action is a flat vector in [−1, 1], or one-hot where the space is Discrete."""

    centre: Tensor
    half_range: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: gymnasium.Space, bounds: tuple[Any, Any] | None = None) -> None:
        super().__init__()
        self.space: Any = space
        self.discrete = isinstance(space, spaces.Discrete)
        self.shape: tuple[int, ...] = space.shape or ()
        if isinstance(space, spaces.Discrete):
            self.size, self.start = int(space.n), int(space.start)
            return
        if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise SpaceError(
                f"The action space is {space}, but supple acts in a Box of floats or in a Discrete. "
                "Convert it with a `gymnasium.ActionWrapper`."
            )
        self.size = space.low.size
        low, high = _checked_bounds(space, bounds)
        tensors = {"centre": (high + low) / 2, "half_range": (high - low) / 2, "low": space.low, "high": space.high}
        for name, values in tensors.items():
            self.register_buffer(name, torch.tensor(values.ravel()).float(), persistent=False)

    def to_env(self, action: Tensor, *, clip: bool = True) -> Tensor:
        if self.discrete:
            return action.argmax(-1) + self.start
        action = torch.addcmul(self.centre, action, self.half_range)
        return (action.clamp(self.low, self.high) if clip else action).reshape(-1, *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        if self.discrete:
            return (action[:, None] - self.start == torch.arange(self.size, device=action.device)).float()
        # A joint whose bounds are equal cannot move, and reads as zero.
        return torch.where(self.half_range > 0, (action.reshape(-1, self.size) - self.centre) / self.half_range, 0)

    def read(self, action: Any, rows: int, is_batch: bool) -> Tensor:
        """The caller's action, in the environment's units, as [rows, ...]."""
        try:
            tensor = copy_as_tensor(action, torch.int64 if self.discrete else torch.float32)
        except (TypeError, ValueError):
            raise SpaceError(
                f"The action {action!r:.80} is not an array of numbers. Of `predict`'s pair, pass the first."
            ) from None
        expected = (rows, *self.shape) if is_batch else self.shape
        if tensor.shape != expected and not (tensor.numel() == 1 == np.prod(expected)):
            raise SpaceError(f"The action has the shape {tuple(tensor.shape)}, but {expected} was expected.")
        if self.discrete and tensor.is_cpu and ((tensor < self.start) | (tensor >= self.start + self.size)).any():
            raise SpaceError(f"The action {tensor.tolist()} is not in {self.space}.")
        return tensor.reshape(rows, *self.shape)

    def to_numpy(self, action: Tensor) -> np.ndarray:
        """An action in the environment's units, in the space's own type."""
        return self.in_own_type(action.cpu().numpy())

    def in_own_type(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == self.space.dtype or self.discrete:
            return array.astype(self.space.dtype, copy=False)
        # A bound that float32 cannot hold may have been rounded outwards.
        return array.astype(self.space.dtype).clip(self.space.low, self.space.high)

    def answer(self, action: Tensor, is_batch: bool, device: torch.device | None) -> Any:
        """An action in the environment's units, in the form in which the caller gave the observation."""
        result = self.to_numpy(action) if device is None else action.to(device)
        return result if is_batch else result[0]


def _checked_bounds(space: spaces.Box, bounds: tuple[Any, Any] | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        ends = [np.asarray(end, np.float64) for end in bounds or (space.low, space.high)]
        low, high = (
            end.reshape(space.shape) if end.size == space.low.size else np.broadcast_to(end, space.shape)
            for end in ends
        )
    except (ValueError, TypeError):
        raise SpaceError(
            f"`action_bounds` should be (low, high), each a number or {space.low.size} numbers, not {bounds}."
        ) from None
    if not (np.abs([low, high]) < UNBOUNDED).all():
        raise SpaceError(
            f"The action space {space} has no finite bounds, so supple cannot tell how large an action may be. "
            "Set `action_bounds`, for example action_bounds=(-1, 1) or --action-bounds -1 1."
        )
    if (low > high).any():
        raise SpaceError(f"`action_bounds` should be (low, high) with low ≤ high, not {bounds}.")
    return low, high
