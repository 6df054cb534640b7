"""Running means and variances."""

from torch import Tensor


def merge_moments(mean: Tensor, var: Tensor, count: Tensor, x: Tensor, used: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and count once the rows of `x` where `used` is true are added (Chan et al. 1979).

    `x` is [row, feature], and must be finite in every row; `used` is [row].
    """
    added = used.sum()
    total = count + added
    weights = used.to(x.dtype) / added.clamp(min=1)
    batch_mean = weights @ x
    batch_var = weights @ (x - batch_mean).square()
    share = added.to(x.dtype) / total.clamp(min=1)
    shift = batch_mean - mean
    return mean + share * shift, var.lerp(batch_var, share) + share * (1 - share) * shift.square(), total
