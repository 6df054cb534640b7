"""A trace that is ready to run."""

import copy
import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from supple.accel.build import Toolchain
from supple.accel.ir import TorchCall
from supple.accel.link import Linker, lay_out
from supple.accel.locks import new_lock
from supple.accel.optimize import optimize
from supple.accel.team import Team, runtime_of
from supple.accel.tiles import tiled
from supple.accel.trace import Trace
from supple.system.tensors import leaves

if TYPE_CHECKING:
    from threading import Lock

    from supple.accel.tape import Tape


class Program:
    def __init__(self, trace: Trace, toolchain: Toolchain, siblings: Iterable["Program"] = ()) -> None:
        """It shares the scratch of a sibling that has enough, which saves memory and keeps it in the cache."""
        steps = tiled(optimize(trace.statements))
        offsets, size = lay_out(steps)
        roomy = next((sibling for sibling in siblings if sibling.scratch.nbytes() >= size), None)
        self.scratch: torch.UntypedStorage = roomy.scratch if roomy else torch.UntypedStorage(size, device="cpu")
        self.lock: Lock = roomy.lock if roomy else new_lock()
        moving = trace.arguments + trace.results
        linker = Linker(steps, toolchain, moving, self.scratch, offsets)
        self.stages, self.is_shared, self.kept_alive = linker.stages(), linker.is_shared(), linker.kept_alive
        self.left_to_pytorch = [step.operation for step in steps if isinstance(step, TorchCall)]
        self.is_all_c = bool(steps) and not self.left_to_pytorch
        self.errors, self.runtime = linker.errors, runtime_of(toolchain)
        self.can_start = self.is_all_c and not self.errors  # an error has to reach the caller at once
        self.run_in_c = self.runtime.supple_run
        self.tape: Tape | None = None  # of the user's code in it
        self.pack = struct.Struct(f"{len(moving)}P").pack
        self.draws, self.drawn, self.returned = trace.draws, trace.drawn, _assembler(trace.returned)
        self.results = [torch.empty_like(tensor) for tensor in leaves(trace.returned)]  # only their forms count

    def run(self, tensors: list[Tensor], team: Team | None, parts: int = 1) -> list[Tensor]:
        """`tensors` are dense. With several `parts`, they and the results hold that many, joined on the first axis."""
        results = self.new_results(parts)
        addresses = self.pack(*map(Tensor.data_ptr, tensors + self.drawn + results))
        handle = team.handle if team is not None and self.is_shared else None
        with self.lock:
            if self.draws:
                self.draw_into(self.drawn)
            for stage in self.stages:
                if error := self.run_in_c(handle, stage, addresses, parts) if isinstance(stage, int) else stage():
                    raise copy.copy(self.errors[error - 1])
        return results

    def new_results(self, parts: int = 1) -> list[Tensor]:
        if parts == 1:
            return list(map(torch.empty_like, self.results))
        return [like.new_empty(parts * like.shape[0], *like.shape[1:]) for like in self.results]

    def draw_into(self, tensors: list[Tensor]) -> list[Tensor]:
        """They are like `drawn`."""
        return list(map(call, self.draws, tensors))

    def as_call(self, used: list[Tensor]) -> tuple[bytes, object]:
        """A `Call` of `c/team.c` on the arguments, the draws and the results; and all that it points at."""
        addresses = (ctypes.c_void_p * len(used)).from_buffer_copy(self.pack(*map(Tensor.data_ptr, used)))
        return struct.pack("2P", self.stages[0], ctypes.addressof(addresses)), (self, used, addresses)

    def on_arrays(self, tensors: list[Tensor], holds: Callable[[], bool]) -> Callable[[np.ndarray], np.ndarray | None]:
        used = [tensor.clone() for tensor in tensors] + self.new_results()
        given, result, lock = used[0].numpy(), used[len(tensors)].numpy(), self.lock
        run = partial(self.run_in_c, None, self.stages[0], self.pack(*map(Tensor.data_ptr, used)), 1)

        def answer(values: np.ndarray, _kept_alive: object = (self, used)) -> np.ndarray | None:
            if not holds():
                return None
            with lock:
                given[...] = values
                run()
                return result.copy()

        return answer

    def start(self, tensors: list[Tensor], team: Team) -> list[Tensor]:
        """The results hold their values after `team.wait()`."""
        results = self.new_results()
        table, used = self.as_call(tensors + self.draw_into(list(map(torch.empty_like, self.drawn))) + results)
        team.start(table, 1, used)
        return results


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
