"""Fewer passes over memory: values are computed where they are used, and loops over the same range become one."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable

from supple.accel.ir import Buffer, Check, Expr, Loop, Matmul, Statement, TorchCall, View, common_shape
from supple.accel.narrow import narrowed
from supple.accel.ops import OPS

CHEAP = 6  # operations that cost less to repeat than their result does to store and load
LARGEST_VALUE, LARGEST_KERNEL = 70, 190  # in operations; beyond, registers run out and compiling slows


class Kernel:
    """Loops that run as one. Only `reads` are loaded and only `writes` are stored; the rest stays in registers."""

    def __init__(self, loop: Loop) -> None:
        self.loops, self.operations = [loop], len(loop.value.nodes())
        self.reads: list[View] = []
        self.writes: list[View] = []

    def views(self) -> list[View]:
        return [view for loop in self.loops for view in (loop.out, *loop.views)]

    def accepts(self, new: Loop) -> bool:
        first = self.loops[0]
        if new.out.size != first.out.size or new.index or first.index:
            return False
        if self.operations + len(new.value.nodes()) > LARGEST_KERNEL:
            return False
        for old in self.loops:
            if old.combine and new.combine and _kept_axes(old.out) != _kept_axes(new.out):
                return False
            # An entry may pass from one to the other only within one turn of the loop.
            for writer, other in ((old, new), (new, old)):
                for view in (other.out, *other.reads):
                    if writer.out.may_overlap(view) and (view != writer.out or writer.combine):
                        return False
        return common_shape([*self.views(), new.out, *new.views]) is not None

    def add(self, loop: Loop) -> None:
        self.loops.append(loop)
        self.operations += len(loop.value.nodes())


Step = Kernel | Matmul | Check | TorchCall


def optimize(statements: list[Statement]) -> list[Step]:
    return _with_needed_stores(_fused(simplified(statements)))


def simplified(statements: list[Statement]) -> list[Statement]:
    return narrowed(_needed(_inlined(_needed(statements))))


def without_repeats(statements: list[Statement]) -> list[Statement]:
    """What was computed before, from the same values, is read from there. Each content of a buffer gets a number."""
    last_write = {view.buffer: place for place, statement in enumerate(statements) for view in statement.writes}
    numbers: dict[Hashable, int] = {}
    contents: dict[Buffer | None, int] = {}
    holders: dict[int, Buffer | None] = {}  # of the contents that stay to the end
    twins: dict[Buffer | None, Buffer | None] = {}

    def redirected(view: View) -> View:
        return view._replace(buffer=twins.get(view.buffer, view.buffer))

    def content(view: View) -> Hashable:
        return contents.get(view.buffer, view.buffer), view[1:]

    result = []
    for place, statement in enumerate(statements):
        recipe: Hashable = None
        if isinstance(statement, Loop):
            statement = statement.with_loads(lambda view, *index: Expr.load(redirected(view), *index))
            recipe = statement.combine, *(x and x.outline(content) for x in (statement.value, statement.index))
        elif isinstance(statement, Matmul):
            statement = Matmul(list(map(redirected, statement.reads)), statement.writes)
            recipe = tuple(map(content, statement.reads))
        for out in statement.writes:
            assert out.buffer is not None
            is_pure = recipe is not None and _is_scratch(out)
            key = (recipe, contents.get(out.buffer), out[1:], out.buffer.nbytes) if is_pure else (place, out.buffer)
            contents[out.buffer] = numbers.setdefault(key, len(numbers))
            if last_write[out.buffer] == place:
                twins[out.buffer] = holders.setdefault(contents[out.buffer], out.buffer)
        result.append(statement)
    return result


def _kept_axes(view: View) -> list[tuple[int, bool]]:
    runs: list[tuple[int, bool]] = []
    for size, stride in view.axes:
        if runs and runs[-1][1] == bool(stride):
            size *= runs.pop()[0]
        runs.append((size, bool(stride)))
    return runs


def _is_scratch(view: View) -> bool:
    return view.buffer is not None and view.buffer.kind == "scratch"


def _needed(statements: list[Statement]) -> list[Statement]:
    read: set[Buffer | None] = set()
    kept = []
    for statement in reversed(statements):
        if isinstance(statement, Check) or any(not _is_scratch(v) or v.buffer in read for v in statement.writes):
            read.update(view.buffer for view in statement.reads)
            kept.append(statement)
    return kept[::-1]


def _inlined(statements: list[Statement]) -> list[Statement]:
    readers: dict[Buffer | None, dict[int, None]] = defaultdict(dict)
    writers: dict[Buffer | None, list[int]] = defaultdict(list)
    for place, statement in enumerate(statements):
        for view in statement.reads:
            readers[view.buffer][place] = None
        for view in statement.writes:
            writers[view.buffer].append(place)

    def changes_before(view: View, start: int, reader: int) -> bool:
        places = writers[view.buffer]
        between = places[bisect_right(places, start) : bisect_right(places, reader - 1)]
        return any(view.may_overlap(other) for place in between for other in statements[place].writes)

    statements = list(statements)
    for place, loop in enumerate(statements):
        if not isinstance(loop, Loop) or loop.combine or not (_is_scratch(loop.out) and loop.out.is_whole()):
            continue
        users = {reader: statements[reader] for reader in readers[loop.out.buffer]}
        if len(writers[loop.out.buffer]) > 1 or not _is_worth_inlining(loop, users.values()):
            continue
        changed = {
            reader: _with_value_of(loop, user)
            for reader, user in users.items()
            if not any(changes_before(view, place, reader) for view in loop.reads)
        }
        done = {reader: new for reader, new in changed.items() if new is not None}
        if len(done) == len(users) or not loop.value.operands:  # a copy or a constant costs nothing
            for reader, new in done.items():
                statements[reader] = new
    return statements


def _is_worth_inlining(loop: Loop, users: Iterable[Statement]) -> bool:
    nodes = loop.value.nodes()
    uses = [view for user in users for view in user.reads if view.buffer is loop.out.buffer]
    if sum(view.size for view in uses) <= loop.out.size:
        return len(nodes) <= LARGEST_VALUE
    varying: set[Expr] = set()  # what differs from entry to entry; the rest is computed once a row
    for node in nodes:
        if (node.view is not None and not node.view.repeats()) or not varying.isdisjoint(node.operands):
            varying.add(node)
    cost = sum(OPS[node.op].cost if node.view is None else 1 for node in varying if node.operands)
    loads = {node.view for node in varying if node.view is not None}
    return cost <= CHEAP and len(loads) <= 1 and len(nodes) <= LARGEST_VALUE // 3


def _through_windows(source: Loop, product: Matmul) -> Matmul | None:
    """A product whose first operand is a copy of overlapping windows reads those where they lie."""
    (use, other), windows = product.reads, source.value.view
    if windows is None or windows.buffer is None or windows.is_indexed or product.parts:
        return None
    is_overlapping = windows.size * windows.dtype.itemsize > windows.buffer.nbytes and not windows.repeats()
    if not is_overlapping or use.buffer is not source.out.buffer or other.buffer is use.buffer:
        return None
    whole, (members, rows, inner) = windows.at(use), (windows.at(use._replace(axes=(axis,))) for axis in use.axes)
    if whole is None or members is None or rows is None or inner is None or use.dtype != windows.dtype:
        return None
    return Matmul([whole, other], product.writes, (members.axes, rows.axes, inner.axes))


def _with_value_of(source: Loop, user: Statement) -> Statement | None:
    if not isinstance(user, Loop):
        return _through_windows(source, user) if isinstance(user, Matmul) else None
    values: dict[View, Expr] = {}
    for use in user.reads:
        if use.buffer is source.out.buffer:
            moved = {view: view.at(use) for view in source.views} if not use.is_indexed else {}
            if use.is_indexed or use.dtype != source.out.dtype or None in moved.values():
                return None
            values[use] = source.value.with_loads(lambda view, *index: Expr.load(moved[view], *index))  # type: ignore[arg-type]  # noqa: B023
    new = user.with_loads(lambda view, *index: values.get(view) or Expr.load(view, *index))
    treads_on_itself = any(new.out.may_overlap(view) and (view != new.out or new.index) for view in new.reads)
    return None if treads_on_itself or common_shape([new.out, *new.views]) is None else new


def _fused(statements: list[Statement]) -> list[Step]:
    """Of the kernels that a loop need not wait for, it joins the first that shares a buffer with it, or the last."""
    steps: list[Step] = []
    touches: dict[Buffer | None, list[tuple[int, View, bool]]] = defaultdict(list)
    checked = 0  # steps up to the last check, before which no change of state may move
    for statement in statements:
        own = [(view, False) for view in statement.reads] + [(view, True) for view in statement.writes]
        earliest, near = 0 if all(map(_is_scratch, statement.writes)) else checked, set()
        for view, writes in own:
            for place, other, wrote in touches[view.buffer]:
                if place >= earliest:
                    near.add(place)
                    if (writes or wrote) and view.may_overlap(other):
                        earliest = place
        place = len(steps)
        if isinstance(statement, Loop):
            for candidate in sorted(near | {place - 1} - {-1}):
                kernel = steps[candidate]
                if candidate >= earliest and isinstance(kernel, Kernel) and kernel.accepts(statement):
                    kernel.add(statement)
                    place = candidate
                    break
        if place == len(steps):
            steps.append(Kernel(statement) if isinstance(statement, Loop) else statement)
        checked = len(steps) if isinstance(statement, Check) else checked
        for view, writes in own:
            touches[view.buffer].append((place, view, writes))
    return steps


def _with_needed_stores(steps: list[Step]) -> list[Step]:
    read: set[Buffer | None] = set()
    for step in reversed(steps):
        if isinstance(step, Kernel):
            written: dict[View, None] = {}
            for loop in step.loops:
                step.reads += [view for view in loop.reads if view not in written]
                written[loop.out] = None
            step.writes = [view for view in written if not _is_scratch(view) or view.buffer in read]
        read.update(view.buffer for view in step.reads)
    return steps
