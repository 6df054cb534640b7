"""Convolutions and their gradients, as matrix products of an image's windows with the weights.

The windows are copied into a matrix here, but `optimize.py` lets the product read them where they lie in the image.
Inside, channels are the last axis. The copies that give a result PyTorch's own layout vanish in the same way.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from supple.accel.tiles import LARGE, PARTS

Sizes = Sequence[int]
FEW_CHANNELS = 8  # fewer do not fill a vector, so such an image keeps its layout
FEW_PARTS = 8  # of a small batch, whose gradients threads sum side by side


def convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Sizes, padding: Sizes, dilation: Sizes, *form: Any
) -> Any:
    if not _is_known(x, weight, dilation, *form):
        return NotImplemented
    stride, padding = _per_axis(x, stride), _per_axis(x, padding)
    counts = _window_counts(x, weight, stride, padding)
    y = _windows(x, weight.shape[2:], stride, padding, counts) @ _as_matrix(weight)
    y = (y if bias is None else y + bias).view(len(x), *counts, -1).movedim(-1, 1)
    is_channels_last = any(_is_channels_last(tensor) for tensor in (x, weight))
    return y if is_channels_last else y.contiguous()


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, _: Any, stride: Sizes, padding: Sizes, dilation: Sizes, *rest: Any
) -> Any:
    *form, wanted = rest
    if not _is_known(x, weight, dilation, *form):
        return NotImplemented
    stride, padding = _per_axis(x, stride), _per_axis(x, padding)
    parts = math.gcd(len(x), PARTS if x.nbytes >= LARGE else FEW_PARTS)
    rows = grad.movedim(1, -1).contiguous().view(parts, -1, len(weight))
    of_weight = None
    if wanted[1]:
        windows = _windows(x, weight.shape[2:], stride, padding, grad.shape[2:]).unflatten(0, (parts, -1))
        of_weight = (windows.mT @ rows).sum(0).view(*weight.shape[2:], *weight.shape[1::-1])
        of_weight = of_weight.movedim((-1, -2), (0, 1)).contiguous()
    of_bias = rows.view(len(x), -1, len(weight)).sum(1).sum(0) if wanted[2] else None
    return _input_gradient(grad, x, weight, stride, padding) if wanted[0] else None, of_weight, of_bias


def _is_known(x: Tensor, weight: Tensor, dilation: Sizes, is_transposed: bool, _: Sizes, groups: int) -> bool:
    is_plain = not is_transposed and groups == 1 and set(dilation) == {1}
    return is_plain and x.dtype == weight.dtype == torch.float32 and x.numel() > 0 and x.shape[1] == weight.shape[1]


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim > 3 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _per_axis(x: Tensor, sizes: Sizes) -> Sizes:
    return list(sizes) * (x.ndim - 2) if len(sizes) == 1 else sizes


def _window_counts(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> list[int]:
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True)
    return [(size + 2 * before - taps) // step + 1 for size, taps, step, before in axes]


def _as_matrix(weight: Tensor) -> Tensor:
    """[out, in, *taps] as [taps × in, out]."""
    return weight.movedim((0, 1), (-1, -2)).contiguous().view(-1, len(weight))


def _windows(x: Tensor, taps: Sizes, stride: Sizes, before: Sizes, counts: Sizes) -> Tensor:
    """The first of the `counts` windows starts `before` the image, outside which all is zero."""
    sizes = [(count - 1) * step + length for count, step, length in zip(counts, stride, taps, strict=True)]
    return _unfolded(_framed(x, before, sizes), taps, stride, counts)


def _unfolded(x: Tensor, taps: Sizes, stride: Sizes, counts: Sizes) -> Tensor:
    """[batch × window, taps × channel]."""
    for axis, (length, step, count) in enumerate(zip(taps, stride, counts, strict=True), 2):
        x = x.unfold(axis, length, step).narrow(axis, 0, count)
    return x.movedim(1, -1).contiguous().view(len(x) * math.prod(counts), -1)


def _framed(x: Tensor, before: Sizes, sizes: Sizes) -> Tensor:
    """`x` moved by `before`, which may be negative, and then cut or filled with zeros to `sizes`."""
    framed = x.new_empty(*x.shape[:2], *sizes)
    if x.shape[1] >= FEW_CHANNELS or _is_channels_last(x):
        framed = x.new_empty(len(x), *sizes, x.shape[1]).movedim(-1, 1)
    inside = framed
    for axis, (shift, size) in enumerate(zip(before, sizes, strict=True), 2):
        first, last = (min(max(end, 0), size) for end in (shift, shift + x.shape[axis]))
        outside, inside, beyond = inside.split([first, last - first, size - last], axis)
        outside.zero_()
        beyond.zero_()
        x = x.narrow(axis, first - shift if last > first else 0, last - first)
    inside.copy_(x)
    return framed


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> Tensor:
    """Pixels that lie a stride apart meet the same taps, so each such lattice is one convolution of `grad`."""
    axes, flipped = range(2, x.ndim), weight.transpose(0, 1).flip(list(range(2, x.ndim)))
    reach = [-(-length // step) - 1 for length, step in zip(weight.shape[2:], stride, strict=True)]
    spans = zip(x.shape[2:], padding, stride, reach, strict=True)
    framed = _framed(grad, reach, [(size - 1 + pad) // step + 1 + far for size, pad, step, far in spans])
    result = x.new_empty(len(x), *x.shape[2:], x.shape[1]).movedim(-1, 1)
    for starts in itertools.product(*map(range, stride)):
        lattice, taps, source = result, flipped, framed
        for axis, start, step, pad, far in zip(axes, starts, stride, padding, reach, strict=True):
            window, tap = divmod(start + pad, step)
            count = len(range(tap, weight.shape[axis], step))
            lattice = _every(lattice, axis, start, step)
            taps = _every(taps, axis, (weight.shape[axis] - 1 - tap) % step if count else weight.shape[axis], step)
            source = _every(source, axis, window + far + 1 - count, 1)
        if not taps.numel() or not lattice.numel():
            lattice.zero_()
            continue
        product = _unfolded(source, taps.shape[2:], [1] * len(axes), lattice.shape[2:]) @ _as_matrix(taps)
        lattice.copy_(product.view(len(x), *lattice.shape[2:], -1).movedim(-1, 1))
    return result


def _every(x: Tensor, axis: int, start: int, step: int) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, None, step))]
