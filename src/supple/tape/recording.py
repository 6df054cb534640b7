"""One run of a function, as a list of calls that each write over their first result, where the later ones read it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from supple.data import leaves, map_tensors
from supple.tape.twins import Call, numpy_twin

MOST_BYTES = 2**23  # of the results that it keeps; beyond this, arithmetic outweighs what a tape saves

# These take the recorded arguments and `out`. Any other call works too, at the cost of a copy.
_NAMES = ("add", "addmm", "addcmul", "sqrt", "rsqrt", "mean", "tanh", "exp", "clamp", "lerp", "rand", "randint")
_WITH_OUT = {name: getattr(torch, name) for name in _NAMES}
_WITH_OUT["relu"] = lambda x, *, out, inplace=False: torch.clamp_min(x, 0, out=out)


class Recording(TorchFunctionMode):
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.bytes = 0
        with torch.inference_mode(False), torch.no_grad():
            own = map_tensors(torch.clone, arguments)
            with self:
                outputs = function(*own)
        self.inputs, self.result = leaves(own), _copier(outputs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = leaves((tuple(args), kwargs))
        before = _versions(given)
        result = function(*args, **kwargs)
        memory = {tensor.untyped_storage().data_ptr() for tensor in given}
        new = [tensor for tensor in leaves(result) if tensor.untyped_storage().data_ptr() not in memory]
        self.bytes += sum(tensor.nbytes for tensor in new)
        name, call = function.__name__, partial(function, *args, **kwargs)
        if _versions(given) != before:  # it works in place
            self.calls.append(numpy_twin(name, args[0], args, kwargs) or call)
        elif new and name in _WITH_OUT:
            with_out = partial(_WITH_OUT[name], *args, **kwargs, out=result)
            self.calls.append(numpy_twin(name, result, args, kwargs) or with_out)
        elif new:
            self.calls.append(numpy_twin(name, result, args, kwargs) or partial(_run_into, leaves(result), call))
        return result

    def is_small(self) -> bool:
        return self.bytes <= MOST_BYTES

    def play(self, tensors: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            return torch.no_grad()(self.play)(tensors)
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given)
        self._run_calls()
        return self.result()

    @np.errstate(all="ignore")  # PyTorch says nothing of a NaN either
    def _run_calls(self) -> None:
        for call in self.calls:
            call()


def _copier(tree: Any) -> Call:
    """A call that returns `tree` with copies of its tensors."""
    if isinstance(tree, Tensor):
        return tree.detach().clone
    if isinstance(tree, dict):
        named = [(name, _copier(part)) for name, part in tree.items()]
        return lambda: {name: copy() for name, copy in named}
    if isinstance(tree, tuple):
        make, copiers = getattr(tree, "_make", tuple), [_copier(part) for part in tree]
        return lambda: make([copy() for copy in copiers])
    return lambda: tree


def _run_into(targets: list[Tensor], call: Call) -> None:
    results = call()
    for target, result in zip(targets, results if isinstance(results, tuple) else (results,), strict=True):
        target.copy_(result)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
