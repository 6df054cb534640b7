"""A traced function as plain C99 loops, for any compiler and for a person to read.

`accel/emit.py` writes the same statements for speed, with no names and with the extensions of GCC and Clang.
"""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from supple.accel.ir import (
    Buffer,
    Expr,
    Loop,
    Matmul,
    Statement,
    TorchCall,
    UntraceableError,
    View,
    common_shape,
    merged,
)
from supple.accel.lower import POINTWISE

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long",
    torch.int32: "long",
    torch.uint8: "unsigned char",
    torch.bool: "unsigned char",
}
HELPERS = {
    "PICK": "#define PICK(condition, a, b) ((condition) ? (a) : (b))",
    "MAX": "#define MAX(a, b) ((a) > (b) ? (a) : (b))",
    "MIN": "#define MIN(a, b) ((a) < (b) ? (a) : (b))",
    "TO_INTEGER": "#define TO_INTEGER(x) ((x) > -2e9f && (x) < 2e9f ? (long)(x) : 0L)",
    "sigmoidf": "static float sigmoidf(float x) { return 1 / (1 + expf(-x)); }",
    "held_within": "static long held_within(long i, long size) { return i < 0 ? 0 : i < size ? i : size - 1; }",
    "floor_remainder": "static long floor_remainder(long a, long b) { return b ? (a % b + b) % b : 0; }",
    "floor_divide": "static long floor_divide(long a, long b) { return b ? (a - (a % b + b) % b) / b : 0; }",
}
LONGEST_OPERAND = 44  # characters, beyond which it gets a line of its own
_COMBINE = {"+": "{0} += {1};", "max": "{0} = MAX({0}, {1});", "min": "{0} = MIN({0}, {1});"}
_CONSTANT = re.compile(r"\((?:f32|f64|i64|i32|u8)\)(.+?)(?:ULL)?|(\d)")


def literal(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(number))
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"
    return f"{np.float32(number)!s}f" if dtype == torch.float32 else repr(float(number))


def table(declaration: str, values: Iterable[float], dtype: torch.dtype) -> str:
    text = ", ".join(literal(value, dtype) for value in values)
    return "\n".join(
        [f"{declaration} = {{", *(f"    {line}" for line in textwrap.wrap(text, 112, break_on_hyphens=False)), "};"]
    )


class Routine:
    """`names` are those of the arguments and results, and `weights` the dotted names of tensors, by their address."""

    def __init__(
        self, statements: Sequence[Statement], names: Mapping[Buffer, str], weights: Mapping[int, str]
    ) -> None:
        self.names, self.weights = dict(names), weights
        self.tables: list[str] = []
        self.locals: list[tuple[str, str]] = []  # each with its type
        self.body: list[str] = []
        self.used: set[Buffer] = set()
        self.part = ""  # the module whose weights were last met
        for statement in statements:
            if isinstance(statement, TorchCall):
                raise UntraceableError(f"there is no C for its operation `{statement.operation}`")
            self._write(_as_loop(statement) if isinstance(statement, Matmul) else statement)

    def declarations(self) -> list[str]:
        kinds = {kind: ", ".join(name for own, name in self.locals if own == kind) for kind, _ in self.locals}
        return [
            line
            for kind, names in kinds.items()
            for line in textwrap.wrap(f"{kind} {names};", 112, subsequent_indent="    ")
        ]

    def helpers(self) -> list[str]:
        body = "\n".join(self.body)
        return [code for name, code in HELPERS.items() if re.search(rf"\b{name}\(", body)]

    def _name(self, view: View) -> str:
        buffer = view.buffer
        assert buffer is not None
        self.used.add(buffer)
        if buffer in self.names:
            return self.names[buffer]
        kind, size = TYPES[view.dtype], buffer.nbytes // view.dtype.itemsize
        if buffer.storage is None:
            self.names[buffer] = f"t{len(self.locals)}"
            self.locals.append((kind, f"{self.names[buffer]}[{size}]"))
            return self.names[buffer]
        dotted = self.weights.get(buffer.storage.data_ptr(), f"constant.{len(self.tables)}")
        name = re.sub(r"\W", "_", dotted, flags=re.ASCII)
        self.names[buffer] = f"{name}_{len(self.tables)}" if name in self.names.values() else name
        values = torch.empty(0, dtype=view.dtype).set_(buffer.storage).tolist()
        self.tables.append(table(f"static const {kind} {self.names[buffer]}[{size}]", values, view.dtype))
        if (part := dotted.rpartition(".")[0]) not in (self.part, "constant"):
            self.part = part
            self.body += ["", f"/* {re.sub(r'[^A-Za-z0-9_.]', '_', part)} */"]
        return self.names[buffer]

    def _write(self, loop: Loop) -> None:
        shape = common_shape([loop.out, *loop.views])
        assert shape is not None
        counters = [f"i{axis}" for axis in range(len(shape))] if len(shape) > 3 else list("ijk"[: len(shape)])
        variables: dict[tuple[str, str], str] = {}

        def variable(text: str, dtype: torch.dtype) -> str:
            return variables.setdefault((TYPES[dtype], text), f"v{len(variables)}")

        def element(view: View, *index: str) -> str:
            terms = [
                f"{stride} * " * (stride > 1) + i
                for i, stride in zip(counters, view.strides_in(shape), strict=True)
                if stride
            ]
            place = " + ".join([*([str(view.offset)] if view.offset else []), *terms, *index]) or "0"
            return place if view.buffer is None else f"{self._name(view)}[{place}]"

        def written(value: Expr) -> str:
            nodes, known = value.nodes(), dict[Expr, str]()
            uses = Counter(x for node in nodes for i, x in enumerate(node.operands) for _ in range(_uses(node, i)))
            for node in nodes:
                operands = [known[operand] for operand in node.operands]
                text = element(node.view, *operands) if node.view else _operation(node, operands)
                is_simple = node.view is not None or not operands
                if node is not value and not is_simple and (uses[node] > 1 or len(text) > LONGEST_OPERAND):
                    text = variable(text, node.dtype)
                known[node] = text
            return known[value]

        value, out = written(loop.value), element(loop.out, *([written(loop.index)] if loop.index else []))
        heads = [f"for (long {i} = 0; {i} < {size}; {i}++)" for i, size in zip(counters, shape, strict=True)]
        if loop.combine and not loop.index:
            kept = [head for head, stride in zip(heads, loop.out.strides_in(shape), strict=True) if stride]
            self.body += _nested(kept, [f"{out} = {_identity(loop)};"])
        if loop.combine in ("max", "min"):
            value = variable(value, loop.out.dtype)
        lines = [f"const {kind} {name} = {text};" for (kind, text), name in variables.items()]
        self.body += _nested(heads, [*lines, _COMBINE.get(loop.combine or "", "{0} = {1};").format(out, value)])


def _uses(node: Expr, place: int) -> int:
    """How often C would compute an operand. These macros do so twice."""
    return max(node.code.count(f"{{{place}}}"), 1) * (2 if re.match("MAX|MIN|TO_INTEGER", node.code) else 1)


def _operation(node: Expr, operands: list[str]) -> str:
    if not operands and (constant := _CONSTANT.fullmatch(node.code)):
        text = (constant[1] or constant[2]).replace("NOT_A_NUMBER", "nan").replace("INFINITE", "inf")
        if not node.dtype.is_floating_point:
            return str((int(text) + 2**63) % 2**64 - 2**63)
        with np.errstate(over="ignore"):
            return literal(float(np.float32(text) if node.dtype == torch.float32 else text), node.dtype)
    if node.code == POINTWISE["abs"].format(self="{0}") and node.dtype == torch.float32:
        return f"fabsf({operands[0]})"
    code = (
        f"({TYPES[node.dtype]}){{0}}" if node.code == "{0}" else node.code.replace("_f32(", "f(").replace("_f64(", "(")
    )
    # An operand needs no brackets where it is all of a call's argument.
    bare = re.sub(r"(?<=\w\()\{(\d)\}(?=[,)])|(?<=, )\{(\d)\}(?=[,)])", lambda m: f"{{bare[{m[1] or m[2]}]}}", code)
    return bare.format(*map(_bracketed, operands), bare=operands)


def _bracketed(text: str) -> str:
    outline, count = text, 1
    while count:
        outline, count = re.subn(r"(?<=\w)(\([^()]*\)|\[[^][]*\])", "", re.sub(r"(?<!\w)\([^()]*\)", " ", outline))
    return text if re.fullmatch(r"[\w.]+|[\d.]+e[+-]\d+f?", outline) else f"({text})"


def _identity(loop: Loop) -> str:
    if loop.combine == "+" or loop.out.dtype == torch.bool:
        return str(int(loop.combine == "min"))
    return "-" * (loop.combine == "max") + ("INFINITY" if loop.out.dtype.is_floating_point else "2147483647")


def _nested(heads: list[str], lines: list[str]) -> list[str]:
    if len(lines) > 1:
        lines = [f"{heads[-1]} {{" if heads else "{", *(f"    {line}" for line in lines), "}"]
    elif heads:
        lines = [f"{heads[-1]} {lines[0]}"]
    for head in reversed(heads[:-1]):
        lines = [head, *(f"    {line}" for line in lines)]
    return lines


def _as_loop(product: Matmul) -> Loop:
    """Over [member, row, inner, column]. With the columns innermost, a compiler may vectorise it as it stands."""
    (a, b), (out,) = product.reads, product.writes
    (members, _), (rows, _), (inner, _) = a.axes
    columns = b.axes[2][0]

    def spread(view: View, missing: int) -> View:
        strides = [stride for _, stride in view.axes]
        strides.insert(missing, 0)
        return view._replace(axes=merged(zip((members, rows, inner, columns), strides, strict=True)))

    return Loop(spread(out, 2), Expr("{0} * {1}", out.dtype, Expr.load(spread(a, 3)), Expr.load(spread(b, 1))), "+")
