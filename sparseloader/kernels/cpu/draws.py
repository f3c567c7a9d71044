"""The draws of kernels/draws.py, inside a kernel. Each step is cut to 32 bits, or numba would
widen it and halve the lanes of a vector."""

from __future__ import annotations

from typing import Any

from numba import uint32, uint64

from ..draws import GOLDEN, MIX_FIRST, MIX_SECOND, SPLIT_FIRST, SPLIT_SECOND
from .numbers import inlined


@inlined
def row_key(key: int, row: int, purpose: int) -> Any:
    z = uint64(16 * row + purpose) * uint64(GOLDEN) + uint64(key)
    z = (z ^ z >> uint64(30)) * uint64(SPLIT_FIRST)
    z = (z ^ z >> uint64(27)) * uint64(SPLIT_SECOND)
    return z ^ z >> uint64(31)


@inlined
def draw(key: Any, counter: int) -> Any:
    """A uint32, from a `row_key`."""
    return _mix(uint32(_mix(uint32(uint32(counter) ^ uint32(key))) + uint32(key >> uint64(32))))


@inlined
def _mix(x: Any) -> Any:
    x = uint32(uint32(x ^ x >> uint32(16)) * uint32(MIX_FIRST))
    x = uint32(uint32(x ^ x >> uint32(15)) * uint32(MIX_SECOND))
    return uint32(x ^ x >> uint32(16))
