"""From steps to what `c/team.c` runs: a place for each buffer, and tables of functions and their pointers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from supple.accel.build import Toolchain
from supple.accel.emit import Function, emit
from supple.accel.ir import Axes, Buffer, Check, Matmul, TorchCall, View
from supple.accel.optimize import Kernel, Step
from supple.accel.tiles import PARTS, Part, Tiles, touched

ALIGNMENT = 64
STAGGER = 192  # bytes between buffers, or those of round sizes would fight for the same sets of the cache
WORTH_THREADS = 250_000  # multiplications of a matrix product
LANES = 16  # among which tiles deal out their parts. Each has scratch of its own, and so may have a thread of its own

Row = tuple[int, int, int]  # a `Step` of `c/team.c`


class Linker:
    """The addresses of the `moving` buffers come with each call, in that order."""

    def __init__(
        self,
        steps: list[Step | Tiles],
        toolchain: Toolchain,
        moving: list[Buffer],
        scratch: torch.UntypedStorage,
        offsets: dict[Buffer, int],
    ) -> None:
        self.steps, self.scratch, self.offsets = steps, scratch, offsets
        self.moving = {buffer: number for number, buffer in enumerate(moving)}
        parts = dict.fromkeys(own for step in steps if isinstance(step, Tiles) for own in _steps_of(step))
        every = [*steps, *parts]
        self.functions = {step: emit(step, may_share=step not in parts) for step in every if isinstance(step, Kernel)}
        products = [_product(step) for step in every if isinstance(step, Matmul)]
        self.addresses = toolchain.addresses([function.code for function in self.functions.values()], products)
        self.errors = [step.error for step in steps if isinstance(step, Check)]
        self.kept_alive: dict[int, object] = {}  # all that the tables point at
        self.places: dict[Axes, int] = {}  # the addresses of the tables of `_places`
        self.patches: list[tuple[int, int, int, int]] = []  # of the table that is being made

    def stages(self) -> list[int | Callable[[], None]]:
        """Runs of steps in C, between the calls that stay with PyTorch."""
        stages: list[int | Callable[[], None]] = []
        for is_torch, group in groupby(self.steps, lambda step: isinstance(step, TorchCall)):
            steps: list[Any] = list(group)
            stages += map(self._torch_call, steps) if is_torch else [self._table(steps)]
        return stages

    def is_shared(self) -> bool:
        plain = (self._function(step).rows > 1 for step in self.steps if isinstance(step, Kernel | Matmul))
        return any(plain) or any(isinstance(step, Tiles) for step in self.steps)

    def _function(self, step: Kernel | Matmul | Check) -> Function:
        if isinstance(step, Kernel):
            return self.functions[step]
        if isinstance(step, Check):  # it has no function, and in place of its rows the number of its error
            return Function("", step.reads, self.errors.index(step.error) + 1)
        members, rows, inner, columns = step.sizes
        # A negative number of rows is not shared.
        sign = 1 if members * rows * inner * max(columns, 16) >= WORTH_THREADS else -1
        return Function(_product(step), step.reads + step.writes, sign * members * rows)

    def _table(self, steps: Sequence[Kernel | Matmul | Check | Tiles]) -> int:
        """The address of a `Program` of `c/team.c`."""
        self.patches = []
        rows = [self._row_of_tiles(step) if isinstance(step, Tiles) else self._row(step) for step in steps]
        return self._kept([self._kept(rows), len(rows), self._kept(self.patches), len(self.patches)])

    def _row(self, step: Kernel | Matmul | Check, moved: Callable[[View], View] = lambda view: view) -> Row:
        function = self._function(step)
        words, patches = list[int](), []
        for view in map(moved, function.pointers):
            assert view.buffer is not None
            offset = view.offset * view.dtype.itemsize
            if view.buffer in self.moving:
                patches.append((len(words), self.moving[view.buffer], offset, view.buffer.nbytes))
                words.append(0)
            else:
                storage, start = self._memory(view.buffer)
                words.append(storage.data_ptr() + start + offset)
        if isinstance(step, Matmul):
            a, b = ([stride for _, stride in view.axes] for view in step.reads)
            words += [*step.sizes[1:], *(map(self._places, step.parts) if step.parts else a), *b]
        pointers = self._kept(words)
        self.patches += [(pointers + 8 * place, number, offset, size) for place, number, offset, size in patches]
        return self.addresses[function.code] if function.code else 0, pointers, function.rows

    def _row_of_tiles(self, tiles: Tiles) -> Row:
        """Its rows are the lanes, each of which is a program."""
        offsets, size = tiles.offsets, tiles.room.nbytes // LANES

        def moved(part: Part, index: int, view: View) -> View:
            if view.buffer not in offsets:
                return view._replace(offset=view.offset + index * part.strides[view[:3]])
            start = (index * LANES // PARTS * size + offsets[view.buffer]) // view.dtype.itemsize
            return view._replace(buffer=tiles.room, offset=start + view.offset)

        rows = [self._row(part.step, partial(moved, part, index)) for index in range(PARTS) for part in tiles.parts]
        lanes = [self._kept([self._kept(own), len(own), 0, 0]) for own in np.split(np.array(rows, np.int64), LANES)]
        return self.addresses["team"], self._kept([0, 0, LANES, *lanes]), LANES

    def _places(self, axes: Axes) -> int:
        """The address of a table of the place of each flat index."""
        if axes not in self.places:
            steps: list[Any] = [0, *(stride * np.arange(size) for size, stride in axes)]
            self.places[axes] = self._kept(reduce(np.add.outer, steps))
        return self.places[axes]

    def _kept(self, numbers: Any) -> int:
        table = np.array(numbers, np.int64)
        self.kept_alive[id(table)] = table
        return table.ctypes.data

    def _memory(self, buffer: Buffer) -> tuple[torch.UntypedStorage, int]:
        if buffer.storage is None:
            return self.scratch, self.offsets[buffer]
        self.kept_alive[id(buffer.storage)] = buffer.storage
        return buffer.storage, 0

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


def _product(step: Matmul) -> str:
    return "windows" if step.parts else "matmul"


def _call_torch(operation: Callable[[], Any], places: list[Tensor | None]) -> None:
    with torch.autocast("cpu", enabled=False):
        result = operation()
    for place, value in zip(places, result if isinstance(result, list | tuple) else [result], strict=True):
        if place is not None:
            place.copy_(value)


def _steps_of(tiles: Tiles) -> list[Step]:
    return [part.step for part in tiles.parts]


def lay_out(steps: list[Step | Tiles]) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer's offset, and the size of all."""
    used = []
    for step in steps:
        used.append([buffer for buffer in touched([step]) if buffer.kind == "scratch"])
        if isinstance(step, Tiles):
            inner = [[buffer for buffer in touched([own]) if buffer in step.inner] for own in _steps_of(step)]
            step.offsets, size = _packed(inner, PARTS)
            step.room.nbytes = LANES * size
            used[-1].append(step.room)
    return _packed(used, 1)


def _packed(used: list[list[Buffer]], parts: int) -> tuple[dict[Buffer, int], int]:
    """With room for one of so many parts of each buffer. It takes the place of its size that was freed last."""
    last_use = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for place, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in offsets and free[buffer.nbytes]:
                offsets[buffer] = free[buffer.nbytes].pop()
            elif buffer not in offsets:
                offsets[buffer], own = size, buffer.nbytes // parts
                size += -(-own // ALIGNMENT) * ALIGNMENT + STAGGER * (own >= 4096)
        for buffer in buffers:
            if last_use[buffer] == place:
                free[buffer.nbytes].append(offsets[buffer])
    return offsets, size
