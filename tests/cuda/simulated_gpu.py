"""CPU tensors that pass for a GPU's, so that the package's code for CUDA runs without one.

Inside ``with simulated_gpu():`` a tensor asked for on ``"cuda"`` reports that device and keeps its
rules: it mixes with no other device, has no `numpy()`, does little as uint16 or uint32, and its
waits obey `torch.cuda.set_sync_debug_mode`. Our kernels run in the emulator. Torch's operations
are still the CPU's, and nothing is asynchronous.

As a plugin, it runs every test's CUDA variant: ``pytest -p tests.cuda.simulated_gpu -m gpu``.
"""

import subprocess
import threading
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._functorch import vmap
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sparseloader import kernels
from sparseloader.kernels import cuda
from tests.cuda.emulator import emulate

CPU = torch.device("cpu")


def _names(text):
    return frozenset(text.split())


_WAITS = _names("""
    item tolist __bool__ __int__ __float__ __index__ nonzero argwhere masked_select equal allclose
    unique unique_consecutive bincount""")
#: All that is relied on for uint16 and uint32: metadata, views, allocation and copies.
_UNSIGNED = _names("""
    __len__ __getitem__ __reduce_ex__ __deepcopy__ view numel size dim stride element_size data_ptr
    untyped_storage is_contiguous contiguous is_floating_point is_complex detach clone copy_ empty
    empty_like tolist __repr__""")
_TRANSFORMS = _names("grad jvp vjp jacrev jacfwd")
_MAY_MIX = _names("copy_ __getitem__ __setitem__ _has_compatible_shallow_copy_type")


def _where(tensor):
    return vars(tensor).get("_simulated_device", CPU)


def _device(value):
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _placed(result, device):
    if device.type == "cuda":
        for tensor in _tensors(result):
            tensor._simulated_device = device
    return result


class _Rules(TorchFunctionMode):
    waits_raise = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        for kind in types:
            if not issubclass(kind, Tensor):  # a store, whose own code must keep the rules too
                with _Rules():
                    return kind.__torch_function__(function, types, args, kwargs)
        if name in ("__get__", "__set__"):
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return self._pinned(args[0] if vars(args[0]).get("_pinned") else args[0].clone())
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return self._pinned(function(*args, **kwargs))

        tensors = _tensors(args[0] if name == "__deepcopy__" else (args, kwargs))
        on_gpu = [tensor for tensor in tensors if _where(tensor) != CPU]
        device = _where(on_gpu[0]) if on_gpu else CPU
        if on_gpu:
            self._check(name, args, kwargs, tensors, on_gpu)
        if kwargs.get("device") is not None:
            source, device = device, _device(kwargs["device"])
            if name in ("tensor", "as_tensor") and source != device:
                self._wait("a copy between devices")
                args = (args[0].clone() if isinstance(args[0], Tensor) else args[0], *args[1:])
            kwargs["device"] = CPU if device.type == "cuda" else device
        if name in ("backward", "grad") and on_gpu:
            with self._in_backward(device):
                return _placed(function(*args, **kwargs), device)
        result = function(*args, **kwargs)
        return result if name == "copy_" else _placed(result, device)

    def _attribute(self, function, tensor, *value):
        name, device = function.__self__.__name__, _where(tensor)
        if value and name == "data":
            tensor._simulated_device = _where(value[0])
        if value or device == CPU:
            return function(tensor, *value)
        answers = {"device": device, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers else _placed(function(tensor), device)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source = _where(tensor)
        if name != "to":
            args = (args[0] if args else name,)
        elif args and isinstance(args[0], Tensor):
            args = (_where(args[0]), args[0].dtype)
        options = {"memory_format": kwargs.pop("memory_format", torch.preserve_format)}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device, dtype = source if device is None else _device(device), dtype or tensor.dtype
        if dtype != tensor.dtype and source != CPU:
            _refuse_unsigned("to", [tensor.dtype, dtype])
        pageable = source == CPU and not vars(tensor).get("_pinned")
        if source != device and CPU in (source, device) and (pageable or not non_blocking):
            self._wait("a copy between devices")
        real = CPU if device.type == "cuda" else device
        return _placed(tensor.to(real, dtype, copy=copy or source != device, **options), device)

    def _check(self, name, args, kwargs, tensors, on_gpu):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        devices = {_where(t) for t in tensors if _where(t) != CPU or t.ndim}
        index = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
        if len(devices) > 1:
            host_by_gpu = any(_where(t) != CPU for t in index) and _where(args[0]) == CPU
            stray_values = index and name == "__setitem__" and _tensors(args[2])
            stray_values = stray_values and args[2].ndim and _where(args[2]) != _where(args[0])
            if name not in _MAY_MIX or host_by_gpu or stray_values:
                raise RuntimeError(f"{name} expected all tensors to be on one device: {devices}")
            if not kwargs.get("non_blocking"):
                self._wait("a copy between devices")
        if name.endswith("_like") and kwargs.get("dtype"):
            _refuse_unsigned(name, [kwargs["dtype"]])
        elif name not in _UNSIGNED or index:
            _refuse_unsigned(name, [tensor.dtype for tensor in on_gpu])
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _WAITS or unsized or any(t.dtype == torch.bool for t in index):
            self._wait(name)

    def _wait(self, cause):
        if _Rules.waits_raise:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    @staticmethod
    def _pinned(tensor):
        tensor._pinned = True
        return tensor

    @staticmethod
    def _in_backward(device):
        """Autograd calls a custom function's `backward` outside the mode, with new tensors."""
        apply = BackwardCFunction.apply

        def apply_by_the_rules(context, *gradients):
            with _Rules():
                return apply(context, *_placed(gradients, device))

        return mock.patch.object(BackwardCFunction, "apply", apply_by_the_rules)


def _refuse_unsigned(name, dtypes):
    if torch.uint16 in dtypes or torch.uint32 in dtypes:
        raise NotImplementedError(f"{name} can't be relied on for uint16 or uint32 on CUDA")


def _keeping_the_device(owner, name):
    """Patches a function that makes one tensor of another, unseen by the mode."""
    function = getattr(owner, name)

    def wrapper(*args, **kwargs):
        sources = _tensors((args, kwargs))
        return _placed(function(*args, **kwargs), _where(sources[0]) if sources else CPU)

    return mock.patch.object(owner, name, wrapper)


def _only_real():
    """A stand-in that skips the test. Each is new, since torch keeps tables keyed by these."""

    class Skip:
        def __init__(self, *args, **kwargs):
            pytest.skip("needs a real GPU")

    return Skip


@contextmanager
def simulated_gpu():
    """Two GPUs, of which the first is current. Yields the emulator's list of launches."""
    backend_for, run = kernels.backend_for, threading.Thread.run

    def run_by_the_rules(thread):
        with _Rules():
            run(thread)

    def synchronize(device=None):
        _Rules()._wait("synchronize")

    def autocast(device_type, *args, enabled=True, real=torch.autocast, **kwargs):
        if device_type == "cuda" and enabled:
            pytest.skip("needs a real GPU")
        return real(device_type, *args, enabled=enabled, **kwargs)

    def check_output(command, real=subprocess.check_output, **options):
        if any(str(word).startswith("cuda:") for word in command):  # a child has no simulation
            pytest.skip("needs a real GPU")
        return real(command, **options)

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "device": nullcontext,
        "current_stream": lambda device=None: SimpleNamespace(synchronize=synchronize),
        "synchronize": synchronize,
        "set_sync_debug_mode": lambda mode: setattr(_Rules, "waits_raise", mode == "error"),
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda device=None: (1 << 32, 1 << 32),
        "get_device_name": lambda device=None: "simulated",
        "get_device_properties": lambda device=None: SimpleNamespace(
            name="simulated", major=9, minor=0, total_memory=1 << 32
        ),
        "reset_peak_memory_stats": lambda device=None: None,
        "set_device": _only_real(),
        "Stream": _only_real(),
        "CUDAGraph": _only_real(),
        "_sleep": _only_real(),
    }
    with ExitStack() as stack:
        launches = stack.enter_context(emulate("forward"))
        for patch in (
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0, create=True),
            mock.patch.object(torch, "autocast", autocast),
            mock.patch.object(subprocess, "check_output", check_output),
            mock.patch.object(threading.Thread, "run", run_by_the_rules),
            mock.patch.object(
                kernels,
                "backend_for",
                lambda device: cuda if device.type == "cuda" else backend_for(device),
            ),
            # These wrap tensors and call back into Python where the mode can't follow.
            mock.patch.object(torch.autograd, "gradcheck", _only_real()),
            mock.patch.object(torch, "compile", _only_real()),
            mock.patch.multiple(torch.func, **{name: _only_real() for name in _TRANSFORMS}),
            _keeping_the_device(Tensor, "as_subclass"),
            _keeping_the_device(torch.nn.Parameter, "__new__"),
            _keeping_the_device(vmap, "_add_batch_dim"),
            _keeping_the_device(vmap, "_remove_batch_dim"),
            _Rules(),
        ):
            stack.enter_context(patch)
        with suppress(ImportError):
            stack.enter_context(mock.patch("cupy.cuda.Device", _only_real()))
        yield launches


def pytest_load_initial_conftests(early_config):
    simulation = ExitStack()
    simulation.enter_context(simulated_gpu())
    early_config.add_cleanup(simulation.close)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cupy" in item.name:  # its arrays aren't simulated
        pytest.skip("needs a real GPU")
