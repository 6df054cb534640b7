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
from pathlib import Path

import torch
from torch import Tensor

Runner = Callable[[list[Tensor]], Sequence[Tensor]]

_unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_wrap = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def load(package: Path) -> Runner:
    """Raises OSError, RuntimeError or BadZipFile if the package is missing or damaged."""
    with zipfile.ZipFile(package) as archive, tempfile.TemporaryDirectory() as folder:
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
        # A JSON file beside the library lists operations with no C entry, which only PyTorch's loader can serve.
        if len(libraries) == 1 and libraries[0].removesuffix(".so") + ".json" not in archive.namelist():
            return _Library(archive.extract(libraries[0], folder))
    # `torch._inductor.aoti_load_package` wraps this class, but takes seconds to import.
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, -1).run


class _Library:
    def __init__(self, path: str) -> None:
        self.code, self.model, self.output_count = ctypes.CDLL(path), c_void_p(), c_size_t()
        self._call("CreateWithDevice", byref(self.model), c_size_t(1), b"cpu", None)
        weakref.finalize(self, _unload, self.code, self.model).atexit = False
        self._call("GetNumOutputs", self.model, byref(self.output_count))

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
        tensors_of = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
        # The library frees the handles that it gets, and freeing a tensor's last one would wait for the lock.
        spare = handles(tensors)
        inputs = (c_void_p * len(tensors))(*[_unwrap(handle, None) for handle in handles(tensors)])
        outputs = (c_void_p * self.output_count.value)()
        try:
            self._call(
                "RunSingleThreaded", self.model, inputs, c_size_t(len(inputs)), outputs, self.output_count, None, None
            )
        finally:
            tensors_of(spare)
        return tensors_of([_wrap(pointer, None, None) for pointer in outputs])

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self.code, f"AOTInductorModelContainer{name}")(*arguments):
            raise RuntimeError(f"The compiled update failed in {name}, and printed why. compile=False avoids it.")


def _unload(code: ctypes.CDLL, model: c_void_p) -> None:
    code.AOTInductorModelContainerDelete(model)
    _ctypes.dlclose(code._handle)
