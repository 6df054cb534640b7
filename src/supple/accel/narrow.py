"""Where only a few columns of a value are read, only those are computed.

The actor's gradient is one: of all that the critics read, it needs the action's columns alone.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from supple.accel.ir import Buffer, Expr, Loop, Matmul, Statement, View, common_shape, merged


class Columns(NamedTuple):
    width: int  # of a whole row
    first: int
    size: int


def narrowed(statements: list[Statement]) -> list[Statement]:
    writers = Counter(view.buffer for statement in statements for view in statement.writes)
    reads: dict[Buffer | None, list[View]] = defaultdict(list)
    result: list[Statement] = []
    for statement in reversed(statements):
        new = [statement]
        if isinstance(statement, Loop | Matmul):
            (out,) = statement.writes
            is_own = out.buffer is not None and out.buffer.kind == "scratch" and writers[out.buffer] == 1
            if is_own and (columns := _columns_of(reads[out.buffer], out)):
                new = _of_loop(statement, columns) if isinstance(statement, Loop) else _of_product(statement, columns)
        for own in reversed(new):
            result.append(own)
            for view in own.reads:
                reads[view.buffer].append(view)
    return result[::-1]


def _columns_of(reads: list[View], out: View) -> Columns | None:
    """Those to which all these views keep, if they are at most half of a row."""
    if not reads or any(view.is_indexed or view.dtype != out.dtype for view in reads):
        return None
    for width in sorted({stride for _, stride in reads[0].axes if stride > 1}):
        first = min(view.offset % width for view in reads)
        size = max(view.offset % width + view.reach(width) for view in reads) + 1 - first
        if first + size <= width and 2 * size <= width:
            return Columns(width, first, size)
    return None


def _of_loop(loop: Loop, columns: Columns) -> list[Statement]:
    (width, first, size), out = columns, loop.out
    *outer, (length, stride) = out.axes or ((1, 0),)
    if loop.index or stride != 1 or any(whole % width for whole in (length, out.offset, *(s for _, s in outer))):
        return [loop]
    index = View(None, out.dtype, first, merged([(out.size // width, width), (size, 1)]))
    moved = {view: own for view in (out, *loop.views) if (own := view.at(index)) is not None}
    if len(moved) < len({out, *loop.views}) or common_shape(moved.values()) is None:
        return [loop]
    return [Loop(moved[out], loop.value.with_loads(lambda view, *at: Expr.load(moved[view], *at)), loop.combine)]


def _of_product(product: Matmul, columns: Columns) -> list[Statement]:
    """Its result's rows are dense, so it gets a buffer of its own, which is then copied into place."""
    (a, b), (out,), (width, first, size) = product.reads, product.writes, columns
    members, rows, _, length = product.sizes
    if length != width or out.offset:
        return [product]
    step = b.axes[2][1]
    b = b._replace(offset=b.offset + first * step, axes=(*b.axes[:2], (size, step)))
    buffer = Buffer("scratch", members * rows * size * out.dtype.itemsize)
    own = View(buffer, out.dtype, 0, ((members, rows * size), (rows, size), (size, 1)))
    place = out._replace(offset=first, axes=merged([(members * rows, width), (size, 1)]))
    return [Matmul([a, b], [own], product.parts), Loop(place, Expr.load(own._replace(axes=merged(own.axes))))]
