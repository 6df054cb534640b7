"""Runs a package that Inductor built ahead of time, without holding Python's lock.

PyTorch's own loader holds the lock for the whole call, so no environment could step meanwhile. `ctypes` lets go of it,
and the library's C interface is the stable one of `torch/csrc/inductor/aoti_runtime/interface.h`.
"""

import _ctypes
import ctypes
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p, py_object
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Sequence[Tensor]]
Runner = Callable[[list[Tensor]], Call]
"""It does Python's share of the work at once. The call that it returns does the rest, and has to be made once."""

_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
_tensors_of = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
_unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_wrap = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def load(package: Path, state: list[Tensor]) -> Runner:
    """`state` goes ahead of each call's tensors.

    Raises OSError, RuntimeError or BadZipFile if the package is missing or damaged.
    """
    with zipfile.ZipFile(package) as archive, tempfile.TemporaryDirectory() as folder:
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
        # A JSON file beside the library lists operations with no C entry, which only PyTorch's loader can serve.
        if len(libraries) == 1 and libraries[0].removesuffix(".so") + ".json" not in archive.namelist():
            return _Library(archive.extract(libraries[0], folder), state)
    # `torch._inductor.aoti_load_package` wraps this class, but takes seconds to import.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, -1)
    return lambda tensors: partial(loader.run, state + tensors)


class _Library:
    def __init__(self, path: str, state: list[Tensor]) -> None:
        self.code, self.model, self.output_count = ctypes.CDLL(path), c_void_p(), c_size_t()
        self._call("CreateWithDevice", byref(self.model), c_size_t(1), b"cpu", None)
        # The library frees the handles that it gets, and freeing a tensor's last one would wait for the lock.
        self.state, spare = state, _handles(state)
        weakref.finalize(self, _unload, self.code, self.model, spare).atexit = False
        self._call("GetNumOutputs", self.model, byref(self.output_count))

    def __call__(self, tensors: list[Tensor]) -> Call:
        spare, given = _handles(tensors), _handles(self.state + tensors)
        inputs = (c_void_p * len(given))(*map(_unwrap, given, repeat(None)))
        return partial(self._run, inputs, (c_void_p * self.output_count.value)(), spare, tensors)

    def _run(self, inputs: Any, outputs: Any, spare: list[Any], _kept_alive: object) -> Sequence[Tensor]:
        try:
            self._call(
                "RunSingleThreaded", self.model, inputs, c_size_t(len(inputs)), outputs, self.output_count, None, None
            )
        finally:
            _tensors_of(spare)
        return _tensors_of([_wrap(pointer, None, None) for pointer in outputs])

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self.code, f"AOTInductorModelContainer{name}")(*arguments):
            raise RuntimeError(f"The compiled update failed in {name}, and printed why. compile=False avoids it.")


def _unload(code: ctypes.CDLL, model: c_void_p, spare: list[Any]) -> None:
    _tensors_of(spare)
    code.AOTInductorModelContainerDelete(model)
    _ctypes.dlclose(code._handle)
