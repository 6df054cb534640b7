"""A kernel as the body of a C function. It holds no name and no address, so equal kernels share their code.

The function is `void f(void *const *p, i64 start, i64 stop)`, and does the rows from `start` to `stop`. Rows are
independent, and nothing is contracted or reordered between them, so a result is the same however threads share them.
"""

import math
from typing import NamedTuple

import torch

from supple.accel.ir import C_TYPES, Expr, Loop, View, common_shape
from supple.accel.ops import OPS
from supple.accel.optimize import Kernel

SHORT_AXIS = 8  # a shorter one does not fill a vector
WORTH_THREADS = 30_000  # entries
LONGEST_KEPT_ROW = 1024  # whose terms are kept on the stack, to be summed
BLOCK = 256  # entries of a flat loop that count as a row


class Function(NamedTuple):
    code: str
    pointers: list[View]
    rows: int  # 1 where it is not worth sharing among threads


def emit(kernel: Kernel, *, may_share: bool = True) -> Function:
    return _Emitter(kernel, may_share).function()


def _register_type(dtype: torch.dtype) -> str:
    return "i32" if dtype == torch.bool else C_TYPES[dtype]


def _constant(number: float, dtype: torch.dtype) -> str:
    names = {"nan": "NOT_A_NUMBER", "inf": "INFINITE", "-inf": "-INFINITE"}
    return names.get(repr(number), repr(number)) if dtype.is_floating_point else f"{number % 2**64}ULL"


def _combined(loop: Loop, out: str, value: str) -> str:
    return f"{out} = {OPS[loop.combine].vector.format(out, value) if loop.combine else value};"


def _identity(loop: Loop) -> str:
    dtype = loop.out.dtype
    if loop.combine == "add" or dtype == torch.bool:
        return str(int(loop.combine == "min"))
    if dtype.is_floating_point:
        return "INFINITE" if loop.combine == "min" else "-INFINITE"
    return f"{torch.iinfo(dtype).max}" if loop.combine == "min" else f"({torch.iinfo(dtype).min + 1} - 1)"


class _Emitter:
    """The nest has three levels: independent rows, then any reduced axes, then the one axis that is vectorised."""

    def __init__(self, kernel: Kernel, may_share: bool) -> None:
        self.kernel, self.scatters = kernel, kernel.loops[0].index is not None
        self.may_share = may_share and not self.scatters
        self.shape = common_shape(kernel.views()) or []
        self.reductions = [loop for loop in kernel.loops if loop.combine and not self.scatters]
        axes = list(range(len(self.shape)))
        out = self.reductions[0].out.strides_in(self.shape) if self.reductions else None
        reduced = [axis for axis in axes if out and not out[axis]]
        self.inner = axes[-1] if axes else None
        if axes and self.shape[-1] < SHORT_AXIS and not self.scatters:
            self.inner = max(reversed(axes), key=self.shape.__getitem__)
        self.outer = [axis for axis in axes if axis != self.inner and axis not in reduced]
        self.middle = [axis for axis in reduced if axis != self.inner]
        self.reduces_inner = self.inner in reduced
        self.pointers: dict[tuple[object, ...], tuple[str, View]] = {}
        self.levels: list[list[str]] = [[], [], [], []]  # lines outside the loops, and in each of the three
        self.before: list[str] = []  # a row's loops
        self.stores: list[str] = []
        self.after: list[str] = []
        self.clauses: list[str] = []  # of the vectorised loop
        self.variables: dict[str, tuple[str, int]] = {}  # by their code, each with its level
        self.copied: dict[str, str] = {}  # the entry of a copied row that stands for each load
        self.values: dict[View, tuple[str, int]] = {}  # what this kernel has written so far

    def place(self, view: View) -> tuple[str, int]:
        strides = view.strides_in(self.shape)
        terms = [f"i{axis}" + f" * {stride}" * (stride > 1) for axis, stride in enumerate(strides) if stride]
        levels = [3 if axis == self.inner else 2 if axis in self.middle else 1 for axis, s in enumerate(strides) if s]
        return " + ".join(terms) or "0", max(levels, default=0)

    def element(self, view: View, *index: str) -> str:
        name, _ = self.pointers.setdefault(view[:3], (f"p{len(self.pointers)}", view))
        return f"{name}[{' + '.join([self.place(view)[0], *index])}]"

    def evaluate(self, value: Expr) -> tuple[str, int]:
        """Each operation is written at the outermost level that has all its operands."""
        known: dict[Expr, tuple[str, int]] = {}
        for node in value.nodes():
            names, view = [known[operand][0] for operand in node.operands], node.view
            level = max((known[operand][1] for operand in node.operands), default=0)
            if node.op == "constant":
                code = _constant(node.number, node.dtype)
            elif view is None:
                code = OPS[node.op].vector.format(*names, T=C_TYPES[node.dtype])
            elif view in self.values:
                known[node] = self.values[view]
                continue
            else:
                place, own_level = self.place(view)
                code = f"{view.offset} + {place}" if view.buffer is None else self.element(view, *names)
                level = max(level, own_level)
                code = self.read_first(code, view) if self.is_spaced(view) else code
            if (key := f"{node.dtype} {code}") not in self.variables:
                self.variables[key] = (f"v{len(self.variables)}", level)
                self.levels[level].append(f"{_register_type(node.dtype)} {self.variables[key][0]} = {code};")
            known[node] = self.variables[key]
        return known[value]

    def is_spaced(self, view: View) -> bool:
        """As one colour of an image is, or a column of a wide matrix. GCC vectorises no loop that reads those."""
        if view.buffer is None or view.is_indexed or self.scatters or len(self.shape) < 2:
            return False
        assert self.inner is not None
        stride = view.strides_in(self.shape)[self.inner]
        is_short = SHORT_AXIS <= self.shape[self.inner] <= LONGEST_KEPT_ROW
        return is_short and stride >= {torch.uint8: 2, torch.float32: 32}.get(view.dtype, math.inf)

    def read_first(self, element: str, view: View) -> str:
        """A loop of its own copies the row."""
        assert self.inner is not None
        if element in self.copied:
            return self.copied[element]
        name, index, length = f"row{len(self.levels[2])}", f"i{self.inner}", self.shape[self.inner]
        self.levels[2].append(f"{'f32' if view.dtype.is_floating_point else 'i32'} {name}[{length}];")
        self.levels[2].append("#pragma GCC unroll 16")
        self.levels[2].append(f"for (i64 {index} = 0; {index} < {length}; {index}++) {name}[{index}] = {element};")
        return self.copied.setdefault(element, f"{name}[{index}]")

    def function(self) -> Function:
        for loop in self.kernel.loops:
            value = self.evaluate(loop.value)
            if loop.index is not None:
                out = self.element(loop.out, self.evaluate(loop.index)[0])
                self.stores.append(_combined(loop, out, value[0]))
            elif loop.combine:
                (self.reduce_along if self.reduces_inner else self.reduce_across)(loop, value[0])
            else:
                self.values[loop.out] = value
        stored = [view for view in self.kernel.writes if view in self.values]
        self.stores += [f"{self.element(view)} = {self.values[view][0]};" for view in stored]

        rows, row_loop, ends = self.rows()
        middle = [f"for (i64 i{axis} = 0; i{axis} < {self.shape[axis]}; i{axis}++)" for axis in self.middle]
        inner = [*self.inner_loop(self.clauses, ends), "{", *self.levels[3], *self.stores, "}"]
        row = [*self.levels[1], *self.before, *middle, "{", *self.levels[2], *inner, "}", *self.after]
        pointers = [f"{C_TYPES[view.dtype]} *{name} = p[{name[1:]}];" for name, view in self.pointers.values()]
        code = "\n".join([*pointers, *self.levels[0], *row_loop, *row, "}"])
        return Function(code, [view for _, view in self.pointers.values()], rows)

    def reduce_across(self, loop: Loop, value: str) -> None:
        """Each lane has a result of its own."""
        out = self.element(loop.out)
        self.before += [*self.inner_loop(), f"{out} = {_identity(loop)};"]
        self.stores.append(_combined(loop, out, value))

    def reduce_along(self, loop: Loop, value: str) -> None:
        """The lanes' results are joined at the end of a row."""
        assert self.inner is not None
        total, length, dtype = f"total{len(self.after)}", self.shape[self.inner], loop.out.dtype
        if loop.combine == "add" and dtype == torch.float32 and not self.middle and 16 <= length <= LONGEST_KEPT_ROW:
            padded = -(-length // 16) * 16
            self.before.append(f"_Alignas(64) f32 {total}[{padded}];")
            self.before += [f"for (i64 i = {padded - 16}; i < {padded}; i++) {total}[i] = 0;"] * (padded > length)
            self.stores.append(f"{total}[i{self.inner}] = {value};")
            self.after.append(f"{self.element(loop.out)} = sum_of({total}, {padded});")
            return
        self.before.append(f"{_register_type(dtype)} {total} = {_identity(loop)};")
        self.clauses.append(f"reduction({'+' if loop.combine == 'add' else loop.combine}:{total})")
        sign = ">" if loop.combine == "max" else "<"
        self.stores.append(
            f"{total} += {value};"
            if loop.combine == "add"
            else f"{total} = {value} {sign} {total} ? {value} : {total};"
        )
        if loop.combine != "add" and dtype.is_floating_point:  # OpenMP's maximum and minimum may lose a NaN
            self.before.append(f"i32 {total}_nan = 0;")
            self.clauses.append(f"reduction(|:{total}_nan)")
            self.stores.append(f"{total}_nan |= {value} != {value};")
            total = f"{total}_nan ? NOT_A_NUMBER : {total}"
        self.after.append(f"{self.element(loop.out)} = {total};")

    def rows(self) -> tuple[int, list[str], tuple[str, str] | None]:
        """Their number, the lines that open the loop over them, and the inner loop's ends if they depend on it."""
        size, count = math.prod(self.shape), math.prod(self.shape[axis] for axis in self.outer)
        is_shared = size >= WORTH_THREADS and self.may_share
        if is_shared and len(self.shape) == 1 and not self.reductions:
            last = f"i64 last = stop * {BLOCK} < {size} ? stop * {BLOCK} : {size};"
            return -(-size // BLOCK), [last, "{"], (f"start * {BLOCK}", "last")
        if not is_shared or count == 1:
            return 1, [*(f"for (i64 i{a} = 0; i{a} < {self.shape[a]}; i{a}++)" for a in self.outer), "{"], None
        lines, inside = ["for (u64 row = start; row < (u64)stop; row++) {"], 1
        for axis in reversed(self.outer):
            lines.append(f"i64 i{axis} = row / {inside} % {self.shape[axis]};")
            inside *= self.shape[axis]
        return count, lines, None

    def inner_loop(self, clauses: list[str] | None = None, ends: tuple[str, str] | None = None) -> list[str]:
        if self.inner is None:
            return []
        index, (first, last) = f"i{self.inner}", ends or ("0", self.shape[self.inner])
        header = f"for (i64 {index} = {first}; {index} < {last}; {index}++)"
        if self.scatters or self.shape[self.inner] < SHORT_AXIS:
            return [header]
        return [" ".join(["#pragma omp simd", *(clauses or ())]), header]
