"""What every reader turns a checkpoint into."""

from dataclasses import dataclass, field

import gymnasium
from torch import Tensor

from supple.config.tree import Tree

Tensors = dict[str, Tensor]
Moments = dict[str, Tensors]
"""Adam's `step`, `exp_avg` and `exp_avg_sq` by weight, as an optimiser loads them."""


@dataclass
class Statistics:
    """A normaliser over all of a network's groups, side by side."""

    mean: Tensor
    std: Tensor
    count: Tensor


@dataclass
class Net:
    """An actor, or all critics. Tensors have supple's names and shapes."""

    weights: Tensors
    inputs: int  # entries of the observation
    groups: tuple[str, ...] = ()  # the names under which the source read them, if known
    statistics: Statistics | None = None


@dataclass
class Source:
    library: str
    settings: Tree
    actor: Net
    critic: Net
    target_critic: Tensors
    moments: dict[str, Moments]  # by optimiser
    action_shape: tuple[int, ...]
    action_bounds: tuple[list[float], list[float]] | None  # what −1 and 1 stand for, if the file tells
    observation_space: gymnasium.Space | None  # for an import with no environment, if the file tells
    has_privileged_critic: bool
    acts_in_env_bounds: bool  # whether the source took `action_bounds` from its environment's space
    target_actor: Tensors | None = None
    # These sources count in vector steps, so these settings wait for the number of environments.
    updates_per_vector_step: float | None = None
    capacity_per_env: int | None = None
    learning_starts_per_env: int | None = None
    losses: dict[str, str] = field(default_factory=dict)  # what cannot be imported, by the setting that replaces it
