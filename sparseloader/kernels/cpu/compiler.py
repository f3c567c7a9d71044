"""Turning a Python function over pointers into a cached, multi-threaded kernel.

A kernel is written like CUDA's: ``kernel(work, *arguments)`` runs on every thread, and each
claims its part with `claim(work, ...)`, so any one of them may end up doing it all.
Tensors arrive as pointers to their element type, ints as int64 and floats as float64. Pointers
are read from the tensors at each launch, because torch moves a tensor's memory when it shares it
with another process.

No private module of numba is imported anywhere. Its few undocumented names are looked up only while
a kernel compiles, and `problem` tries them all first, so a rename costs the CPU back end and never
an import.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numba.extending
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .intrinsics import Pointer, atomic_add, like, on_stack, stack_room
from .numbers import BFLOAT16, FLOAT16, ShortFloatPointer, inlined, read
from .threads import ENTRY, Entry, Threads

#: A kernel's argument. A dtype stands for an absent array: a null pointer of that type.
Argument = Tensor | torch.dtype | int | float


@inlined
def claim(work: Pointer, total: int, grain: int) -> tuple[int, int]:
    """The next range of at most `grain` items out of `total`; empty once all are taken."""
    first = min(atomic_add(work, grain), total)
    return first, min(first + grain, total)


def launch(kernel: Any, n_threads: int, *arguments: Argument) -> None:
    """Run `kernel` on `n_threads` threads. Tensors must be contiguous and on the CPU."""
    prepare(kernel, *arguments)(n_threads, *map(word, arguments))


def prepare(kernel: Any, *arguments: Argument) -> Callable[..., None]:
    """``run(n_threads, *words)``, for arguments of these types, each given as its `word`."""
    return _specialise(kernel, _kinds(arguments))[0]


def subroutine(kernel: Any, *arguments: Argument) -> int:
    """The address by which kernels `call` this one, with arguments of these types and no `work`.

    Code that is slow to compile is then compiled once, and not for every type of its callers.
    """
    return _specialise(kernel, _kinds(arguments))[1]


@intrinsic
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Run a `subroutine` on a tuple of pointers and integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = context.get_value_type(types.int64)
        block = stack_room(builder, word, len(arguments))
        for at, kind in enumerate(arguments):
            value = builder.extract_value(args[1], at)
            if isinstance(kind, types.CPointer):
                value = builder.ptrtoint(value, word)
            else:
                value = context.cast(builder, value, kind, types.int64)
            builder.store(value, builder.gep(block, [word(at)]))
        prototype = ir.FunctionType(ir.VoidType(), [block.type])
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), [block])

    return types.void(types.int64, arguments), emit


def _kinds(arguments: tuple[Argument, ...]) -> tuple[Any, ...]:
    return tuple(
        [a if isinstance(a, torch.dtype) else getattr(a, "dtype", type(a)) for a in arguments]
    )


def word(argument: Argument) -> int | float:
    """An argument as a kernel receives it."""
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return 0 if isinstance(argument, torch.dtype) else argument


def problem(device: torch.device) -> str | None:
    """Why this numba can't build the kernels; None if it can."""
    try:
        prepare(_rehearsal, torch.float16, torch.float32)
    except Exception as error:  # numba wraps what goes wrong in types of its own
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"numba {numba.__version__} can't compile the kernels ({cause})."
    return None


@inlined
def _rehearsal(work: Pointer, half: Pointer, out: Pointer) -> None:
    room = on_stack(out, 1)
    room[0] = like(out, read(half, claim(work, 1, 1)[0]))
    out[0] = room[0]


# The block that threads share: the arguments, then the work counter on a cache line of its own.
_PADDING = 8


def _entry(block: Any) -> None:
    # `_compile` gives each copy of this function its own `kernel` and `unpack`.
    kernel(*unpack(block))  # type: ignore[name-defined]  # noqa: F821


@cache
def _specialise(kernel: Any, kinds: tuple[Any, ...]) -> tuple[Callable[..., None], int]:
    _register_short_floats()
    members = [_numba_type(kind) for kind in kinds]
    packed = types.Tuple([types.CPointer(types.int64), *members])

    @intrinsic
    def unpack(typing: Any, block: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def slot(at: int, member: Any) -> Any:
                pointer = builder.gep(args[0], [context.get_constant(types.int64, at)])
                return builder.bitcast(pointer, context.get_value_type(member).as_pointer())

            values = [builder.load(slot(at, member)) for at, member in enumerate(members)]
            work = slot(len(members) + _PADDING, types.int64)
            return context.make_tuple(builder, packed, [work, *values])

        return packed(block), emit

    compiled = _compile(kernel, unpack, str(members))
    layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
    block_type = ctypes.c_int64 * (len(kinds) + 2 * _PADDING)
    function = compiled.address
    alone = Entry(function)

    # `_owner` keeps the machine code alive.
    def run(n_threads: int, *words: int | float, _owner: object = compiled) -> None:
        block = block_type()
        layout.pack_into(block, 0, *words)
        if n_threads == 1:
            alone(block)
        else:
            _threads.run(function, ctypes.addressof(block), n_threads)

    return run, function


@cache
def _register_short_floats() -> None:
    numba.extending.register_model(ShortFloatPointer)(numba.extending.models.PointerModel)


@inlined
def _as_it_is(block: Pointer) -> tuple[Pointer]:
    return (block,)


@cache
def _compile(kernel: Any, unpack: Any = _as_it_is, variant: str = "") -> Any:
    """The C function ``kernel(*unpack(block))``, from numba's disk cache if it is there."""
    # numba keys its cache by the function's name and its own file's age. A name for each
    # specialisation and version of the sources means that nothing stale is ever loaded, and that
    # processes compiling different types at once can't overwrite each other's files.
    source = kernel.py_func
    identity = f"{source.__module__}{variant}{_source_digest(source.__module__)}"
    name = f"{source.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    namespace = {"__name__": __name__, "kernel": kernel, "unpack": unpack}
    function = FunctionType(_entry.__code__, namespace, name)
    function.__qualname__ = name
    # numba tries NUMBA_CACHE_DIR, the package's __pycache__ and the user's cache folder.
    cached = numba.cfunc(ENTRY, cache=True, error_model="numpy")
    with suppress(Exception):  # reading a damaged file can raise anything
        return cached(function)
    try:
        numba.njit(cache=True)(function).recompile()  # empties the cache of this one name
        return cached(function)
    except (RuntimeError, OSError):
        compiled = numba.cfunc(ENTRY, error_model="numpy")(function)
        _warn_uncached()
        return compiled


_threads = Threads(_compile)


@cache
def _warn_uncached() -> None:
    warnings.warn(
        "sparseloader can't write its compiled kernels to disk, so each process compiles them "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )


@cache
def _source_digest(module: str) -> str:
    """A hash of a module's source and of every module of this package that it draws on."""
    package = __name__.partition(".")[0]
    modules, waiting = {module, __name__}, [module]
    while waiting:
        for value in vars(sys.modules[waiting.pop()]).values():
            home = getattr(value, "__module__", None)
            if isinstance(home, str) and home.startswith(f"{package}.") and home not in modules:
                modules.add(home)
                waiting.append(home)
    sources = (Path(str(sys.modules[name].__file__)).read_bytes() for name in sorted(modules))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _numba_type(kind: Any) -> Any:
    special = {
        int: types.int64,
        float: types.float64,
        torch.float16: FLOAT16,
        torch.bfloat16: BFLOAT16,
    }
    if kind in special:
        return special[kind]
    if not isinstance(kind, torch.dtype):
        raise TypeError(f"a kernel takes tensors, ints and floats, not {kind}")
    return types.CPointer(getattr(types, str(kind).removeprefix("torch.")))
