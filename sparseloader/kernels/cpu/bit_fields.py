"""Reading the packed layout's bit fields, a block at a time, in target-neutral LLVM vectors."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import int64, types, uint64
from numba.extending import intrinsic

from ..packed import BLOCK
from .intrinsics import Pointer, advance, item_size
from .numbers import inlined

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _vector(bits: int, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), lanes)


def _splat(builder: Any, scalar: Any, kind: ir.VectorType) -> Any:
    """An int64, cut to the element type of `kind`, in every lane."""
    first = builder.insert_element(kind(None), builder.trunc(scalar, kind.element), _I32(0))
    return builder.shuffle_vector(first, first, _vector(32, kind.count)(None))


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


@intrinsic
def _spread(typing: Any, target: Any, source: Any, width: Any) -> Any:
    """`read_fields` of a full block, for widths of at most 16 bits. It may read two words more.

    Each 64-bit lane is loaded with as many fields as it will end up holding. Every step then
    moves the upper half of a lane's fields to the lane's upper half, and halves the lanes. All
    lanes shift alike, which even SSE2 and NEON do in one instruction.
    """
    final_bits = min(16, target.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin, width = args[0], builder.bitcast(args[1], _I8.as_pointer()), args[2]
        bits, held = 64, 64 // final_bits
        lanes = _vector(bits, BLOCK // held)(None)
        for lane in range(BLOCK // held):
            bit = builder.mul(width, _I64(lane * held))
            chunk = _load(builder, builder.gep(origin, [builder.lshr(bit, _I64(3))]), _I64)
            chunk = builder.lshr(chunk, builder.and_(bit, _I64(7)))
            lanes = builder.insert_element(lanes, chunk, _I32(lane))
        while held > 1:
            kind, bits, held = lanes.type, bits // 2, held // 2
            half = builder.mul(width, _I64(held))
            mask = _splat(builder, builder.sub(builder.shl(_I64(1), half), _I64(1)), kind)
            upper = builder.and_(builder.lshr(lanes, _splat(builder, half, kind)), mask)
            lanes = builder.or_(builder.and_(lanes, mask), builder.shl(upper, kind(bits)))
            lanes = builder.bitcast(lanes, _vector(bits, BLOCK // held))
        kind = _vector(target.dtype.bitwidth, BLOCK)
        _store(builder, builder.add(builder.zext(lanes, kind), kind(1)), to)

    return types.void(target, source, types.int64), emit


@intrinsic
def accumulate(typing: Any, block: Any, start: Any) -> Any:
    """Replace a block by `start` plus its running sums, in its own type. Returns the last."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = _vector(block.dtype.bitwidth, BLOCK)
        sums = _load(builder, args[0], kind)
        for step in (1, 2, 4, 8, 16):
            earlier = _vector(32, BLOCK)([BLOCK + lane - step for lane in range(BLOCK)])
            sums = builder.add(sums, builder.shuffle_vector(kind(None), sums, earlier))
        _store(builder, builder.add(sums, _splat(builder, args[1], kind)), args[0])
        total = builder.extract_element(sums, _I32(BLOCK - 1))
        return builder.add(args[1], builder.zext(total, _I64))

    return types.int64(block, types.int64), emit


@intrinsic
def cast_like(typing: Any, model: Any, pointer: Any) -> Any:
    """`pointer` under the type of the pointer `model`."""
    return model(model, pointer), lambda _, builder, __, args: builder.bitcast(
        args[1], args[0].type
    )


@intrinsic
def bit_length(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(_I64(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.uint64), emit


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@inlined
def words_for(count: int, width: int) -> int:
    """The words that `count` fields take."""
    return (count * width + 31) >> 5


@inlined
def header_words(length: int) -> int:
    """The words that the widths of a row with `length` entries take."""
    return (length + 2 * BLOCK - 1) // (2 * BLOCK)


@inlined
def widths_of(header: Pointer, block: int) -> tuple[int, int]:
    """A block's widths: of its gaps, and of its values."""
    both = int64(header[block >> 1]) >> (16 * (block & 1))
    return both & 0xFF, (both >> 8) & 0xFF


@inlined
def read_fields(
    target: Pointer, words: Pointer, at: int, n_words: int, count: int, width: int
) -> None:
    """Write one more than each of the `count` fields at word `at` to `target`.

    `target` has room for a block, and what follows the `count` is arbitrary. `width` fits the
    target's type. Nothing past `n_words` is read.
    """
    source = advance(words, at)
    if width <= min(16, 8 * item_size(target)) and at + width + 2 <= n_words:
        _spread(target, source, width)
    else:
        for k in range(count):
            field = uint64(0)
            if width:
                bit = k * width
                low, high = uint64(source[bit >> 5]), uint64(source[(bit + width - 1) >> 5])
                field = (low | high << uint64(32)) >> uint64(bit & 31)
                field &= ~uint64(0) >> uint64(64 - width)
            target[k] = field + uint64(1)
