"""Steps on buffers that are too large for the cache, such as a batch of images, take the batch part by part.

A part goes through all the steps before the next one begins, so what lies between two steps stays in the cache.
"""

from collections import Counter
from collections.abc import Iterable, KeysView
from typing import NamedTuple

from supple.accel.ir import Axes, Buffer, Expr, Loop, Matmul, View, merged
from supple.accel.optimize import Kernel, Step

PARTS = 32
LARGE = 2**20  # bytes of a buffer
FEWEST_ROWS = 64  # of a product's part, over which the packing of its second operand is spread

Place = tuple[object, ...]  # a view without its axes


class Part(NamedTuple):
    """The first part of a step, and how many entries further each of its views lies in the next part."""

    step: Kernel | Matmul
    strides: dict[Place, int]

    def stays_apart(self, view: View) -> bool:
        """Whether each part keeps to its own share of the buffer."""
        assert view.buffer is not None
        stride = self.strides[view[:3]]
        is_even = stride * PARTS * view.dtype.itemsize == view.buffer.nbytes
        return is_even and not view.is_indexed and view.offset + view.reach() < stride


class Tiles:
    """Steps that run part by part. An `inner` buffer is theirs alone, and needs the room of only one part."""

    def __init__(self, parts: list[Part], inner: set[Buffer]) -> None:
        self.parts, self.inner = parts, inner
        self.room = Buffer("scratch", 0)  # for those, once they are laid out
        self.offsets: dict[Buffer, int] = {}  # of each in a lane's share of that
        self.reads = [view for part in parts for view in part.step.reads if view.buffer not in inner]
        self.writes = [view for part in parts for view in part.step.writes if view.buffer not in inner]


def tiled(steps: list[Step]) -> list[Step | Tiles]:
    """Other steps move ahead of the tiles, or behind them, where that changes no result."""
    users = Counter(buffer for step in steps for buffer in touched([step]))
    done: list[Step | Tiles] = []
    inside: dict[Step, Part] = {}
    behind: list[Step] = []

    def close() -> None:
        own = Counter(buffer for step in inside for buffer in touched([step]))
        made = (buffer for buffer in _written(inside) if buffer.kind == "scratch")
        inner = {buffer for buffer in made if own[buffer] == users[buffer]}
        done.extend([Tiles(list(inside.values()), inner)] if inner else inside)
        done.extend(behind)
        inside.clear()
        behind.clear()

    for step in steps:
        if not isinstance(step, Kernel | Matmul):
            close()
            done.append(step)
        elif (part := _part_of(step)) is None:
            (behind if _must_follow(step, [*inside, *behind]) else done).append(step)
        else:
            if _must_follow(step, behind) or not _are_independent([*inside.values(), part]):
                close()
            inside[step] = part
    close()
    return done


def touched(steps: Iterable[Step | Tiles]) -> KeysView[Buffer]:
    """In the order of their use."""
    return dict.fromkeys(view.buffer for step in steps for view in step.reads + step.writes if view.buffer).keys()


def _written(steps: Iterable[Step]) -> set[Buffer]:
    return {view.buffer for step in steps for view in step.writes if view.buffer}


def _must_follow(step: Step, others: list[Step]) -> bool:
    return bool(_written([step]) & touched(others) or touched([step]) & _written(others))


def _are_independent(parts: list[Part]) -> bool:
    written = _written(part.step for part in parts)
    views = ((part, view) for part in parts for view in part.step.reads + part.step.writes)
    return all(part.stays_apart(view) for part, view in views if view.buffer in written)


class _UnevenError(Exception):
    """A step cannot be cut into equal parts."""


def _part_of(step: Kernel | Matmul) -> Part | None:
    if all(buffer.nbytes < LARGE or buffer.kind == "state" for buffer in touched([step])):
        return None
    strides: dict[Place, int] = {}
    try:
        part = Part(_cut_kernel(step, strides) if isinstance(step, Kernel) else _cut_product(step, strides), strides)
    except _UnevenError:
        return None
    return part if _are_independent([part]) else None


def _cut(view: View, axes: Axes, strides: dict[Place, int]) -> Axes:
    """`axes` of `view`, with the first part of the outermost one."""
    if not axes or axes[0][0] % PARTS:
        raise _UnevenError
    (size, step), *rest = axes
    _note(view, size // PARTS * step, strides)
    return (size // PARTS, step), *rest


def _note(view: View, stride: int, strides: dict[Place, int]) -> None:
    if strides.setdefault(view[:3], stride) != stride or (view.buffer is None and stride):
        raise _UnevenError


def _cut_kernel(kernel: Kernel, strides: dict[Place, int]) -> Kernel:
    def cut(view: View) -> View:
        return view._replace(axes=merged(_cut(view, view.axes, strides)))

    loops = [loop.with_loads(lambda view, *index: Expr.load(cut(view), *index)) for loop in kernel.loops]
    part = Kernel(loops[0])
    part.loops = [Loop(cut(loop.out), loop.value, loop.combine, loop.index) for loop in loops]
    part.reads, part.writes = list(map(cut, kernel.reads)), list(map(cut, kernel.writes))
    return part


def _cut_product(product: Matmul, strides: dict[Place, int]) -> Matmul:
    """By its members or, where it has only one, by its rows."""
    (a, b), (out,), (members, rows, _, _) = product.reads, product.writes, product.sizes
    axis = int(members == 1)
    if axis and rows < PARTS * FEWEST_ROWS:
        raise _UnevenError

    def cut(view: View) -> View:
        return view._replace(axes=view.axes[:axis] + _cut(view, view.axes[axis:], strides))

    if axis:
        _note(b, 0, strides)
    b = b if axis else cut(b)
    if product.parts is None:
        return Matmul([cut(a), b], [cut(out)])
    of_members, of_rows, inner = (_cut(a, own, strides) if i == axis else own for i, own in enumerate(product.parts))
    return Matmul([a._replace(axes=of_members + of_rows + inner), b], [cut(out)], (of_members, of_rows, inner))
