"""CPU tensors that pass for a GPU's, so that the package's code for CUDA runs without one.

Inside ``with simulated_gpu():`` a tensor asked for on ``"cuda"`` reports that device and keeps its
rules: it mixes with no other device, has no `numpy()`, does little as uint16 or uint32, and its
waits obey `torch.cuda.set_sync_debug_mode`. Our kernels run in the emulator, and torch's operations
are still the CPU's. These raise `StreamFault`, at the latest when the block ends:

- using memory on two streams, one of which writes it, with no event or wait between;
- freeing memory that another stream may be using, without `record_stream`;
- overwriting pinned memory before its copy is known to be done;
- calling CUDA from another thread, or waiting or pinning on any, while a graph is captured.

``with measure() as cost:`` lists what a block asks of the GPU.

As a plugin, ``pytest -p tests.cuda.simulated_gpu``, it runs the `gpu` tests where there is no GPU.
"""

import subprocess
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import filterfalse
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._functorch import vmap

from sparseloader import kernels
from sparseloader.kernels import backend_for, cuda
from tests.cuda.emulator import emulate

from . import streams
from .streams import StreamFault, measure, state
from .tensors import Rules, keeping_the_device, record_stream

__all__ = ["StreamFault", "measure", "simulated_gpu"]

_TRANSFORMS = ("grad", "jvp", "vjp", "jacrev", "jacfwd")
#: The `gpu` tests that ``--quick-simulation`` leaves out, by a part of their names.
_NOT_QUICK = (
    "portable",  # the back end, whose code is the same on a CPU
    "tests/io/",  # reading files is the host's work
    "tests/folder/",
    "tests/ops/test_scanpy.py",  # large matrices, at which the emulator is slow
    "tests/store/test_peak_memory.py",
    "test_random_chains",
    ", packed-cuda",  # a fetched tier and the packed layout together; each runs alone
    "test_other_suites",  # benchmarks that gpu_check.py doesn't run
    "tests/ops/test_bench.py",
)


def _only_real():
    """A stand-in that skips the test. Each is new, since torch keeps tables keyed by these."""

    class Skip:
        def __init__(self, *args, **kwargs):
            pytest.skip("needs a real GPU")

    return Skip


@contextmanager
def simulated_gpu():
    """Two GPUs, of which the first is current. Yields the emulator's list of launches."""
    run = threading.Thread.run

    def run_by_the_rules(thread):
        with Rules():
            run(thread)

    def raw_stream(index):
        return streams.current_stream(index).cuda_stream

    def autocast(device_type, *args, enabled=True, real=torch.autocast, **kwargs):
        if device_type == "cuda" and enabled:
            pytest.skip("needs a real GPU")
        return real(device_type, *args, enabled=enabled, **kwargs)

    def check_output(command, real=subprocess.check_output, **options):
        if any(str(word).startswith("cuda:") for word in command):  # a child has no simulation
            pytest.skip("needs a real GPU")
        return real(command, **options)

    def submit(pool, function, *arguments, real=ProcessPoolExecutor.submit):
        if any(isinstance(item, torch.device) and item.type == "cuda" for item in arguments):
            pytest.skip("needs a real GPU")
        return real(pool, function, *arguments)

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: state.thread.device,
        "device": streams.device_guard,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "_sleep": lambda cycles: streams.queue("operation", "_sleep", None),
        "set_sync_debug_mode": lambda mode: setattr(state, "waits_raise", mode == "error"),
        "CUDAGraph": streams.CUDAGraph,
        "graph": streams.graph,
        "is_current_stream_capturing": streams.is_capturing,
        "memory_allocated": lambda device=None: state.allocated,
        "memory_reserved": lambda device=None: state.allocated,
        "max_memory_allocated": lambda device=None: state.peak,
        "mem_get_info": lambda device=None: (1 << 32, 1 << 32),
        "get_device_name": lambda device=None: "simulated",
        "get_device_properties": lambda device=None: SimpleNamespace(
            name="simulated", major=9, minor=0, total_memory=1 << 32
        ),
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.allocated),
        "set_device": _only_real(),
    }
    with ExitStack() as stack:
        launches = stack.enter_context(emulate("forward", queue=streams.launch))
        stack.callback(streams.settle)
        stack.callback(backend_for.cache_clear)
        backend_for.cache_clear()
        for patch in (
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", raw_stream, create=True),
            mock.patch.object(Tensor, "record_stream", record_stream),
            mock.patch.object(torch, "autocast", autocast),
            mock.patch.object(subprocess, "check_output", check_output),
            mock.patch.object(ProcessPoolExecutor, "submit", submit),
            mock.patch.object(threading.Thread, "run", run_by_the_rules),
            mock.patch.object(kernels, "backend_for", backend_for),  # which `emulate` replaces
            mock.patch.object(cuda, "problem", return_value=None),
            # These wrap tensors and call back into Python where the mode can't follow.
            mock.patch.object(torch.autograd, "gradcheck", _only_real()),
            mock.patch.object(torch, "compile", _only_real()),
            mock.patch.multiple(torch.func, **{name: _only_real() for name in _TRANSFORMS}),
            keeping_the_device(Tensor, "as_subclass"),
            keeping_the_device(torch.nn.Parameter, "__new__"),
            keeping_the_device(vmap, "_add_batch_dim"),
            keeping_the_device(vmap, "_remove_batch_dim"),
            Rules(),
        ):
            stack.enter_context(patch)
        with suppress(ImportError):
            stack.enter_context(mock.patch("cupy.cuda.Device", _only_real()))
        yield launches


def pytest_addoption(parser):
    parser.addoption(
        "--quick-simulation",
        action="store_true",
        help="leave out the gpu tests that are slow on the simulation and show little there",
    )


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return item.get_closest_marker("gpu") and any(part in item.nodeid for part in _NOT_QUICK)

    if config.getoption("--quick-simulation") and not torch.cuda.is_available():
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = filterfalse(is_left_out, items)


@pytest.fixture(autouse=True)
def _simulation(request):
    is_needed = request.node.get_closest_marker("gpu") and not torch.cuda.is_available()
    if is_needed and "cupy" in request.node.name:  # its arrays aren't simulated
        pytest.skip("needs a real GPU")
    with simulated_gpu() if is_needed else nullcontext():
        yield
