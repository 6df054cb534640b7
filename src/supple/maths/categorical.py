"""Choosing among values by their logits."""

import math

import torch
from torch import Tensor

NEVER = -1e9  # a logit whose probability is 0. It is finite, so that 0 times its log is 0


def without(logits: Tensor, forbidden: Tensor) -> Tensor:
    return logits.masked_fill(forbidden, NEVER)


def one_hot_max(scores: Tensor, axis: int = -1) -> Tensor:
    """`axis` counts from the end."""
    places = torch.arange(scores.shape[axis], device=scores.device).view(-1, *(1,) * (-1 - axis))
    return (scores.argmax(axis, keepdim=True) == places).float()


def gumbel(noise: Tensor) -> Tensor:
    """From standard normal noise. The largest of logits + this is a sample (Maddison et al. 2014)."""
    uniform = 0.5 + 0.5 * (noise * math.sqrt(0.5)).erf()
    return -(-uniform.clamp(1e-7, 1 - 1e-7).log()).log()
