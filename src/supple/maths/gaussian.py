"""The tanh-squashed Gaussian (Haarnoja et al. 2018, appendix C)."""

import math

from torch import Tensor
from torch.nn.functional import softplus


def log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """log N(u; μ, σ) at u = μ + σ·noise, summed over the last axis."""
    return (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def log_tanh_jacobian(u: Tensor) -> Tensor:
    """Σ log(1 − tanh² u) over the last axis, in a form that stays exact where tanh rounds to ±1."""
    return (2 * (math.log(2) - u - softplus(-2 * u))).sum(-1)


def squash_into(x: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * (x.tanh() + 1) / 2
