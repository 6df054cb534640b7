"""What a trace takes for granted about the objects of supple and of PyTorch, checked before each call.

Their code is known, and reads only its objects' attributes, so all of those are watched. The user's code may read
anything. Here it is only found, and `tape.py` vouches for it.
"""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import partial
from inspect import isroutine
from operator import attrgetter, getitem
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from supple.config import Section

_LIBRARIES = ("supple", "torch", "numpy", "builtins", "weakref")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TABLES = ("_modules", "_parameters", "_buffers")
_UNREAD = set(vars(nn.Module())) - {"training", *_TABLES}  # in a forward pass
_gradient_hooks, _requires_grad = attrgetter("_backward_hooks"), attrgetter("requires_grad")
_address_of, _strides = Tensor.data_ptr, Tensor.stride

Place = tuple[Any, Any]  # a dict or a list, and a key of it


class Guard:
    """It follows `module`'s attributes, and theirs, to the user's code. It takes a few microseconds.

    A module whose class sets `has_traced_attributes` to false has only its parts and tensors watched.
    """

    def __init__(self, module: nn.Module, takes_gradients: bool) -> None:
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.containers: list[Any] = []
        self.empty: list[Any] = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.functions: list[Place] = []  # where the user's functions lie
        self.methods: list[tuple[object, str]] = []  # of the user's objects
        self.obstacle: str | None = None  # to compiling at all
        self._seen: set[int] = set()
        self._follow(module, None)
        self.empty += [getattr(part, name) for part in self.modules for name in _HOOKS]
        self.weights = [x for x in self.tensors if isinstance(x, nn.Parameter)] if takes_gradients else []
        # Only these still fit their layer after `weight.data = weight.data.T`, which keeps the address.
        self.squares = [x for x in self.tensors if len(sizes := [n for n in x.shape if n > 1]) > len(set(sizes))]
        if any(self.empty) or any(map(_gradient_hooks, self.weights)):
            self.obstacle = "one of its modules or weights has a hook, which C could not call"
        self.values = list(map(getitem, self.holders, self.keys))
        self.sizes, self.measures = list(map(len, self.containers)), self._measures()
        self._runtime: ctypes.CDLL | None = None
        self._is_identical: Callable[[], bool] = lambda: False

    @property
    def has_user_code(self) -> bool:
        return bool(self.functions or self.methods)

    def holds(self) -> bool:
        if any(self.empty) or any(map(_gradient_hooks, self.weights)) or self._measures() != self.measures:
            return False
        return self._is_identical() or self._is_equal()

    def _is_equal(self) -> bool:
        try:
            now = list(map(getitem, self.holders, self.keys))
        except LookupError:
            return False
        if list(map(len, self.containers)) != self.sizes or not all(map(_is_same, now, self.values)):
            return False
        self.values = now
        if self._runtime is not None:
            self.check_in_c(self._runtime)
        return True

    def check_in_c(self, runtime: ctypes.CDLL) -> None:
        """With `c/watch.c`. Sizes come first, so that no list is read past its end."""
        size, of_dict, of_list = (_address(name) for name in ("PyObject_Size", "PyDict_GetItem", "PyList_GetItem"))
        rows = [(size, id(holder), 0, count) for holder, count in zip(self.containers, self.sizes, strict=True)]
        for holder, key, value in zip(self.holders, self.keys, self.values, strict=True):
            read, place = (of_list, key) if isinstance(holder, list) else (of_dict, id(key))
            rows.append((read, id(holder), place, id(value)))
        table = (ctypes.c_void_p * (4 * len(rows) + 1))(*(word for row in rows for word in row))
        check = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(
            ("supple_is_unchanged", runtime)
        )  # this type keeps Python's lock
        self._runtime, self._is_identical = runtime, partial(check, table)

    def _measures(self) -> list[Any]:
        return [*map(_address_of, self.tensors), *map(_strides, self.squares), *map(_requires_grad, self.weights)]

    def _watch(self, container: Any, keys: Iterable[Any], *, follows: bool = True) -> None:
        for key in list(keys):
            self.holders.append(container)
            self.keys.append(key)
            if follows or key in _TABLES or callable(container[key]):
                self._follow(container[key], (container, key))

    def _follow(self, value: Any, place: Place | None) -> None:
        if isinstance(value, type | Section | gymnasium.Space) or (is_dataclass(value) and _is_frozen(value)):
            return
        if callable(value) and not isinstance(value, nn.Module) and is_users(value):
            return self._note_function(place)
        if id(value) in self._seen or isroutine(value):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict | list):
            (self.containers if value else self.empty).append(value)
            self._watch(value, value if isinstance(value, dict) else range(len(value)))
        elif isinstance(value, tuple | partial):
            for part in value if isinstance(value, tuple) else (*value.args, *value.keywords.values()):
                self._follow(part, None)
        elif hasattr(value, "__dict__"):
            self._note_object(value)
        elif is_users(value) and _own_members(value):
            self._note_function(None)

    def _note_function(self, place: Place | None) -> None:
        if place is None:
            self.obstacle = "it calls code of yours at a place where supple cannot follow it"
        else:
            self.functions.append(place)

    def _note_object(self, value: Any) -> None:
        attributes, is_module = vars(value), isinstance(value, nn.Module)
        self.modules += [value] * is_module
        if not getattr(type(value), "has_traced_attributes", True):
            return self._watch(attributes, _TABLES)
        self.containers.append(attributes)
        # What lies inside an attribute of the user's is read only by the user's code.
        self._watch(attributes, attributes.keys() - _UNREAD if is_module else attributes, follows=not is_users(value))
        for name, member in _own_members(value).items():
            if name == "__call__" or (isinstance(member, property) and _library_knows(value, name)):
                self._note_function(None)
            elif isroutine(member) and hasattr(member, "__call__" if callable(member) else "__func__"):
                self.methods += [(value, name)] * (name not in attributes and not name.startswith("__"))


def _address(name: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value


def is_users(code: Any) -> bool:
    """Of a function, a class or an object."""
    while isinstance(code, partial):
        code = code.func
    owner = code if isinstance(code, type) or isroutine(code) else type(code)
    return str(getattr(owner, "__module__", "builtins")).partition(".")[0] not in _LIBRARIES


def _own_members(value: object) -> dict[str, Any]:
    """What the user's classes among its bases define."""
    classes = [own for own in type(value).__mro__ if is_users(own) and own.__module__ not in ("typing", "abc")]
    return {name: member for own in reversed(classes) for name, member in vars(own).items()}


def _library_knows(value: object, name: str) -> bool:
    return any(name in vars(own) for own in type(value).__mro__ if not is_users(own))


def _is_frozen(instance: Any) -> bool:
    return instance.__dataclass_params__.frozen and not is_users(instance)


def _is_same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, partial):
        return _is_same(*((x.func, x.args, tuple(x.keywords.items())) for x in (now, before)))
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(_is_same, now, before))
    return isinstance(now, str | int | float | torch.device) and now == before
