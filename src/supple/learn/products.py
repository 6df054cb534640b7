"""Gives a compiled update on the CPU the matrix products of `products.cpp`, where those beat PyTorch's.

PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. Its other library, oneDNN, uses it, but
offers no float32 product over an ensemble's members, and gains little at `sprint`'s sizes.
The choice goes by the processor and never by a timing, so that a seed gives the same run each time.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCE = Path(__file__).with_suffix(".cpp")
_ENTRY = "AOTITorchError aoti_torch_cpu_product(AtenTensorHandle, AtenTensorHandle, int64_t, AtenTensorHandle*)"

torch.library.define("supple::product", "(Tensor a, Tensor b, int threads) -> Tensor", tags=torch.Tag.flexible_layout)
torch.library.register_fake("supple::product", lambda a, b, threads: a.new_empty(*a.shape[:2], b.shape[2]))


def are_faster() -> bool:
    processor = torch.cpu.get_capabilities()
    is_amd = processor.get("sse4a", False)  # only AMD has this extension
    return sys.platform == "linux" and is_amd and processor.get("avx512_f", False)


@contextmanager
def put_into(graph: torch.fx.GraphModule, folder: Path) -> Iterator[dict[str, Any]]:
    """Where they are faster, changes the graph's products. Yields Inductor's options for linking their library."""
    if not are_faster():
        yield {}
        return
    for node in graph.graph.nodes:
        if node.target in _REPLACEMENTS and not node.kwargs and all(map(_is_served, node.args)):
            node.target = _REPLACEMENTS[node.target]
    graph.recompile()
    _build(folder / "products.o")
    before = os.environ.get("LIBRARY_PATH")  # Inductor takes a library's name, but not its folder
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), before]))
    try:
        yield {
            "aot_inductor.custom_ops_to_c_shims": {torch.ops.supple.product.default: [_ENTRY]},
            "aot_inductor.custom_op_libs": [":products.o"],
        }
    finally:
        if before is None:
            del os.environ["LIBRARY_PATH"]
        else:
            os.environ["LIBRARY_PATH"] = before


def _is_served(operand: torch.fx.Node) -> bool:
    return operand.meta["val"].dtype == torch.float32 and operand.meta["val"].numel() > 0


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    # OpenMP's own count of threads is kept for each thread, and `overlap` calls from another.
    return torch.ops.supple.product(a, b, torch.get_num_threads())


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return _bmm(a[None], b[None])[0]


def _addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _mm(a, b) + bias


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.bmm.default: _bmm,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
}


def _build(target: Path) -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    flags = [
        "-c",
        "-O3",
        "-std=c++17",
        "-mavx512f",
        "-fopenmp",
        "-fPIC",
        f"-I{Path(torch.__file__).parent / 'include'}",
    ]
    built = subprocess.run([get_cpp_compiler(), *flags, SOURCE, "-o", target], capture_output=True, text=True)
    if built.returncode:
        raise RuntimeError(built.stderr)
