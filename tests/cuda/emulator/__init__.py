"""Runs the shipped `.cu` files on the CPU, under the shipped launchers.

Inside ``with emulate(mode):`` the CUDA back end works on CPU tensors, and every store uses it.
Each kernel is built with g++ when a launcher first asks for it.
"""

import ctypes
import re
import weakref
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import torch

from sparseloader import kernels
from sparseloader.kernels import cuda
from sparseloader.kernels.cuda import runtime
from sparseloader.kernels.parts import FLAGS, TABLE_FIELDS

from .programs import SANITIZERS, KernelFault, Library, Sanitized

__all__ = ["ORDERS", "SANITIZERS", "KernelFault", "emulate", "library"]

#: The order in which blocks run, and threads between one wait and the next.
ORDERS = {"forward": 0, "reverse": 1, "shuffled": 20}

library = cache(Library)


@contextmanager
def emulate(mode, edit=None, queue=None):
    """Yields a list that gains `(kernel's name, blocks)` at each launch.

    `mode` is one of `ORDERS` or `SANITIZERS`. ``edit(file, source)`` returns a changed copy of a
    kernel's source, to plant a fault. ``queue(device, name, reads, writes, run)`` takes over each
    launch, with a (storage, start, stop) for each pointer; those to const are the reads.
    """
    launches, tensors = [], _Tensors()
    order = ORDERS.get(mode, ORDERS["shuffled"])

    @cache
    def load(file, name, device):
        source = runtime.source(file) if edit is None else edit(file, runtime.source(file))
        program = library(source, name) if mode in ORDERS else Sanitized(source, name, mode)
        stack.callback(program.close)
        kinds = _parameter_types(source, name)
        is_const = [kind[0] == "const" for kind in kinds]
        # A table of parts holds the addresses of further tensors, which the kernel reads.
        table = next((k for k, kind in enumerate(kinds) if "Source*" in kind), None)

        def launch(blocks, shared_bytes, arguments):
            assert len(arguments) == len(program.signature), f"{name} got {arguments}"
            assert all(type(argument) is int for argument in arguments), arguments
            sizes = [
                tensors.bytes_at(argument) if kind == "p" and argument else 0
                for kind, argument in zip(program.signature, arguments, strict=True)
            ]
            launches.append((name, blocks))
            shape = (blocks, runtime.THREADS, shared_bytes, order)
            named = [] if table is None else tensors.named_in(arguments[table])
            further = [(table, at, address, tensors.bytes_at(address)) for at, address in named]
            run = partial(program.launch, shape, arguments, sizes, further)
            if queue is None:
                return run()
            reads, writes = [tensors.span_at(address) for _, address in named], []
            for address, size, const in zip(arguments, sizes, is_const, strict=True):
                if size:
                    (reads if const else writes).append(tensors.span_at(address))
            queue(device, name, reads, writes, run)

        return launch

    def data_ptr(tensor):
        return tensors.note(tensor)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(runtime, "load", load))
        stack.enter_context(mock.patch.object(runtime, "prepared", tuple))
        stack.enter_context(mock.patch.object(kernels, "backend_for", return_value=cuda))
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", data_ptr))
        yield launches


def _parameter_types(source, name):
    """The words of each of a kernel's parameters."""
    source = re.sub(r"//.*", "", source)
    parameters = re.search(rf"__global__[^{{;]*\b{name.partition('<')[0]}\(([^)]*)\)", source)[1]
    return [text.split() for text in re.sub("<.*?>", "", parameters).split(",")]


class _Tensors:
    """The tensors whose addresses were taken. They aren't kept alive: that is a launcher's job."""

    def __init__(self):
        self._noted = {}

    def note(self, tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        self._noted[address] = tensor.nbytes, weakref.ref(tensor.untyped_storage())
        return address

    def bytes_at(self, address):
        if address not in self._noted:
            raise KernelFault(f"the pointer {address:#x} is no tensor's data_ptr()")
        size, storage = self._noted[address]
        if storage() is None:
            raise KernelFault(f"the pointer {address:#x} is to a tensor that has been freed")
        return size

    def named_in(self, table):
        """The addresses in a table of parts, each with its place among the table's words."""
        words = (ctypes.c_int64 * (self.bytes_at(table) // 8)).from_address(table)
        return [(at, word) for at, word in enumerate(words) if word and at % TABLE_FIELDS < FLAGS]

    def span_at(self, address):
        size, storage = self._noted[address]
        start = address - storage().data_ptr()
        return storage(), start, start + size
