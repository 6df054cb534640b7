"""PyTorch's operations as statements. What is not here or in `decompose.py` stays with PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import gt
from typing import Any

import torch
from torch import Tensor

from supple.accel.ir import C_TYPES, Buffer, Combine, Expr, Loop, Matmul, Statement, View, merged

# Names in braces are those of the operation's schema, and {T} is the type that it computes in. See `c/maths.h`.
POINTWISE = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "floor_divide": "floor_divide({self}, {other})",
    "remainder": "floor_remainder({self}, {other})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "PICK({weight} < 0.5f, {self} + {weight} * ({end} - {self}), {end} - ({end} - {self}) * (1 - {weight}))",
    "neg": "-{self}",
    "abs": "PICK({self} <= 0, 0 - {self}, {self})",
    "sign": "({self} > 0) - ({self} < 0)",
    "sgn": "({self} > 0) - ({self} < 0)",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt_{T}({self})",
    "pow": "pow_{T}({self}, {exponent})",
    **{
        name: f"{name}_{{T}}({{self}})"
        for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "erfc", "floor", "ceil")
    },
    "maximum": "MAX({self}, {other})",
    "minimum": "MIN({self}, {other})",
    "clamp_min": "MAX({self}, {min})",
    "clamp_max": "MIN({self}, {max})",
    "where": "PICK({condition}, {self}, {other})",
    "masked_fill": "PICK({mask}, {value}, {self})",
    "hardshrink": "PICK(({self} >= -{lambd}) & ({self} <= {lambd}), 0, {self})",
    "relu": "PICK({self} < 0, 0, {self})",
    "threshold_backward": "PICK({self} <= {threshold}, 0, {grad_output})",
    "sigmoid": "sigmoid_{T}({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "silu": "{self} * sigmoid_{T}({self})",
    "silu_backward": "{grad_output} * sigmoid_{T}({self}) * (1 + {self} * (1 - sigmoid_{T}({self})))",
    "leaky_relu": "PICK({self} > 0, {self}, {self} * {negative_slope})",
    "leaky_relu_backward": "PICK({self} > 0, {grad_output}, {grad_output} * {negative_slope})",
    "softplus": "PICK({self} * {beta} > {threshold}, {self}, log1p_{T}(exp_{T}({self} * {beta})) / {beta})",
    "softplus_backward": "{grad_output} * PICK({self} * {beta} > {threshold}, 1, sigmoid_{T}({self} * {beta}))",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "~{self}",
    "logical_and": "{self} & {other}",
    "logical_or": "{self} | {other}",
    "logical_xor": "{self} ^ {other}",
    "logical_not": "!{self}",
    "clone": "{self}",
    "_to_copy": "{self}",
    "scalar_tensor": "{s}",
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
POINTWISE |= {name: f"{{self}} {sign} {{other}}" for name, sign in COMPARISONS.items()}
_ONLY_FLOATS = {"div", "pow", "floor", "ceil"}
_ONLY_INTEGERS = {"floor_divide", "remainder"}
REDUCTIONS: dict[str, Combine] = {"sum": "+", "amax": "max", "any": "max", "amin": "min", "all": "min"}

Arguments = dict[str, Any]
Lowered = list[Statement] | None  # None where this form of the operation stays with PyTorch
BufferOf = Callable[[Tensor], Buffer]


def constant(number: float, dtype: torch.dtype) -> Expr:
    if dtype == torch.bool:
        return Expr(str(int(bool(number))), dtype)
    if not dtype.is_floating_point:
        return Expr(f"({C_TYPES[dtype]}){int(number) % 2**64}ULL", dtype)
    names = {"nan": "NOT_A_NUMBER", "inf": "INFINITE", "-inf": "-INFINITE"}
    return Expr(f"({C_TYPES[dtype]}){names.get(text := repr(float(number)), text)}", dtype)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == torch.bool:
        return Expr("{0} != 0", dtype, value)
    is_cut = value.dtype.is_floating_point and not dtype.is_floating_point
    return Expr("TO_INTEGER({0})" if is_cut else "{0}", dtype, value)


class Domain:
    """A loop's shape, which it runs through in the order in which `lead` lies in memory."""

    def __init__(self, buffer_of: BufferOf, shape: Sequence[int], lead: Tensor | None = None) -> None:
        self.buffer_of, self.shape, self.order = buffer_of, shape, list(range(len(shape)))
        if lead is not None and all(strides := lead.stride()):
            self.order.sort(key=lambda axis: -strides[axis])

    def view(self, tensor: Tensor, strides: Sequence[int] | None = None, *, is_indexed: bool = False) -> View:
        if strides is None:  # as broadcasting has them
            own = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            strides = [0] * (len(self.shape) - len(own)) + own
        axes = merged((self.shape[axis], strides[axis]) for axis in self.order)
        return View(self.buffer_of(tensor), tensor.dtype, int(tensor.storage_offset()), axes, is_indexed)

    def read(self, value: Any, dtype: torch.dtype) -> Expr:
        return cast(Expr.load(self.view(value)), dtype) if isinstance(value, Tensor) else constant(value, dtype)

    def place(self, index: Tensor, target: Tensor, axis: int) -> Expr:
        """An index from data is held inside its axis, whatever a NaN has made of it."""
        code = f"held_within({{0}}, {target.shape[axis]}) * {target.stride(axis)}"
        return Expr(code, torch.int64, self.read(index, torch.int64))


def _pointwise(name: str, buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    dtype = torch.result_type(given["self"], given["other"]) if name in COMPARISONS else out.dtype
    if name in (_ONLY_INTEGERS if dtype.is_floating_point else _ONLY_FLOATS) or given.get("rounding_mode"):
        return None
    code = POINTWISE["logical_not" if (name, dtype) == ("bitwise_not", torch.bool) else name]
    for factor in ("alpha", "value"):
        code = (
            code.replace(f"{{{factor}}} * ", "") if isinstance(given.get(factor), int) and given[factor] == 1 else code
        )
    domain, used = Domain(buffer_of, out.shape, out), [key for key in given if f"{{{key}}}" in code]
    operands = [domain.read(given[key], torch.bool if key in ("condition", "mask") else dtype) for key in used]
    code = code.format(T=C_TYPES[dtype], **{key: f"{{{place}}}" for place, key in enumerate(used)})
    if code == "{0}":
        return [Loop(domain.view(out), operands[0])]
    is_sum_of_flags = out.dtype == torch.bool and name in ("add", "addcmul")
    return [Loop(domain.view(out), Expr(f"({code}) != 0" if is_sum_of_flags else code, out.dtype, *operands))]


def _copy(buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    domain = Domain(buffer_of, out.shape, out)
    return [Loop(domain.view(out), domain.read(given["src"], out.dtype))]


def _arange(buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    start, step = given.get("start", 0), given.get("step", 1)
    if not isinstance(start, int) or not isinstance(step, int) or step < 0:
        return None
    places = Expr.load(View(None, torch.int64, start, merged([(len(out), step)])))
    return [Loop(Domain(buffer_of, out.shape).view(out), cast(places, out.dtype))]


def _reduction(combine: Combine, buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    x, axes = given["self"], given.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    reduced = {axis % max(x.ndim, 1) for axis in axes}
    if not x.numel():
        return [Loop(Domain(buffer_of, out.shape).view(out), constant(combine == "min", out.dtype))]
    if out.dtype == torch.bool and combine == "+":
        return None
    domain, own = Domain(buffer_of, x.shape, x), iter(out.stride())
    strides = out.stride() if out.ndim == x.ndim else [0 if axis in reduced else next(own) for axis in range(x.ndim)]
    view = domain.view(out, [stride * (axis not in reduced) for axis, stride in enumerate(strides)])
    return [Loop(view, domain.read(x, out.dtype), combine if view.repeats() else None)]


def _truth(combine: Combine, buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    return _reduction(combine, buffer_of, given, out) if out.dtype == torch.bool and given.get("dim") != [] else None


def _along(domain: Domain, tensor: Tensor, given: Arguments) -> tuple[View, Expr]:
    """The view and the index of `gather` and `scatter`."""
    axis = given["dim"] % tensor.ndim
    strides = [stride * (other != axis) for other, stride in enumerate(tensor.stride())]
    return domain.view(tensor, strides, is_indexed=True), domain.place(given["index"], tensor, axis)


def _gather(buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    if not out.ndim == given["self"].ndim > 0:
        return None
    domain = Domain(buffer_of, out.shape, out)
    return [Loop(domain.view(out), Expr.load(*_along(domain, given["self"], given)))]


def _scatter(combine: Combine | None, buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    index, source = given["index"], given.get("src", given.get("value"))
    if not out.ndim == index.ndim > 0 or given.get("reduce") or (combine and out.dtype == torch.bool):
        return None
    others = [axis for axis in range(out.ndim) if axis != given["dim"] % out.ndim]
    if any(index.shape[axis] > out.shape[axis] for axis in others):
        return None
    if isinstance(source, Tensor):
        if source.ndim != index.ndim or any(map(gt, index.shape, source.shape)):
            return None
        source = source[tuple(map(slice, index.shape))]
    domain = Domain(buffer_of, index.shape)
    view, place = _along(domain, out, given)
    return [Loop(view, domain.read(source, out.dtype), combine, place)]


def _bmm(buffer_of: BufferOf, given: Arguments, out: Tensor) -> Lowered:
    a, b = given["self"], given["mat2"]
    if out.dtype != torch.float32 or not out.is_contiguous() or not a.numel():
        return None
    return [Matmul([exact_view(buffer_of, a), exact_view(buffer_of, b)], [exact_view(buffer_of, out)])]


def exact_view(buffer_of: BufferOf, tensor: Tensor) -> View:
    axes = tuple(zip(tensor.shape, tensor.stride(), strict=True))
    return View(buffer_of(tensor), tensor.dtype, int(tensor.storage_offset()), axes)


LOWERINGS: dict[str, Callable[[BufferOf, Arguments, Tensor], Lowered]] = {
    **{name: partial(_pointwise, name) for name in POINTWISE},
    **{name: partial(_truth if name in ("any", "all") else _reduction, how) for name, how in REDUCTIONS.items()},
    "copy_": _copy,
    "arange": _arange,
    "gather": _gather,
    "scatter_": partial(_scatter, None),
    "scatter_add_": partial(_scatter, "+"),
    "bmm": _bmm,
}
