"""What the CPU kernels need from LLVM and numba doesn't offer. All of it is target-neutral.

Code is built with llvmlite itself. numba's helpers for that are private, and may be renamed.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

#: In a kernel, the address of an array's first element. It is indexed as the array would be.
Pointer: TypeAlias = Any

#: Bytes in a cache line.
LINE = 64

_BIT, _I32, _I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()
_LINE_VECTOR = ir.VectorType(_I64, LINE // 8)


def stack_room(builder: Any, kind: Any, count: int = 1) -> Any:
    """Room for values of an LLVM type, set aside once a call even if it is asked for in a loop."""
    with builder.goto_entry_block():
        return builder.alloca(kind, count)


def _call_llvm(builder: Any, name: str, *arguments: Any) -> None:
    prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.module.declare_intrinsic(name, fnty=prototype), arguments)


@intrinsic
def address(typing: Any, pointer: Any) -> Any:
    """A pointer as an integer; 0 for an absent array."""
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], _I64)


@intrinsic
def advance(typing: Any, pointer: Any, count: Any) -> Any:
    """``pointer + count``, in elements."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], args[1:]
    )


@intrinsic
def item_size(typing: Any, pointer: Any) -> Any:
    size = pointer.dtype.bitwidth // 8
    return types.int64(pointer), lambda *_: _I64(size)


@intrinsic
def like(typing: Any, pointer: Any, value: Any) -> Any:
    """`value` converted to the type that `pointer` points to."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[1], signature.args[1], pointer.dtype)

    return pointer.dtype(pointer, types.unliteral(value)), emit


@intrinsic
def reinterpret(typing: Any, value: Any, target: Any) -> Any:
    """The bits of a number under another type of the same width."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return target.instance_type(value, target), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, pointer: Any, count: Any) -> Any:
    """Room for a constant `count` of elements like `pointer`'s, aligned to a cache line."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = stack_room(builder, context.get_data_type(pointer.dtype), count.literal_value)
        room.align = LINE
        return room

    return pointer(pointer, count), emit


@intrinsic
def atomic_add(typing: Any, pointer: Any, amount: Any) -> Any:
    """Add to an int64, and return what it held. Like the next two, it orders all memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "seq_cst")

    return types.int64(pointer, types.int64), emit


@intrinsic
def atomic_read(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.load_atomic(
        args[0], "seq_cst", 8
    )


@intrinsic
def atomic_swap(typing: Any, pointer: Any, expected: Any, new: Any) -> Any:
    """Store `new` in an int64 if it holds `expected`, and return whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@intrinsic
def call_address(typing: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at an address. It may take up to three integers or pointers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [_I64] * 3)
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.bitcast(args[0], _BYTES)
        _call_llvm(builder, "llvm.prefetch.p0", line, _I32(0), _I32(2), _I32(1))

    return types.void(pointer), emit


@intrinsic
def stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy one aligned cache line past the cache, and zero the source. Needs a `fence` later."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (builder.bitcast(arg, _LINE_VECTOR.as_pointer()) for arg in args)
        store = builder.store(builder.load(origin, align=LINE), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        builder.store(_LINE_VECTOR(None), origin, align=LINE)

    return types.void(target, source), emit


@intrinsic
def fence(typing: Any) -> Any:
    """Make this thread's streamed stores visible to the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # LLVM's own fence may become a locked instruction, which isn't promised to order them.
        if builder.module.triple.startswith("x86_64"):
            _call_llvm(builder, "llvm.x86.sse.sfence")
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """C's memcpy."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, _I64])
        to, origin = (builder.bitcast(arg, _BYTES) for arg in args[:2])
        builder.call(memcpy, [to, origin, args[2], _BIT(0)])

    return types.void(target, source, types.int64), emit


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit of a non-zero uint64."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(args[0], _BIT(1))


@intrinsic
def in_range(typing: Any, numbers: Any, low: Any, high: Any) -> Any:
    """A uint64 whose bit `k` says whether ``low <= numbers[k] <= high``, for signed integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(args[1].type, 64)

        def spread(number: Any) -> Any:
            first = builder.insert_element(vector(ir.Undefined), number, _I32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_I32, 64)(None))

        loaded = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=1)
        above = builder.icmp_signed(">=", loaded, spread(args[1]))
        below = builder.icmp_signed("<=", loaded, spread(args[2]))
        return builder.bitcast(builder.and_(above, below), _I64)

    return types.uint64(numbers, numbers.dtype, numbers.dtype), emit


@intrinsic(prefer_literal=True)
def all_below(typing: Any, numbers: Any, limit: Any) -> Any:
    """Whether eight integers are all from 0 up to a constant `limit`, which is a power of two."""
    if not isinstance(limit, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width = numbers.dtype.bitwidth
        eight = ir.IntType(8 * width)
        high_bits = sum(((1 << width) - limit.literal_value) << width * k for k in range(8))
        loaded = builder.load(builder.bitcast(args[0], eight.as_pointer()), align=1)
        return builder.icmp_unsigned("==", builder.and_(loaded, eight(high_bits)), eight(0))

    return types.boolean(numbers, limit), emit


@intrinsic
def affine_eight(typing: Any, values: Any, indices: Any, table: Any) -> Any:
    """``values[k] = clip(values[k] * a + b, lo, hi)`` for eight entries. NaN stays NaN.

    Each entry's ``a, b, lo, hi`` come from row ``indices[k]`` of `table` in one load, and are
    then transposed in registers. Left to itself, LLVM would load all 32 numbers one by one.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def shuffle(one: Any, other: Any, picks: Any) -> Any:
            return builder.shuffle_vector(one, other, ir.VectorType(_I32, len(picks))(list(picks)))

        real = context.get_value_type(values.dtype)
        rows = []
        for k in range(8):
            column = builder.zext(builder.load(builder.gep(args[1], [_I64(k)])), _I64)
            start = builder.bitcast(args[2], ir.VectorType(real, 4).as_pointer())
            rows.append(builder.load(builder.gep(start, [column]), align=1))
        # Entries k and k + 4 share a vector, so that no later shuffle crosses its two halves.
        w, x, y, z = (shuffle(rows[k], rows[k + 4], range(8)) for k in range(4))
        a, b, lo, hi = (
            shuffle(shuffle(w, x, woven), shuffle(y, z, woven), paired)
            for woven in ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))
            for paired in ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15))
        )
        target = builder.bitcast(args[0], a.type.as_pointer())
        y = builder.fadd(builder.fmul(builder.load(target, align=1), a), b)
        y = builder.select(builder.fcmp_ordered("<", y, lo), lo, y)
        builder.store(builder.select(builder.fcmp_ordered(">", y, hi), hi, y), target, align=1)

    return types.void(values, indices, table), emit
