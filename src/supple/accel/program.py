"""A trace that is ready to run: its kernels built, its scratch laid out, and its steps in tables for `c/team.c`."""

import ctypes
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from supple.accel.build import Toolchain, address
from supple.accel.emit import Function, emit
from supple.accel.ir import Buffer, Matmul, TorchCall, View
from supple.accel.optimize import Kernel, Step, optimize
from supple.accel.trace import Trace
from supple.data import leaves

ALIGNMENT = 64
STAGGER = 192  # bytes between buffers, or those of round sizes would fight for the same sets of the cache
WORTH_THREADS = 200_000  # multiplications of a matrix product


class Team:
    """The threads that share a program's larger steps, or run it while the caller does something else."""

    def __init__(self, toolchain: Toolchain, size: int) -> None:
        self.runtime = runtime = toolchain.libraries["team"]
        runtime.supple_open.argtypes, runtime.supple_open.restype = [c_int], c_void_p
        runtime.supple_wait.argtypes = runtime.supple_close.argtypes = [c_void_p]
        runtime.supple_start.argtypes = [c_void_p, c_void_p, c_char_p]
        self.handle = c_void_p(runtime.supple_open(size))
        self.in_use: list[Any] = []  # by calls that were started
        weakref.finalize(self, _close, runtime, self.handle, self.in_use)

    def wait(self) -> None:
        if self.in_use:
            self.runtime.supple_wait(self.handle)
            self.in_use.clear()


def _close(runtime: ctypes.CDLL, handle: c_void_p, _in_use: list[Any]) -> None:
    runtime.supple_close(handle)


class Program:
    def __init__(self, trace: Trace, toolchain: Toolchain) -> None:
        self.steps = optimize(trace.statements)
        self.functions = {step: emit(step) for step in self.steps if isinstance(step, Kernel)}
        self.kernels = toolchain.addresses(function.code for function in self.functions.values())
        self.matmul = address(toolchain.libraries["matmul"].supple_matmul)
        self.run_in_c = toolchain.libraries["team"].supple_run
        self.run_in_c.argtypes, self.run_in_c.restype = [c_void_p, c_void_p, c_char_p, c_int64], None

        self.offsets, size = _lay_out(self.steps)
        self.scratch = torch.empty(size + ALIGNMENT, dtype=torch.uint8).untyped_storage()
        self.moving = {buffer: number for number, buffer in enumerate(trace.arguments + trace.results)}
        self.pack = struct.Struct(f"{len(self.moving)}P").pack
        self.draws, self.returned = trace.draws, _assembler(trace.returned)
        self.results = [(tuple(tensor.shape), tensor.dtype) for tensor in leaves(trace.returned)]
        self.tables: list[np.ndarray] = []
        self.stages: list[int | Callable[[], None]] = []
        for is_torch, group in groupby(self.steps, lambda step: isinstance(step, TorchCall)):
            steps: list[Any] = list(group)
            self.stages += map(self._torch_call, steps) if is_torch else [self._table(steps)]
        self.is_all_c = len(self.stages) == 1 and isinstance(self.stages[0], int)
        self.is_shared = any(self._function(step).rows > 1 for step in self.steps if not isinstance(step, TorchCall))
        self.lock = threading.Lock()  # there is one scratch

    def run(self, tensors: list[Tensor], team: Team | None, parts: int = 1) -> list[Tensor]:
        """`tensors` are dense. With several `parts`, they and the results hold that many, joined on the first axis."""
        results = [
            torch.empty(shape if parts == 1 else (parts * shape[0], *shape[1:]), dtype=dtype, device="cpu")
            for shape, dtype in self.results
        ]
        used = tensors + [draw() for draw in self.draws] + results
        addresses = self.pack(*map(Tensor.data_ptr, used))
        handle = team.handle if team is not None and self.is_shared else None
        with self.lock:
            for stage in self.stages:
                self.run_in_c(handle, stage, addresses, parts) if isinstance(stage, int) else stage()
        return results

    def on_arrays(self, tensors: list[Tensor], holds: Callable[[], bool]) -> Callable[[np.ndarray], np.ndarray | None]:
        used = [tensor.clone() for tensor in tensors] + self.run(tensors, None)
        given, result, lock = used[0].numpy(), used[len(tensors)].numpy(), self.lock
        run = partial(self.run_in_c, None, self.stages[0], self.pack(*map(Tensor.data_ptr, used)), 1)

        def call(values: np.ndarray, _kept_alive: object = (self, used)) -> np.ndarray | None:
            if not holds():
                return None
            with lock:
                given[...] = values
                run()
                return result.copy()

        return call

    def start(self, tensors: list[Tensor], team: Team) -> list[Tensor]:
        """The results hold their values after `team.wait()`."""
        results = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self.results]
        used = tensors + [draw() for draw in self.draws] + results
        addresses = self.pack(*map(Tensor.data_ptr, used))
        team.in_use.append((self, used, addresses))
        team.runtime.supple_start(team.handle, self.stages[0], addresses)
        return results

    def _function(self, step: Step) -> Function:
        if isinstance(step, Kernel):
            return self.functions[step]
        (members, _), (rows, _), (inner, _) = step.reads[0].axes
        # A negative number of rows is not shared.
        sign = 1 if members * rows * inner * max(step.writes[0].axes[2][0], 16) >= WORTH_THREADS else -1
        return Function("", step.reads + step.writes, sign * members * rows)

    def _table(self, steps: Sequence[Kernel | Matmul]) -> int:
        """The address of a `Program` of `c/team.c`."""
        words: list[int] = []
        rows, patches = [], []
        for step in steps:
            function = self._function(step)
            rows.append((self.kernels.get(function.code, self.matmul), len(words), function.rows))
            for view in function.pointers:
                assert view.buffer is not None
                offset = view.offset * view.dtype.itemsize
                if view.buffer in self.moving:
                    patches.append((len(words), self.moving[view.buffer], offset, view.buffer.nbytes))
                    words.append(0)
                else:
                    storage, start = self._memory(view.buffer)
                    words.append(storage.data_ptr() + start + offset)
            if isinstance(step, Matmul):
                a, b = (view.axes for view in step.reads)
                words += [a[1][0], a[2][0], b[2][0], *(stride for _, stride in a + b)]
        pointers = self._kept(words)
        step_table = self._kept([(code, pointers + 8 * first, count) for code, first, count in rows])
        patch_table = self._kept([(pointers + 8 * place, *rest) for place, *rest in patches])
        return self._kept([step_table, len(rows), patch_table, len(patches)])

    def _kept(self, numbers: Sequence[Any]) -> int:
        self.tables.append(np.array(numbers, np.int64))
        return self.tables[-1].ctypes.data

    def _memory(self, buffer: Buffer) -> tuple[torch.UntypedStorage, int]:
        return (self.scratch, self.offsets[buffer]) if buffer.storage is None else (buffer.storage, 0)

    def _torch_call(self, call: TorchCall) -> Callable[[], None]:
        def as_tensor(value: Any) -> Any:
            if not isinstance(value, View):
                return [as_tensor(part) for part in value] if isinstance(value, list) else value
            assert value.buffer is not None
            storage, start = self._memory(value.buffer)
            shape, strides = [size for size, _ in value.axes], [stride for _, stride in value.axes]
            offset = start // value.dtype.itemsize + value.offset
            return torch.empty(0, dtype=value.dtype).set_(storage, offset, shape, strides)

        args, kwargs = as_tensor(call.arguments[0]), {key: as_tensor(x) for key, x in call.arguments[1].items()}
        return partial(_call_torch, partial(call.operation, *args, **kwargs), as_tensor(call.results))


def _assembler(tree: Any) -> Callable[[Iterator[Tensor]], Any]:
    """From tensors to a tree like this one. It keeps none of the tree's own."""
    if isinstance(tree, Tensor):
        return next
    if isinstance(tree, dict):
        named = [(name, _assembler(part)) for name, part in tree.items()]
        return lambda tensors: {name: part(tensors) for name, part in named}
    if isinstance(tree, tuple):
        make, parts = getattr(type(tree), "_make", tuple), list(map(_assembler, tree))
        return lambda tensors: make([part(tensors) for part in parts])
    return lambda tensors: tree


def _call_torch(operation: Callable[[], Any], places: list[Tensor | None]) -> None:
    with torch.autocast("cpu", enabled=False):
        result = operation()
    for place, value in zip(places, result if isinstance(result, list | tuple) else [result], strict=True):
        if place is not None:
            place.copy_(value)


def _lay_out(steps: list[Step]) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer's offset, and the size of all. A buffer takes the place of its size that was freed last."""
    touched = [
        dict.fromkeys(view.buffer for view in step.reads + step.writes if view.buffer and view.buffer.kind == "scratch")
        for step in steps
    ]
    last_use = {buffer: place for place, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for place, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in offsets and free[buffer.nbytes]:
                offsets[buffer] = free[buffer.nbytes].pop()
            elif buffer not in offsets:
                offsets[buffer] = size
                size += -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT + STAGGER * (buffer.nbytes >= 4096)
        for buffer in buffers:
            if last_use[buffer] == place:
                free[buffer.nbytes].append(offsets[buffer])
    return offsets, size
