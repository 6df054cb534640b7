"""Evening out a matrix's singular values, by the Newton-Schulz iteration of Muon (Jordan et al. 2024)."""

from functools import reduce

import torch
from torch import Tensor

# A round takes each singular value σ in [0, 1] to aσ + bσ³ + cσ⁵, which lifts the small ones and stays below 1.21.
A, B, C = 3.4445, -4.775, 2.0315
ROUNDS = 4
GROUP = 16  # columns, at most. Whole layers would cost more than the rest of an update
LEAST_TOTAL = 0.25  # of σ². Where it begins as 1, the rounds leave it above this


def orthogonalized(matrices: Tensor, eps: float) -> Tensor:
    """[..., rows, columns], where each group of columns is closer to orthogonal, and has a mean square of 1.

    A group whose norm is far below `eps` stays small. Each round multiplies X by a polynomial in XᵀX, so the rounds
    can run on that small matrix alone.
    """
    rows, columns = matrices.shape[-2:]
    size = max(size for size in range(1, GROUP + 1) if columns % size == 0)
    groups = matrices.reshape(-1, rows, columns // size, size).transpose(1, 2).reshape(-1, rows, size)
    identity = torch.eye(size, dtype=matrices.dtype, device=matrices.device)

    def trace(x: Tensor) -> Tensor:
        return (x * identity).sum((1, 2), keepdim=True)

    gram = torch.bmm(groups.mT, groups)
    shrink = (trace(gram) + eps**2).reciprocal()
    gram, factors = gram * shrink, []
    for _ in range(ROUNDS):
        factors.append(factor := A * identity + B * gram + C * torch.bmm(gram, gram))
        gram = torch.bmm(torch.bmm(gram, factor), factor)
    scale = shrink.sqrt() * (rows * size / trace(gram).clamp(min=LEAST_TOTAL)).sqrt()
    groups = torch.bmm(groups, reduce(torch.bmm, factors) * scale)
    return groups.view(-1, columns // size, rows, size).transpose(1, 2).reshape(matrices.shape)
