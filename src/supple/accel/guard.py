"""What a trace takes for granted about Python's objects, checked before each call in a microsecond or two."""

import dis
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

DEEPEST, LONGEST = 6, 1000  # of the user's objects, and of a list, a dict or an array among them
_LIBRARIES = ("supple", "torch", "numpy", "gymnasium", "builtins", "math", "logging", "typing")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Guard:
    """Of supple's modules it watches the parts and the weights' places. Of the user's code, all that it can reach.

    So a coefficient that a callback changes, in an attribute, a closure or a global, is never silently frozen.
    """

    def __init__(self, module: nn.Module, code: Iterable[Any]) -> None:
        self.tables: list[Collection[Any]] = []  # live views of dicts and lists
        self.readings: list[Callable[[], Any]] = []
        self.tensors: list[Tensor] = []
        self.seen: set[int] = set()
        self.has_user_code = False
        parts = list(module.modules())
        for part in parts:
            self.tables += [table.values() for table in (part._modules, part._parameters, part._buffers) if table]
        self.tensors += [*module.parameters(), *module.buffers()]
        self.hooks = [getattr(part, name) for part in parts for name in _HOOKS]
        self.has_hooks = any(self.hooks)
        for own in (*code, *(part for part in parts if not _is_library(type(part)))):
            self._watch(own, DEEPEST)
        self.values, self.addresses = self._values(), list(map(Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        if any(self.hooks) or list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            return False
        values = self._values()
        is_as_long = len(values) == len(self.values)
        return is_as_long and (all(map(is_, values, self.values)) or all(map(_is_same, values, self.values)))

    def _values(self) -> list[Any]:
        values = list(chain.from_iterable(self.tables))
        return values + [read() for read in self.readings] if self.readings else values

    def _watch(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self.seen or isinstance(value, str | bytes | int | float | None):
            return
        self.seen.add(id(value))
        inside: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray) and value.size <= LONGEST:
            self.readings.append(value.tobytes)
        elif isinstance(value, dict | list | tuple | set | deque) and len(value) > LONGEST:
            self.readings.append(value.__len__)
        elif isinstance(value, dict | list | tuple | set | deque):
            self.tables.append(inside := value.values() if isinstance(value, dict) else value)
        elif isinstance(value, MethodType):
            inside = (value.__self__, value.__func__)
        elif isinstance(value, partial):
            inside = (value.func, value.args, value.keywords)
        elif isinstance(value, FunctionType) and not _is_library(value):
            readings = [partial(value.__globals__.get, name) for name in _global_names(value.__code__)]
            readings += [partial(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
            self.readings += readings
            self.has_user_code = True
            inside = (value.__defaults__, value.__dict__, *(read() for read in readings))
        elif isinstance(value, type | ModuleType):
            if not _is_library(value):
                self.tables.append(inside := vars(value).values())
                inside = [] if isinstance(value, ModuleType) else [*inside, *value.__bases__]
        elif hasattr(value, "__dict__") and type(value).__module__.partition(".")[0] not in ("supple", "logging"):
            self.tables.append(vars(value).values())
            inside = (*vars(value).values(), type(value))
        for part in list(inside):
            self._watch(part, depth - 1)


def _is_library(code: type | FunctionType | ModuleType) -> bool:
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__).partition(".")[0] in _LIBRARIES


def _global_names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant))
    return [*(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"), *inner]


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, str | bytes | int | float) and now == before)
