"""One pass of a module, recorded and played again: on the CPU, what a CUDA graph is on a GPU.

For one observation the arithmetic is a small part of a pass. The rest is Python's way through the modules, views and
allocations, and a tape has none of these. It calls the same kernels, so its results are the same bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from supple.data import leaves, map_tensors

# These take the recorded arguments and `out`. Any other call works too, at the cost of a copy.
_NAMES = ("add", "sub", "mul", "div", "addmm", "addcmul", "sqrt", "rsqrt", "square", "mean", "tanh", "clamp", "cat")
_WITH_OUT = {name: getattr(torch, name) for name in _NAMES}
_WITH_OUT["relu"] = lambda x, *, out, inplace=False: torch.clamp_min(x, 0, out=out)


class Tape:
    """`module(*inputs)` for inputs of the example's shapes. The pass must not branch on a tensor's values.

    It reads the module's own weights, so it follows changes made in place. It serves one caller at a time.
    """

    def __init__(self, module: nn.Module, example: tuple[Any, ...]) -> None:
        recorder = _Recorder()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            inputs = map_tensors(torch.clone, example)
            with recorder:
                self.outputs: tuple[Tensor, ...] = module(*inputs)
        self.inputs, self.calls = leaves(inputs), recorder.calls
        tables = [table for part in module.modules() for table in (part._parameters, part._buffers)]
        self._places: list[Any] = [(table, name) for table in tables for name in table if table[name] is not None]
        self._addresses = self._find_addresses()
        self._wiring = [table for part in module.modules() for table in (part._modules, *_hooks(part))]
        self._recorded_wiring = [table.copy() for table in self._wiring]

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            for own, given in zip(self.inputs, leaves(inputs), strict=True):
                own.copy_(given)
            for call in self.calls:
                call()
        return tuple([output.clone() for output in self.outputs])

    def is_current(self) -> bool:
        """False once a weight has moved in memory, a part has been replaced, or a hook has been added."""
        return self._wiring == self._recorded_wiring and self._addresses == self._find_addresses()

    def _find_addresses(self) -> list[int]:
        return [table[name].data_ptr() for table, name in self._places]


def has_hooks(module: nn.Module) -> bool:
    """A tape would not call them."""
    return any(table for part in module.modules() for table in _hooks(part))


def _hooks(module: nn.Module) -> tuple[Any, Any]:
    return module._forward_hooks, module._forward_pre_hooks


class _Recorder(TorchFunctionMode):
    """Turns each call into one that writes over its first result, where the later calls read it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = leaves((tuple(args), kwargs))
        before = _versions(given)
        result = function(*args, **kwargs)
        memory = {tensor.untyped_storage().data_ptr() for tensor in given}
        is_new = any(tensor.untyped_storage().data_ptr() not in memory for tensor in leaves(result))
        if _versions(given) != before:  # it works in place
            self.calls.append(partial(function, *args, **kwargs))
        elif is_new and function.__name__ in _WITH_OUT:
            self.calls.append(partial(_WITH_OUT[function.__name__], *args, **kwargs, out=result))
        elif is_new:
            self.calls.append(partial(_run_into, leaves(result), partial(function, *args, **kwargs)))
        return result


def _run_into(targets: list[Tensor], call: Callable[[], Any]) -> None:
    results = call()
    for target, result in zip(targets, results if isinstance(results, tuple) else (results,), strict=True):
        target.copy_(result)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
