"""What a traced function comes to: a list of statements that read and write flat buffers.

A loop runs over one flat index. A view maps that index to a place in a buffer, so reshaping, slicing, transposing and
broadcasting are no operations at all.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, Literal, NamedTuple

import torch

from supple.accel.ops import COMPARISONS
from supple.errors import CodeError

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


class OutOfRangeError(CodeError, IndexError, RuntimeError):
    """PyTorch raises either of the last two, depending on the operation."""


class DivisionError(CodeError, RuntimeError):
    """Of whole numbers, by zero."""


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

    def reach(self, period: int = 0) -> int:
        """How far its last place lies from its first, without the strides that are multiples of `period`."""
        return sum((size - 1) * stride for size, stride in self.axes if not period or stride % period)

    def may_overlap(self, other: "View") -> bool:
        if self.buffer is not other.buffer:
            return False
        if self.is_indexed or other.is_indexed or self.dtype != other.dtype:
            return True
        # Modulo one of their strides, slices such as the chunks of a row lie in runs that can be told apart.
        for period in (0, *(stride for _, stride in self.axes if stride > 1)):
            own, others = self.reach(period), other.reach(period)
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


def _operator(op: str, *, is_reflected: bool = False) -> Callable[["Expr", "Operand"], "Expr"]:
    return lambda self, other: apply(op, other, self) if is_reflected else apply(op, self, other)


class Expr:
    """An operation of `ops.py` on its operands; or a "constant" `number`; or a "load" of `view`, plus any index."""

    __slots__ = ("dtype", "number", "op", "operands", "view")

    def __init__(
        self, op: str, dtype: torch.dtype, *operands: "Expr", view: View | None = None, number: float = 0
    ) -> None:
        self.op, self.dtype, self.operands, self.view, self.number = op, dtype, operands, view, number

    @staticmethod
    def load(view: View, *index: "Expr") -> "Expr":
        return Expr("load", view.dtype, *index, view=view)

    def __add__(self, other: "Operand") -> "Expr":
        return apply("or" if self.dtype == torch.bool else "add", self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        other = _lifted(other, self.dtype)
        if self._is_one() or other._is_one():
            return other if self._is_one() else self
        return apply("and" if self.dtype == torch.bool else "mul", self, other)

    def _is_one(self) -> bool:
        return self.op == "constant" and self.number == 1

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    __radd__, __sub__, __truediv__ = __add__, _operator("sub"), _operator("div")
    __rsub__, __rtruediv__ = _operator("sub", is_reflected=True), _operator("div", is_reflected=True)
    __lt__, __le__, __gt__ = _operator("lt"), _operator("le"), _operator("gt")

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
            if node.view is not None:
                new[node] = replace(node.view, *operands)
            else:
                new[node] = Expr(node.op, node.dtype, *operands) if operands else node
        return new[self]

    def outline(self, of_view: Callable[[View], Hashable]) -> Hashable:
        """Equal for values that are computed alike, from views for which `of_view` is equal."""
        places = {node: place for place, node in enumerate(self.nodes())}
        return tuple(
            (node.op, node.dtype, repr(node.number), node.view and of_view(node.view), *map(places.get, node.operands))
            for node in places
        )


Operand = Expr | float


def constant(number: float, dtype: torch.dtype) -> Expr:
    number = float(number) if dtype.is_floating_point else int(bool(number) if dtype == torch.bool else number)
    return Expr("constant", dtype, number=number)


def _lifted(operand: Operand, dtype: torch.dtype) -> Expr:
    return operand if isinstance(operand, Expr) else constant(operand, dtype)


def apply(op: str, *operands: Operand) -> Expr:
    """The operands have one type, which a number among them takes."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return Expr(op, torch.bool if op in COMPARISONS else dtype, *(_lifted(operand, dtype) for operand in operands))


def pick(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    choice = apply("pick", chosen, other)
    return Expr("pick", choice.dtype, condition, *choice.operands)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == torch.bool:
        return apply("ne", value, 0)
    if value.dtype.is_floating_point and not dtype.is_floating_point:
        return cast(Expr("truncate", torch.int64, value), dtype)
    return Expr("cast", dtype, value)


Combine = Literal["add", "max", "min"]  # of `ops.py`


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
    """Float32. The views keep their three axes, [member, row, column], and the result's rows are dense.

    With `parts`, each of the first operand's three axes is itself several, as where it reads an image's windows. That
    operand's view then has all of them in a row.
    """

    reads: list[View]
    writes: list[View]
    parts: tuple[Axes, Axes, Axes] | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the members, the rows, the inner axis and the columns."""
        (members, _), (inner, _), (columns, _) = self.reads[1].axes
        return members, self.writes[0].axes[1][0], inner, columns

    def as_loop(self) -> Loop:
        """Over [member, row, inner, column]. With the columns innermost, a compiler may vectorise it as it stands."""
        (a, b), (out,), (_, rows, inner, columns) = self.reads, self.writes, self.sizes
        a = a._replace(axes=merged([*a.axes, (columns, 0)]))
        b = b._replace(axes=merged([b.axes[0], (rows, 0), *b.axes[1:]]))
        out = out._replace(axes=merged([*out.axes[:2], (inner, 0), out.axes[2]]))
        return Loop(out, Expr.load(a) * Expr.load(b), "add")


@dataclass(eq=False)
class Check:
    """Where the one flag that it reads is set, the program stops with this error. No later change of state is made."""

    error: CodeError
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


Statement = Loop | Matmul | Check | TorchCall
