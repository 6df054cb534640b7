"""Runs a function once, on real tensors, and writes down each operation as statements. Gradients are included.

The run changes no state and uses up no random number, so a result never depends on when a function was traced.
PyTorch's tracers work on fake tensors, and take seconds where this takes a twentieth of one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from supple.accel.decompose import DECOMPOSITIONS
from supple.accel.formulas import ONLY_INTEGERS
from supple.accel.ir import (
    C_TYPES,
    Buffer,
    Check,
    DivisionError,
    OutOfRangeError,
    Statement,
    TorchCall,
    UntraceableError,
)
from supple.accel.lower import LOWERINGS, exact_view
from supple.accel.optimize import without_repeats
from supple.accel.tape import Tape
from supple.errors import CodeError
from supple.system.tensors import leaves, map_tensors

aten = torch.ops.aten
_COMPOUND = torch.DispatchKey.CompositeImplicitAutograd  # operations that PyTorch itself states in terms of others
_READ_BACKS = {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__", "__format__"}
_HIDDEN_EFFECTS = {"register_hook", "register_post_accumulate_grad_hook", "backward"}
_UNSET = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_WHERE = "With compile=False, the traceback shows where."
_DRAWS_LIKE = {"rand_like", "randn_like", "randint_like", "bernoulli_", "normal_", "uniform_", "exponential_"}
_IN_PLACE = {"randn": Tensor.normal_, "rand": Tensor.uniform_}  # which give the same numbers, in half the time

Fill = Callable[[Tensor], Tensor]


class Trace(NamedTuple):
    statements: list[Statement]
    arguments: list[Buffer]  # of the arguments' tensors, and then of the draws
    draws: list[Fill]  # of random numbers, which PyTorch draws before each call as it would in it
    drawn: list[Tensor]  # a tensor for each to fill
    results: list[Buffer]
    returned: Any  # what the function returned, with dense tensors


def trace(
    function: Callable[..., Any], arguments: tuple[Any, ...], tape: Tape | None = None, *, checks: bool = False
) -> Trace:
    """`tape` records the user's code in it. There, or with `checks` everywhere, indices and divisors are checked."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(()):
        tracer = _Tracer(lambda: checks or (tape is not None and tape.is_recording))
        own = map_tensors(_dense_copy, arguments)
        given = [tracer.register(tensor, "argument") for tensor in leaves(own)]
        with nullcontext() if tape is None else tape.listening(tracer.is_state), _NoReadBack(), tracer:
            returned = map_tensors(_dense_copy, function(*own))
    results = [tracer.buffer_of(tensor) for tensor in leaves(returned)]
    for buffer in results:
        buffer.kind = "result"
    # Only there does the search pay: the actor and the critics read the same images through the same weights.
    statements = without_repeats(tracer.statements) if tracer.has_convolved else tracer.statements
    return Trace(
        statements, given + list(map(tracer.buffer_of, tracer.drawn)), tracer.draws, tracer.drawn, results, returned
    )


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class _NoReadBack(TorchFunctionMode):
    """These reach a tensor's memory without an operation, and the value that they read would be frozen."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _READ_BACKS:
            raise UntraceableError(f"it reads a tensor's value with `{name}`")
        if name in _HIDDEN_EFFECTS or (name == "__set__" and function.__self__.__name__ != "requires_grad"):
            raise UntraceableError(f"it gives a tensor a hook, a gradient or other memory, with `{name}`")
        if function is not torch.lstm:
            return function(*args, **(kwargs or {}))
        with torch.backends.mkldnn.flags(False, None, None, None):  # or it is one opaque operation
            return function(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, should_check: Callable[[], bool]) -> None:
        super().__init__()
        self.should_check, self.has_convolved = should_check, False
        self.statements: list[Statement] = []
        self.buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self.draws: list[Fill] = []
        self.drawn: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def register(self, tensor: Tensor, kind: Any = "scratch") -> Buffer:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise UntraceableError(f"it uses a tensor that is sparse, or lies on {tensor.device}")
        storage = tensor.untyped_storage()
        buffer = self.buffers[storage] = Buffer(kind, storage.nbytes(), storage if kind == "state" else None)
        return buffer

    def buffer_of(self, tensor: Tensor) -> Buffer:
        """A tensor that the function neither got nor made is its state."""
        return self.buffers.get(tensor.untyped_storage()) or self.register(tensor, "state")

    def is_state(self, tensor: Tensor) -> bool:
        return self.buffer_of(tensor).kind == "state"

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # `from_numpy` comes here with the tape still listening
            return self._note(operation, args, kwargs or {})

    def _note(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name, kind = _classify(operation)
        if name == "lift_fresh":  # the function may change this tensor, so it gets a copy
            return self._note(aten.clone.default, args, {})
        if name in ("resize_", "resize_as_", "set_"):
            raise UntraceableError(f"it gives a tensor other memory with `{name}`")
        if kind == "view":
            return operation(*args, **kwargs)
        if kind == "random":
            return self._draw(name, operation, args, kwargs)
        if kind == "reads values" or (name == "index" and any(i.dtype != torch.int64 for i in _tensors(args[1]))):
            raise UntraceableError(
                f"it depends on a tensor's values, in `{name.strip('_')}`, as an `if` or a mask does"
            )
        self.has_convolved |= name == "convolution"
        if (decomposition := _decomposition(operation)) is not None:
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        if kind == "changes":
            return self._change(name, operation, args, kwargs)
        result = operation(*args, **kwargs)
        memory = {tensor.untyped_storage() for tensor in _tensors((args, kwargs))}
        new = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in memory]
        for tensor in new:
            self.register(tensor)
        if name not in _UNSET and any(tensor.numel() for tensor in new):
            lowered = self._lowered(name, operation, args, kwargs, result)
            self.statements += lowered or [self._left_to_pytorch(operation, args, kwargs, result)]
        return result

    def _lowered(self, name: str, operation: Any, args: Any, kwargs: Any, out: Any) -> list[Statement] | None:
        if name not in LOWERINGS or any(tensor.dtype not in C_TYPES for tensor in _tensors((args, kwargs, out))):
            return None
        defaults = _defaults(operation)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        statements = LOWERINGS[name](self.buffer_of, given, out)
        if statements and self.should_check():
            self._check(name, given)
        return statements

    def _check(self, name: str, given: dict[str, Any]) -> None:
        """What PyTorch would raise an error for."""
        error: CodeError
        with self:
            if name in ("gather", "scatter_", "scatter_add_"):
                index, size = given["index"], given["self"].shape[given["dim"]]
                is_wrong = ((index < 0) | (index >= size)).any()
                error = OutOfRangeError(f"In your code, an index is out of range for an axis of size {size}. {_WHERE}")
            elif name in ONLY_INTEGERS and isinstance(given["other"], Tensor):
                is_wrong = (given["other"] == 0).any()
                error = DivisionError(f"ZeroDivisionError: your code divides whole numbers by zero. {_WHERE}")
            else:
                return
        self.statements.append(Check(error, [exact_view(self.buffer_of, is_wrong)], []))

    def _change(self, name: str, operation: Any, args: Any, kwargs: Any) -> Tensor:
        target = args[0]
        if name not in LOWERINGS or self.buffer_of(target).kind == "argument":
            raise UntraceableError(f"it changes a tensor in place with `{name}`")
        if not all(tensor.numel() for tensor in _tensors(args)):
            return target
        buffer = self.buffer_of(target)
        if name == "copy_":
            args[1].expand_as(target)  # on state the operation itself does not run, and so would not object
        # A value that is written over as a whole is a new one, which later passes can move freely.
        is_new = name == "copy_" and buffer.kind == "scratch" and target.nbytes == buffer.nbytes
        if is_new and self.buffer_of(args[1]) is not buffer:
            self.register(target)
        if (statements := self._lowered(name, operation, args, kwargs, target)) is None:
            raise UntraceableError(f"it changes a tensor of {target.dtype} in place with `{name}`")
        self.statements += statements
        return target if buffer.kind == "state" else operation(*args, **kwargs)

    def _draw(self, name: str, operation: Any, args: Any, kwargs: Any) -> Tensor:
        given = _tensors((args, kwargs))
        if len(given) > (name in _DRAWS_LIKE):
            raise UntraceableError(f"it draws with `{name}` from a distribution that tensors describe")
        draw: Callable[[], Tensor] = partial(getattr(torch, name, operation), *args, **kwargs)
        if given:
            draw = partial(_draw_like, torch.empty_like(args[0]), operation, args[1:], kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        before, numbers = generator.get_state(), draw()
        generator.set_state(before)
        in_place = _IN_PLACE.get(name)
        self.draws.append(partial(in_place, generator=generator) if in_place else lambda out: out.copy_(draw()))
        self.drawn.append(numbers)
        self.register(numbers, "argument")
        with self:
            return args[0].copy_(numbers) if name.endswith("_") else numbers.clone()

    def _left_to_pytorch(self, operation: Any, args: Any, kwargs: Any, result: Any) -> TorchCall:
        reads = []

        def as_view(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return [as_view(part) for part in value] if isinstance(value, list | tuple) else value
            if self.buffer_of(value).kind == "argument":  # PyTorch is given tensors that stay in one place
                if value.dtype not in C_TYPES:
                    raise UntraceableError(f"it is given a tensor of {value.dtype}")
                value = self._note(aten.clone.default, (value,), {})
            reads.append(exact_view(self.buffer_of, value))
            return reads[-1]

        arguments = as_view(args), {key: as_view(value) for key, value in kwargs.items()}
        parts = result if isinstance(result, list | tuple) else [result]
        results = [exact_view(self.buffer_of, part) if isinstance(part, Tensor) else None for part in parts]
        return TorchCall(operation, arguments, results, reads, [view for view in results if view is not None])


def _draw_like(like: Tensor, operation: Any, args: Any, kwargs: Any) -> Tensor:
    return operation(torch.empty_like(like), *args, **kwargs)


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


@cache
def _classify(operation: Any) -> tuple[str, str]:
    name, tags = operation.__name__.partition(".")[0], operation.tags
    if operation.namespace != "aten":  # its name says nothing of what it does
        name = f"{operation.namespace}.{name}"
    elif _is_compound(operation):
        return name, "plain"
    if operation.is_view or torch.Tag.inplace_view in tags:
        return name, "view"
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in name:
        return name, "random"
    if name != "index" and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(tags):
        return name, "reads values"
    return name, "changes" if operation._schema.is_mutable else "plain"


def _is_compound(operation: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOUND)


@cache
def _defaults(operation: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operation._schema.arguments}


@cache
def _decomposition(operation: Any) -> Callable[..., Any] | None:
    name, kind = _classify(operation)
    if any(argument.is_out for argument in operation._schema.arguments):
        raise UntraceableError(f"it calls `{name}` with `out`")
    if _is_compound(operation):
        return partial(operation._op_dk, _COMPOUND)  # `decompose` would take Python's, and import SymPy
    if name in DECOMPOSITIONS or kind != "changes" or name in LOWERINGS:
        return DECOMPOSITIONS.get(name)
    pure = getattr(aten, name.removesuffix("_"), None)
    if pure is None or not name.endswith("_") or name.startswith("_foreach"):
        return None
    return partial(_in_place, pure)


def _in_place(pure: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = pure(target, *args, **kwargs)
    if not torch.can_cast(result.dtype, target.dtype):
        raise UntraceableError(f"it changes a tensor of {target.dtype} in place, to {result.dtype}")
    return target.copy_(result)
