"""Discounts and n-step returns."""

import torch
from torch import Tensor


def head_discounts(gamma: float, heads: int, k: float) -> list[float]:
    """γᵢ = (1 − bⁱ)ᵏ for i = 1…heads, with b such that the last is γ (Fedus et al. 2019)."""
    base = (1 - gamma ** (1 / k)) ** (1 / heads)
    return [(1 - base**i) ** k for i in range(1, heads)] + [gamma]


def n_step_return(rewards: Tensor, terminated: Tensor, taken: Tensor, powers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ_{j<m} γʲ·rⱼ, the discount γᵐ (0 after a termination), and m, the number of steps taken.

    `rewards`, `terminated` and `taken` are [..., n], where `taken` is true for the first m steps.
    `powers` is γʲ as [n + 1, discount head]. The return and the discount are [..., discount head].
    """
    steps = taken.sum(-1)
    reward = ((rewards * taken)[..., None] * powers[:-1]).sum(-2)
    discount = torch.where((terminated & taken).any(-1, keepdim=True), 0, powers[steps])
    return reward, discount, steps
