"""A function of a module's tensors as one compiled graph.

The function is traced once, gradients and in-place changes included, into a flat graph of operations. Tracing uses
fake tensors, so a read-back fails loudly: a graph cannot break, and it has no guards that could recompile it.
"""

import hashlib
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import filelock
import torch
from torch import Tensor, nn

from supple import storage
from supple.data import leaves, with_leaves
from supple.errors import warn
from supple.learn.native import Call, Runner, load

_INDUCTOR_OPTIONS = {
    "aot_inductor.compile_wrapper_opt_level": "O0",  # it only calls the kernels, and takes long to optimise
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
}


class Graph:
    """`function(module, *inputs)`, which returns a list of tensors, compiled at its first call.

    `identity` must say everything that shapes the trace, other than supple's code and the tensors' shapes.
    `volatile` are tensors of the module that the function only reads. It gets copies, so that they may change between
    `prepare` and the call. On a GPU, the outputs hold only until the next call.
    """

    def __init__(
        self, module: nn.Module, function: Callable[..., list[Tensor]], identity: str, volatile: Sequence[Tensor] = ()
    ) -> None:
        self.module, self.function, self.identity = module, function, identity
        self.volatile, self.copies = list(volatile), [tensor.clone() for tensor in volatile]
        copy_of = dict(zip(self.volatile, self.copies, strict=True))
        self.state = [copy_of.get(tensor, tensor).detach() for tensor in _state(module).values()]
        self.runner: Runner | None = None

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        return self.prepare(*inputs)()

    def prepare(self, *inputs: Any) -> Call:
        """The call, which on the CPU hardly needs Python's lock any more. It has to be made once."""
        if self.volatile:
            torch._foreach_copy_(self.copies, self.volatile)
        tensors = [tensor.contiguous() for tensor in leaves(inputs)]
        if self.runner is None:
            self.runner = self._build(inputs, tensors)
        return self.runner(tensors)

    def trace(self, *inputs: Any) -> torch.fx.GraphModule:
        """The flat graph. It takes the module's tensors, then those of `inputs`."""
        from torch.fx.experimental.proxy_tensor import make_fx

        caller, state = _Caller(self.module, self.function), _state(self.module)

        def flat(*tensors: Tensor) -> list[Tensor]:
            swapped = {f"module.{name}": tensor for name, tensor in zip(state, tensors, strict=False)}
            arguments = with_leaves(inputs, tensors[len(state) :])
            # A shared module is swapped once. Tying would swap it twice, and leave the fake tensors in it.
            return torch.func.functional_call(caller, swapped, arguments, tie_weights=False)

        # Copies, because the tracer takes a tensor that is passed twice for one input.
        examples = [tensor.clone(memory_format=torch.contiguous_format) for tensor in leaves(inputs)]
        return make_fx(flat, tracing_mode="fake")(*state.values(), *examples)

    def _build(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Runner:
        if tensors[0].is_cpu:
            return self._ahead_of_time(inputs, tensors)
        compiled = torch.compile(self.trace(*inputs), fullgraph=True, dynamic=False)
        if tensors[0].is_cuda:
            replay = _captured(compiled, self.state, tensors)
            return lambda tensors: partial(replay, tensors)
        return lambda tensors: partial(compiled, *self.state, *tensors)

    def _ahead_of_time(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Runner:
        """Inductor's output as a native library, which a later run loads without tracing or importing the compiler."""
        shapes = [(tuple(tensor.shape), str(tensor.dtype)) for tensor in self.state + tensors]
        key = storage.checksum(f"{_toolchain()} {torch.get_num_threads()} {self.identity} {shapes}".encode())
        package = cache_folder() / f"{key[:32]}.pt2"
        with filelock.FileLock(package.with_suffix(".lock")):
            try:
                return load(package, self.state)
            except (OSError, RuntimeError, BadZipFile):  # not compiled yet, or damaged
                _compile(self.trace(*inputs), [tensor.clone() for tensor in self.state + tensors], package)
                return load(package, self.state)


class _Caller(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: Any) -> list[Tensor]:
        return self.function(self.module, *inputs)


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _compile(graph: torch.fx.GraphModule, examples: list[Tensor], package: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    from supple.learn import products

    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), torch.random.fork_rng(()), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own, about PyTorch's own calls
        with products.put_into(graph, Path(folder)) as linking:
            program = torch.export.export(graph, tuple(examples))
            built = aoti_compile_and_package(
                program, package_path=str(Path(folder) / package.name), inductor_configs=_INDUCTOR_OPTIONS | linking
            )
        storage.write_atomically(package, Path(built).read_bytes())


def _captured(
    compiled: Callable[..., Sequence[Tensor]], state: list[Tensor], examples: list[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """A CUDA graph, which reads its inputs from fixed buffers."""
    buffers = [tensor.clone() for tensor in examples]
    with torch.cuda.device(buffers[0].device):
        side = torch.cuda.Stream()
        scratch = [tensor.clone() for tensor in state]  # warming up must not train
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                compiled(*scratch, *buffers)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # A simulator's own threads may call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = compiled(*state, *buffers)

    # The graph points at the kernels and constants of `compiled`, which therefore has to live as long.
    def run(tensors: list[Tensor], _kept_alive: object = compiled) -> Sequence[Tensor]:
        torch._foreach_copy_(buffers, tensors)
        graph.replay()
        return outputs

    return run


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "supple"
    folder = Path(os.environ.get("SUPPLE_CACHE_DIR") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(f"The compile cache {folder} cannot be written ({error.strerror}). Set SUPPLE_CACHE_DIR to keep one.")
        return Path(tempfile.mkdtemp(prefix="supple-"))
    return folder


@cache
def _toolchain() -> str:
    """What a library's machine code depends on: the code that is traced, PyTorch, and the processor."""
    digest, package = hashlib.sha256(), Path(__file__).parent.parent
    for pattern in ("learn/*.py", "learn/*.cpp", "nets/*.py", "maths/*.py", "spaces/*.py", "data.py"):
        for source in sorted(package.glob(pattern)):
            digest.update(source.read_bytes())
    processor = torch.cpu.get_capabilities()
    return f"{digest.hexdigest()} {torch.__version__} {sys.platform} {platform.machine()} {sorted(processor.items())}"
