"""A pretend CUDA device. Its tensors hold real values on the CPU, and have to keep CUDA's rules.

It knows which tensors may meet in one operation, which generator may fill them, that NumPy cannot read them, and
which calls make the host wait. It knows nothing of kernels, streams, capture or CUDA's own rounding.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
MEMORY = 16 * 10**9
_PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_NO_COMPUTATION = {"__set__", "untyped_storage", "_parse_to", "device", "_has_compatible_shallow_copy_type"}
_ONLY_SHAPES_MEET = {"expand_as", "view_as", "reshape_as", "grad", "backward"}
_NO_HOST_SCALARS = {"stack", "cat", "equal"}
_WAITING = {"item", "tolist", "nonzero", "unique", "masked_select", "equal", "allclose"}
_WAITING |= {"__bool__", "__int__", "__float__", "__index__"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _placed(result, on_gpu):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_gpu = on_gpu
    return result


def _names_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _mixed(name):
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")


class _Rules(TorchFunctionMode):
    forbids_waiting = False

    def set_sync_debug_mode(self, mode):
        self.forbids_waiting = mode == "error"

    def wait(self, name):
        if self.forbids_waiting:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return _PLACE[attribute] if attribute in _PLACE and is_on_gpu(args[0]) else function(*args)
        if name in _NO_COMPUTATION:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        if name in ("copy_", "_foreach_copy_"):
            crosses = len({is_on_gpu(tensor) for tensor in _tensors(args)}) > 1
            if crosses and not kwargs.get("non_blocking"):
                self.wait(name)
            return function(*args, **kwargs)
        on_gpu = self.check(name, args, kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if kwargs.get("device") is not None:
            on_gpu = _names_gpu(kwargs["device"])
            kwargs["device"] = "cpu" if on_gpu else kwargs["device"]
            if name in ("tensor", "as_tensor") and on_gpu != any(map(is_on_gpu, _tensors(args))):
                self.wait(name)
                return _placed(function(*args, **kwargs).clone(), on_gpu)
        if (generator := kwargs.get("generator")) is not None and getattr(generator, "is_on_gpu", False) != on_gpu:
            raise RuntimeError(f"Expected a generator of the tensor's own device type in {name}")
        result = function(*args, **kwargs)
        return _placed(result, True) if on_gpu else result

    def move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = name, None, kwargs.get("non_blocking")
        if name == "to" and args and isinstance(args[0], Tensor):
            device, dtype = CUDA if is_on_gpu(args[0]) else "cpu", args[0].dtype
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and torch.device(device).type == "meta":
            return tensor.to(device, dtype)
        on_gpu = is_on_gpu(tensor) if device is None else _names_gpu(device)
        crosses = on_gpu != is_on_gpu(tensor)
        if crosses and not non_blocking:
            self.wait(name)
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy or crosses), on_gpu)

    def check(self, name, args, kwargs):
        """Whether the result lies on the GPU."""
        tensors = _tensors(args, kwargs)
        if not any(map(is_on_gpu, tensors)):
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "pin_memory":
            raise RuntimeError("cannot pin a CUDA tensor")
        if name in _WAITING:
            self.wait(name)
        if name in ("__getitem__", "__setitem__"):
            return self.check_indexing(name, *args)
        on_host = [tensor for tensor in tensors if not is_on_gpu(tensor)]
        writes_to_host = name.endswith("_") and not name.endswith("__") and not is_on_gpu(tensors[0])
        meets_host = any(tensor.ndim or name in _NO_HOST_SCALARS for tensor in on_host)
        if (writes_to_host or meets_host) and name not in _ONLY_SHAPES_MEET:
            raise _mixed(name)
        return True

    def check_indexing(self, name, tensor, index, value=None):
        indices, on_gpu = _tensors(index), is_on_gpu(tensor)
        if not on_gpu and any(part.ndim and is_on_gpu(part) for part in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if indices and isinstance(value, Tensor) and value.ndim and is_on_gpu(value) != on_gpu:
            raise _mixed(name)
        if any(part.dtype == torch.bool or is_on_gpu(part) != on_gpu for part in indices):
            self.wait(name)
        return on_gpu


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = _names_gpu(device)


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def pretend_cuda():
    import torch._dynamo  # optimisers import it, and it should see the machine as it is

    rules = _Rules()
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "set_rng_state": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.object(torch.cuda, "set_sync_debug_mode", rules.set_sync_debug_mode))
        stack.enter_context(patch.multiple(torch, Generator=_Generator, autocast=_Autocast))
        stack.enter_context(rules)
        yield
