"""What a traced function comes to: a list of statements that read and write flat buffers.

A loop runs over one flat index. A view maps that index to a place in a buffer, so reshaping, slicing, transposing and
broadcasting are no operations at all.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, Literal, NamedTuple

import torch

C_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "u8",
}
Axes = tuple[tuple[int, int], ...]  # each axis's size and stride, outermost first


class UntraceableError(Exception):
    """A function cannot be put into these terms. The text goes on from "because"."""


@dataclass(eq=False, slots=True)
class Buffer:
    """State outlives a call. Arguments and results lie elsewhere at each call. Scratch is shared out by `Program`."""

    kind: Literal["state", "argument", "result", "scratch"]
    nbytes: int
    storage: torch.UntypedStorage | None = None  # of state


class View(NamedTuple):
    buffer: Buffer | None  # with None, the place itself is the value, as in `arange`
    dtype: torch.dtype
    offset: int
    axes: Axes
    is_indexed: bool = False  # whether data adds to the place, so that it may lie anywhere in the buffer

    @property
    def size(self) -> int:
        return math.prod([size for size, _ in self.axes])

    def repeats(self) -> bool:
        return any(stride == 0 for _, stride in self.axes)

    def is_whole(self) -> bool:
        """Whether it passes through all of its buffer, in order."""
        is_dense = self.axes in ((), ((self.size, 1),)) and not self.is_indexed
        return is_dense and self.buffer is not None and self.size * self.dtype.itemsize == self.buffer.nbytes

    def strides_in(self, shape: Sequence[int]) -> list[int]:
        """For a `shape` that splits these axes further."""
        strides, axes, inside = [], list(self.axes), 1
        for size in reversed(shape):
            strides.append(axes[-1][1] * inside)
            inside *= size
            if inside == axes[-1][0]:
                inside, _ = 1, axes.pop()
        return strides[::-1]

    def may_overlap(self, other: "View") -> bool:
        if self.buffer is not other.buffer:
            return False
        if self.is_indexed or other.is_indexed or self.dtype != other.dtype:
            return True
        # Modulo one of their strides, slices such as the chunks of a row lie in runs that can be told apart.
        for period in (0, *(stride for _, stride in self.axes if stride > 1)):
            own, others = (_reach(view.axes, period) for view in (self, other))
            gap = other.offset - self.offset
            if (own < gap % period < period - others) if period else (gap > own or -gap > others):
                return False
        return True

    def at(self, index: "View") -> "View | None":
        """This view at the flat indices that are the places of `index`; None if strides cannot say that."""
        levels, unit, offset = [], 1, self.offset
        for size, stride in reversed(self.axes):
            digit = index.offset // unit % size
            levels.append([unit, size, stride, digit])  # the last is the largest digit that is reached
            offset, unit = offset + digit * stride, unit * size
        axes = []
        for size, step in reversed(index.axes):
            while step and size > 1:
                level = next(level for level in reversed(levels) if level[0] <= step)
                digits, count = step // level[0], size
                if (size - 1) * digits + level[3] >= level[1]:  # it carries into the next axis, so it is split
                    count = level[1] // digits
                    if level[1] % digits or size % count or (count - 1) * digits + level[3] >= level[1]:
                        return None
                if step % level[0]:
                    return None
                axes.append((count, digits * level[2]))
                level[3] += (count - 1) * digits
                size, step = size // count, step * count
            axes.append((size, 0))
        return self._replace(offset=offset, axes=merged(reversed(axes)))


def _reach(axes: Axes, period: int) -> int:
    return sum((size - 1) * stride for size, stride in axes if not period or stride % period)


def merged(axes: Iterable[tuple[int, int]]) -> Axes:
    """As few axes as give the same places in the same order. Views that do so are then equal."""
    result: list[tuple[int, int]] = []
    for size, stride in axes:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


def common_shape(views: Iterable[View]) -> list[int] | None:
    """The loop nest in which all these views have strides, if there is one."""
    cuts = {1}
    for axes in {view.axes for view in views}:
        cuts.update(accumulate([size for size, _ in reversed(axes)], mul))
    pairs = list(pairwise(sorted(cuts, reverse=True)))
    return None if any(outer % inner for outer, inner in pairs) else [outer // inner for outer, inner in pairs]


class Expr:
    """`code` is C, with `{0}`, `{1}`, … for the operands. A load has a `view` instead, and as operand any index."""

    __slots__ = ("code", "dtype", "operands", "view")

    def __init__(self, code: str, dtype: torch.dtype, *operands: "Expr", view: View | None = None) -> None:
        self.code, self.dtype, self.operands, self.view = code, dtype, operands, view

    @staticmethod
    def load(view: View, *index: "Expr") -> "Expr":
        return Expr("", view.dtype, *index, view=view)

    def nodes(self, seen: dict["Expr", None] | None = None) -> dict["Expr", None]:
        """Each once, operands first."""
        seen = {} if seen is None else seen
        if self not in seen:
            for operand in self.operands:
                operand.nodes(seen)
            seen[self] = None
        return seen

    def views(self) -> list[View]:
        return [node.view for node in self.nodes() if node.view is not None]

    def with_loads(self, replace: Callable[..., "Expr"]) -> "Expr":
        """With `replace(view, *index)` in place of each load."""
        new: dict[Expr, Expr] = {}
        for node in self.nodes():
            operands = [new[operand] for operand in node.operands]
            new[node] = Expr(node.code, node.dtype, *operands) if node.view is None else replace(node.view, *operands)
        return new[self]


Combine = Literal["+", "max", "min"]


class Loop:
    """out[i + index] = value, for each i. With `combine`, all that meets in one place is reduced, or added to it."""

    def __init__(self, out: View, value: Expr, combine: Combine | None = None, index: Expr | None = None) -> None:
        self.out, self.value, self.combine, self.index = out, value, combine, index
        self.views = list(dict.fromkeys(value.views() + (index.views() if index else [])))
        self.reads = [view for view in self.views if view.buffer is not None]
        self.writes = [out]

    def with_loads(self, replace: Callable[..., Expr]) -> "Loop":
        return Loop(
            self.out, self.value.with_loads(replace), self.combine, self.index and self.index.with_loads(replace)
        )


@dataclass(eq=False)
class Matmul:
    """Float32. The views keep their three axes, [member, row, column], and the result's rows are dense."""

    reads: list[View]
    writes: list[View]


@dataclass(eq=False)
class TorchCall:
    """An operation that stays with PyTorch. In `arguments` and `results`, views with all their axes are tensors."""

    operation: Any
    arguments: tuple[Any, dict[str, Any]]
    results: list[View | None]
    reads: list[View]
    writes: list[View]


Statement = Loop | Matmul | TorchCall
