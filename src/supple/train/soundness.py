"""Values from a simulator that blew up, which may reach neither the actor nor replay."""

import torch
from torch import Tensor

from supple.data import Obs, Step

LARGEST_VALUE = 1e15  # anything larger comes from a simulator that blew up, and its square would overflow


def tamed(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0).clamp(-LARGEST_VALUE, LARGEST_VALUE) if x.is_floating_point() else x


def check_step(obs: Obs, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    """Which rows are transitions to learn from, and for each field, which environments' values were sound."""
    fields = {
        "reward": [step.reward],
        **{f"observation {name!r}": [x, step.successor[name]] for name, x in obs.items()},
    }
    sound = {name: _is_sound(parts) for name, parts in fields.items() if parts[0].is_floating_point()}
    return torch.stack([step.real, *sound.values()]).all(0), sound


def _is_sound(parts: list[Tensor]) -> Tensor:
    """False for NaN too."""
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1).abs().amax(1) < LARGEST_VALUE
