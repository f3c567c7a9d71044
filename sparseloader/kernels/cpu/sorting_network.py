"""A bitonic sort of uint32, sixteen at a time and with no branch on the data.

The items are `n` vectors of 16 lanes, and sorted place `p` is lane ``p // n`` of vector ``p % n``.
With the lane as the high digit, all but ten stages are a plain minimum and maximum of two whole
vectors, and three of those stages are done for each trip through memory.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .intrinsics import LINE, Pointer, advance
from .numbers import inlined

LANES = 16

_VECTOR = ir.VectorType(ir.IntType(32), LANES)


def _ordered(builder: Any, one: Any, other: Any) -> tuple[Any, Any]:
    is_less = builder.icmp_unsigned("<", one, other)
    return builder.select(is_less, one, other), builder.select(is_less, other, one)


@intrinsic(prefer_literal=True)
def _butterfly(typing: Any, items: Any, stride: Any, stages: Any) -> Any:
    """Merge ``2**stages`` vectors that lie `stride` vectors apart. If negative, merge downward."""
    if not isinstance(stages, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, size = builder.bitcast(args[0], _VECTOR.as_pointer()), 1 << stages.literal_value
        places = [builder.gep(first, [builder.mul(args[1], args[1].type(k))]) for k in range(size)]
        vectors = [builder.load(place, align=LINE) for place in places]
        for apart in (size >> stage for stage in range(1, stages.literal_value + 1)):
            for k in (k for k in range(size) if not k & apart):
                vectors[k], vectors[k + apart] = _ordered(builder, vectors[k], vectors[k + apart])
        for vector, place in zip(vectors, places, strict=True):
            builder.store(vector, place, align=LINE)

    return types.void(items, types.int64, stages), emit


@intrinsic(prefer_literal=True)
def _merge_lanes(typing: Any, items: Any, group: Any) -> Any:
    """The stages within one vector that merge each `group` lanes.

    Every other group must end up descending. Its items are complemented instead, until the next
    merge, so that all stages can ascend.
    """
    if not isinstance(group, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size, place = group.literal_value, builder.bitcast(args[0], _VECTOR.as_pointer())
        flips = [-(bool(lane & size) ^ bool(lane & size // 2)) for lane in range(LANES)]
        vector = builder.xor(builder.load(place, align=LINE), _VECTOR(flips))
        for apart in (apart for apart in (8, 4, 2, 1) if apart < size):
            partners = _VECTOR([lane ^ apart for lane in range(LANES)])
            low, high = _ordered(builder, vector, builder.shuffle_vector(vector, vector, partners))
            picks = [lane + LANES * bool(lane & apart) for lane in range(LANES)]
            vector = builder.shuffle_vector(low, high, _VECTOR(picks))
        builder.store(vector, place, align=LINE)

    return types.void(items, group), emit


@inlined
def _merge_vectors(items: Pointer, n: int, size: int) -> None:
    """Merge each `size` vectors, alternately upward and downward."""
    span = size
    while span > 1:
        stride = max(span >> 3, 1)
        for start in range(0, n, span):
            first, step = (start + span - stride, -stride) if start & size else (start, stride)
            if span >= 8:
                for k in range(first, first + stride):
                    _butterfly(advance(items, k * LANES), step, 3)
            elif span == 4:
                _butterfly(advance(items, first * LANES), step, 2)
            else:
                _butterfly(advance(items, first * LANES), step, 1)
        span = stride


@inlined
def sort_vectors(items: Pointer, n: int) -> None:
    """Sort `n` vectors, a power of two, that start on a cache line."""
    for k in range(n):  # before any order is made, since this complements the odd lanes
        _merge_lanes(advance(items, k * LANES), 1)
    size = 2
    while size <= LANES * n:
        for k in range(n if size > n else 0):
            if size == 2 * n:
                _merge_lanes(advance(items, k * LANES), 2)
            elif size == 4 * n:
                _merge_lanes(advance(items, k * LANES), 4)
            elif size == 8 * n:
                _merge_lanes(advance(items, k * LANES), 8)
            else:
                _merge_lanes(advance(items, k * LANES), 16)
        _merge_vectors(items, n, min(size, n))
        size *= 2
