"""Real CuPy and NVRTC under the shipped launchers, on a stand-in for NVIDIA's driver.

`install()` changes its process for good, and must come before CuPy is imported.
"""

import ctypes
import os
import re
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from sparseloader import kernels
from sparseloader.kernels import cuda
from sparseloader.kernels.cuda import runtime
from tests.cuda import exercises
from tests.cuda.emulator import ORDERS, library
from tests.cuda.toolchain import BUILD, build

#: CPU tensors, whose device has no index, stand for tensors on this GPU. GPU 0 is another.
HOME = 1
_RUNTIME = ("getDevice", "setDevice", "getDeviceCount", "deviceGetAttribute", "_ensure_context")
_ON_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.c_int)
_ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_long,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_long,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_longlong)),
)


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    shared_bytes: int
    stream: int


class Driver:
    def __init__(self):
        source = Path(__file__).with_name("libcuda.cpp").read_text()
        self.library = ctypes.CDLL(build(source, "-O2", "-shared", "-Wl,-soname,libcuda.so.1"))
        self.device = ctypes.c_int.in_dll(self.library, "current_device")
        self.device.value = HOME
        self.count = ctypes.c_long.in_dll(self.library, "n_launches")
        #: The handle of torch's current stream on `HOME`.
        self.stream = 0
        self.launches = []
        self._functions = []
        self._hooks = {}
        self._hook("on_function", _ON_FUNCTION(self._on_function))
        self._hook("on_launch", _ON_LAUNCH(self._on_launch))

    def stop_running_kernels(self):
        self._hook("on_launch", None)

    @contextmanager
    def guard(self, index):
        before, self.device.value = self.device.value, HOME if index is None else index
        try:
            yield
        finally:
            self.device.value = before

    def _hook(self, name, callback):
        self._hooks[name] = callback
        pointer = ctypes.cast(callback, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(self.library, name).value = pointer.value

    def _on_function(self, declaration, device):
        self._functions.append((declaration.decode(), device))
        return len(self._functions)

    def _on_launch(self, function, device, shape, stream, parameters):
        try:
            declaration, loaded_on = self._functions[function - 1]
            assert device == loaded_on == HOME, f"loaded on GPU {loaded_on}, launched on {device}"
            kernel, program = _program(declaration)
            blocks, threads, shared_bytes = shape[:3]
            self.launches.append(Launch(kernel, blocks, shared_bytes, stream))
            arguments = [parameters[k][0] for k in range(len(program.signature))]
            program.launch((blocks, threads, shared_bytes, ORDERS["shuffled"]), arguments)
        except Exception:  # it can't pass through C, so CuPy gets an error code to raise
            traceback.print_exc()
            return 1
        return 0


@cache
def _program(declaration):
    name = declaration.removeprefix("void ").partition("(")[0]
    kernel = name.partition("<")[0]
    sources = map(runtime.source, exercises.FILES)
    (source,) = (text for text in sources if re.search(rf"__global__[^;{{]*\s{kernel}\(", text))
    return kernel, library(source, name)


@cache
def install():
    assert "cupy" not in sys.modules
    os.environ["CUPY_CACHE_DIR"] = str(BUILD / "cupy")
    driver = Driver()

    from cupy_backends.cuda.api import runtime as cupy_runtime

    set_pointer = ctypes.pythonapi.PyCapsule_SetPointer
    set_pointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
    for name in _RUNTIME:
        set_pointer(cupy_runtime.__pyx_capi__[name], getattr(driver.library, name))
    cupy_runtime.getDevice = lambda: driver.device.value

    torch.cuda.device = driver.guard
    torch.cuda.current_device = lambda: None if driver.device.value == HOME else 0
    torch._C._cuda_getCurrentRawStream = lambda index: driver.stream
    kernels.backend_for = lambda device: cuda
    return driver
