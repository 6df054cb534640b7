"""NumPy's calls for PyTorch's, on the same memory. On small arrays they take a third of the time.

Only those are here whose result is exact: moving, comparing, integers, and what IEEE 754 rounds in one way.
Sums of floats, whose order differs, stay with PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

Call = Callable[[], Any]
Array = np.ndarray


def numpy_twin(name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """A call that writes what PyTorch's `name` would into `result`, if there is one for these arguments."""
    twin = _TWINS.get(name.removeprefix("__").removesuffix("__"))
    if twin is None or not isinstance(result, Tensor):
        return None
    try:
        return twin(*_as_arrays((result, *args)), **kwargs)
    except TypeError:  # an option or a type that the twin does not have
        return None


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().numpy()
    return tuple(map(_as_arrays, value)) if isinstance(value, list | tuple) else value


def _elementwise(ufunc: np.ufunc, out: Array, *operands: Any) -> Call:
    """NumPy would compute a float32 times an int64 in float64, so it is told the type."""
    if len(operands) != ufunc.nin:
        raise TypeError
    arrays = [x if isinstance(x, Array) else np.array(x, out.dtype) for x in operands]
    if all(array.dtype == out.dtype for array in arrays):
        return partial(ufunc, *arrays, out)
    return partial(ufunc, *arrays, out, dtype=out.dtype, casting="unsafe")


def _integer(ufunc: np.ufunc, out: Array, *operands: Any) -> Call:
    if out.dtype.kind == "f":
        raise TypeError
    return _elementwise(ufunc, out, *operands)


def _comparison(ufunc: np.ufunc, out: Array, x: Array, other: Any) -> Call:
    kind = other.dtype if isinstance(other, Array) else x.dtype if x.dtype.kind == "f" else np.dtype(type(other))
    if kind != x.dtype:
        raise TypeError
    return partial(ufunc, x, np.asarray(other, kind), out)


def _reduction(ufunc: np.ufunc, out: Array, x: Array, dim: int | None = None, *, keepdim: bool = False) -> Call:
    if ufunc is np.add and x.dtype.kind == "f":
        raise TypeError
    return partial(ufunc.reduce, x, dim, out.dtype, out, keepdims=keepdim)


def _where(out: Array, condition: Array, chosen: Any, other: Any) -> Call:
    chosen, other = (x if isinstance(x, Array) else np.array(x, out.dtype) for x in (chosen, other))
    return lambda: np.copyto(out, np.where(condition, chosen, other), "unsafe")


def _cast(out: Array, x: Array) -> Call:
    return partial(np.copyto, out, x, "unsafe")


def _take(out: Array, x: Array, index: Array) -> Call:
    return partial(x.take, index, None, out)


def _index_select(out: Array, x: Array, dim: int, index: Array) -> Call:
    return partial(x.take, index, dim, out)


def _index(out: Array, x: Array, index: Any) -> Call:
    if not isinstance(index, Array) or index.dtype != np.int64:
        raise TypeError
    return _index_select(out, x, 0, index)


def _put(out: Array, _: Array, dim: int, index: Array, values: Any) -> Call:
    if dim:
        raise TypeError
    return partial(out.__setitem__, index, values)


def _cat(out: Array, parts: Sequence[Array], dim: int = 0) -> Call:
    if any(part.ndim != out.ndim for part in parts):
        raise TypeError
    return partial(np.concatenate, parts, dim, out, casting="unsafe")


_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.true_divide, "square": np.square}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "invert": np.invert, "remainder": np.remainder}
_COMPARISONS = {"lt": np.less, "gt": np.greater, "eq": np.equal}
_REDUCTIONS = {"sum": np.add, "any": np.logical_or, "all": np.logical_and, "amax": np.maximum}
_TWINS: dict[str, Callable[..., Call]] = {
    **{name: partial(_elementwise, ufunc) for name, ufunc in (_ARITHMETIC | {"abs": np.absolute}).items()},
    **{name: partial(_integer, ufunc) for name, ufunc in _LOGIC.items()},
    **{name: partial(_comparison, ufunc) for name, ufunc in _COMPARISONS.items()},
    **{name: partial(_reduction, ufunc) for name, ufunc in _REDUCTIONS.items()},
    "rsub": lambda out, x, other: _elementwise(np.subtract, out, other, x),
    "where": _where,
    "float": _cast,
    "long": _cast,
    "copy_": lambda out, _, x: _cast(out, x),
    "take": _take,
    "index_select": _index_select,
    "getitem": _index,
    "index_copy_": _put,
    "index_fill_": _put,
    "cat": _cat,
    "stack": lambda out, parts, dim=0: _cat(out, [np.expand_dims(part, dim) for part in parts], dim),
}
