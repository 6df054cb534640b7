"""Evening out a matrix's singular values, by the Newton-Schulz iteration of Muon (Jordan et al. 2024)."""

import torch
from torch import Tensor

# Each round takes a singular value σ in [0, 1] to aσ + bσ³ + cσ⁵, which lifts the small ones and keeps all below 1.2.
A, B, C = 3.4445, -4.775, 2.0315
ROUNDS = 2
GROUP = 32  # columns, at most. A round costs as much as the matrix has entries, times this


def orthogonalized(matrices: Tensor, eps: float) -> Tensor:
    """[..., rows, columns], with each group of columns nearly orthogonal and of mean square 1.

    A group whose norm is far below `eps` stays small.
    """
    rows, columns = matrices.shape[-2:]
    group = max(size for size in range(1, GROUP + 1) if columns % size == 0)
    x = matrices.reshape(-1, rows, columns // group, group).transpose(1, 2).reshape(-1, rows, group)
    x = x * (_total(x.square()).sqrt() + eps).reciprocal()
    identity = torch.eye(group, device=x.device)
    for _ in range(ROUNDS):
        gram = torch.bmm(x.mT, x)
        x = torch.bmm(x, A * identity + B * gram + C * torch.bmm(gram, gram))
    x = x * ((rows * group) ** 0.5 * _total(x.square()).clamp(min=0.25).rsqrt())
    return x.view(-1, columns // group, rows, group).transpose(1, 2).reshape(matrices.shape)


def _total(x: Tensor) -> Tensor:
    return x.sum((1, 2), keepdim=True)
