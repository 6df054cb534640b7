"""What a trace takes for granted about Python's objects, checked before each call in a microsecond or two."""

import dis
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from inspect import ismemberdescriptor
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

DEEPEST, LONGEST = 8, 1000  # of the user's objects, and of a list, a dict or an array among them
_LIBRARIES = ("supple", "torch", "numpy", "gymnasium", "builtins", "math", "logging", "typing", "random", "time")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_gradient_hooks = attrgetter("_backward_hooks")


class Guard:
    """Of supple's modules it watches the parts and the weights' places. Of the user's code, all that it can reach.

    So a coefficient that a callback changes, in an attribute, a closure or a global, is not frozen.
    `losses` is given for a function that takes gradients, and holds the user's functions among them.
    """

    def __init__(self, module: nn.Module, losses: Iterable[Any] | None) -> None:
        self.tables: list[Collection[Any]] = []  # live views of dicts and lists
        self.readings: list[Callable[[], Any]] = []
        self.tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
        self.weights = [] if losses is None else [weight for weight in module.parameters() if weight.requires_grad]
        self.seen: set[int] = set()
        self.has_user_code = False
        self.obstacle: str | None = None  # to compiling at all
        parts = list(module.modules())
        for part in parts:
            self.tables += [table.values() for table in (part._modules, part._parameters, part._buffers) if table]
        self.hooks = [getattr(part, name) for part in parts for name in _HOOKS]
        if any(self.hooks) or any(map(_gradient_hooks, self.weights)):
            self.obstacle = "one of its modules or weights has a hook, which C could not call"
        for own in (*(losses or ()), *(part for part in parts if not _is_library(type(part)))):
            self._watch(own, DEEPEST, ())
        self.values, self.addresses = self._values(), list(map(Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        if any(self.hooks) or (self.weights and any(map(_gradient_hooks, self.weights))):
            return False
        values = self._values()
        if len(values) != len(self.values) or list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            return False
        return all(map(is_, values, self.values)) or all(map(_is_same, values, self.values))

    def _values(self) -> list[Any]:
        values = list(chain.from_iterable(self.tables))
        return values + [read() for read in self.readings] if self.readings else values

    def _watch(self, value: Any, depth: int, names: Collection[str]) -> None:
        """`names` are the attributes that the nearest function reads."""
        if not depth or id(value) in self.seen or isinstance(value, str | bytes | int | float | None):
            return
        if isinstance(value, FunctionType) and not _is_library(value):
            self.has_user_code, names = True, _names(value.__code__, "LOAD_ATTR", "LOAD_METHOD")
        if not isinstance(value, ModuleType):  # of which another function may read other names
            self.seen.add(id(value))
        for part in list(self._note(value, names)):
            self._watch(part, depth - 1, names)

    def _note(self, value: Any, names: Collection[str]) -> Iterable[Any]:
        """Returns what lies inside it."""
        match value:
            case Tensor():
                self.tensors.append(value)
            case np.ndarray() if value.size <= LONGEST:
                self.readings.append(value.tobytes)
            case np.random.Generator() | np.random.RandomState() | random.Random():
                self.obstacle = "your code in it draws from a random stream that is not PyTorch's"
            case dict() | list() | tuple() | set() | deque() if len(value) > LONGEST:
                self.readings.append(value.__len__)
            case dict() | list() | tuple() | set() | deque():
                return self._table(value.values() if isinstance(value, dict) else value)
            case MethodType() | staticmethod() | classmethod():
                return getattr(value, "__self__", None), value.__func__
            case property():
                return [value.fget]
            case partial():
                return value.func, value.args, value.keywords
            case FunctionType() | ModuleType() | type() if _is_library(value):
                pass
            case FunctionType():
                readings: list[Callable[[], Any]] = [
                    partial(value.__globals__.get, name) for name in _names(value.__code__, "LOAD_GLOBAL")
                ]
                readings += [partial(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
                return value.__defaults__, value.__dict__, *self._read(readings)
            case ModuleType():
                return self._read([partial(vars(value).get, name) for name in names])
            case type():
                return *self._table(vars(value).values()), *value.__bases__
            case _ if hasattr(type(value), "step_count") and _is_library(type(value)):
                self.obstacle = "your code in it reads the agent or the run, which change at every step"
            case _ if type(value).__module__.partition(".")[0] not in ("supple", "logging", "builtins"):
                slots = [slot for own in type(value).__mro__ for slot in vars(own).values() if ismemberdescriptor(slot)]
                readings = [partial(getattr, value, slot.__name__, None) for slot in slots if "__" not in slot.__name__]
                return type(value), *self._table(getattr(value, "__dict__", {}).values()), *self._read(readings)
            case nn.Module() if "step_count" in vars(value):  # a policy
                self.readings.append(partial(getattr, value, "step_count"))
        return ()

    def _table(self, live: Collection[Any]) -> Collection[Any]:
        self.tables.append(live)
        return live

    def _read(self, readings: list[Callable[[], Any]]) -> list[Any]:
        self.readings += readings
        return [read() for read in readings]


def _is_library(code: type | FunctionType | ModuleType) -> bool:
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__).partition(".")[0] in _LIBRARIES


def _names(code: CodeType, *instructions: str) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part, *instructions))
    return [*(step.argval for step in dis.get_instructions(code) if step.opname in instructions), *inner]


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, str | bytes | int | float) and now == before)
