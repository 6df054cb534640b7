"""Distributions of returns: the categorical projection and the quantile loss."""

import torch
from torch import Tensor


def project(values: Tensor, masses: Tensor, low: float, high: float) -> Tensor:
    """Moves `masses` at `values` onto evenly spaced atoms from `low` to `high` (Bellemare et al. 2017, eq. 7).

    All are [..., atom]. Each row is scattered by itself, so rounding cannot leak mass into its neighbour.
    """
    last = masses.shape[-1] - 1
    position = ((values - low) * (last / (high - low))).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    upper_share = masses * (position - below)
    below = below.expand_as(upper_share)
    projected = torch.zeros_like(upper_share).scatter_add(-1, below, masses - upper_share)
    return projected.scatter_add(-1, below + 1, upper_share)


def huber(error: Tensor) -> Tensor:
    """The Huber loss with δ = 1."""
    size = error.abs()
    return torch.where(size < 1, 0.5 * error.square(), size - 0.5)


def quantile_huber(quantiles: Tensor, samples: Tensor) -> Tensor:
    """The quantile Huber loss at midpoint quantiles (Dabney et al. 2018, eq. 10), as a mean over all pairs.

    [..., quantile] and [..., sample] give [...].
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count
    error = samples[..., None, :] - quantiles[..., None]
    return ((levels[:, None] - (error < 0).float()).abs() * huber(error)).mean((-2, -1))
