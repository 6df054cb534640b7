"""A function's tensor operations, recorded and played again: on the CPU, what a CUDA graph is on a GPU.

Around the update the tensors are small, and arithmetic is the least of their cost. The rest is Python's way through
the code, views and allocations, and a tape has none of these. Its results are the function's own, bit for bit.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from supple.tape.recording import Recording

Result = TypeVar("Result")
MOST_FORMS = 8  # of arguments; any further ones are not recorded
_SEEN_ONCE, _NEVER = "seen once", "never"


class Tape:
    """It serves one function, and records it the second time that it gets arguments of the same form.

    The arguments are tensors on the CPU and hashable values, in tuples and dicts. The function must not branch on a
    tensor's values, and may change nothing but tensors of its own, in place. It follows what others change in place.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled
        self.recordings: dict[Hashable, Recording | str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(type(self)(enabled=self.enabled))  # a copy has tensors of its own

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if not self.enabled:
            return function(*arguments)
        tensors: list[Tensor] = []
        form = _form(arguments, tensors)
        # It is taken out while it plays, so that another thread does not write over its tensors.
        recording = self.recordings.pop(form, None)
        try:
            if isinstance(recording, Recording):
                return recording.play(tensors)
            with torch.autocast("cpu", enabled=False):
                if recording is _SEEN_ONCE:
                    made = Recording(function, arguments)
                    recording = made if made.is_small() else _NEVER
                    return made.result()
                if recording is None and len(self.recordings) < MOST_FORMS:
                    recording = _SEEN_ONCE
                return function(*arguments)
        finally:
            if recording is not None:
                self.recordings[form] = recording


def _form(tree: Any, tensors: list[Tensor]) -> Hashable:
    """All of `tree` but its tensors' values. The tensors are added to `tensors`."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return tree.shape, tree.dtype
    if isinstance(tree, dict):
        return tuple([(name, _form(part, tensors)) for name, part in tree.items()])
    return tuple([_form(part, tensors) for part in tree]) if isinstance(tree, tuple) else tree


class ModuleTape(Tape):
    """For a module, whose pass is recorded anew once a weight has moved in memory or a part has been replaced."""

    def __init__(self, *, enabled: bool = True) -> None:
        super().__init__(enabled=enabled)
        self._wiring: list[Any] = []
        self._recorded_wiring: list[Any] | None = None

    def run(self, function: Any, *arguments: Any) -> Any:
        if self.enabled:
            if self._wiring != self._recorded_wiring or self._addresses != self._find_addresses():
                self._start_anew(function)
            if not self._has_hooks:  # which a tape would not call
                return super().run(function, *arguments)
        return function(*arguments)

    def _start_anew(self, module: nn.Module) -> None:
        parts = list(module.modules())
        hooks = [table for part in parts for table in (part._forward_hooks, part._forward_pre_hooks)]
        tables = [table for part in parts for table in (part._parameters, part._buffers)]
        self._places: list[Any] = [(table, name) for table in tables for name in table if table[name] is not None]
        self._addresses: list[int] = self._find_addresses()
        self._has_hooks, self.recordings = any(hooks), {}
        self._wiring = [*hooks, *(part._modules for part in parts)]
        self._recorded_wiring = [table.copy() for table in self._wiring]

    def _find_addresses(self) -> list[int]:
        return [table[name].data_ptr() for table, name in self._places]
