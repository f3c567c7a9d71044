"""Reading, writing and `log1p` for every element type, in forms that LLVM vectorises.

numba has no 16-bit floats, so they are uint16 behind pointer types of their own.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float32, from_dtype, int32, njit, types, uint16, uint32
from numba.extending import overload

from .intrinsics import Pointer, like, reinterpret

#: Compiles a function that kernels call. Division follows IEEE, and so doesn't branch.
inlined = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)


class ShortFloatPointer(types.CPointer):
    def __init__(self, encoding: str) -> None:
        super().__init__(types.uint16)
        self.name = f"{encoding}*"

    @property
    def key(self) -> str:
        return self.name


FLOAT16 = ShortFloatPointer("float16")
BFLOAT16 = ShortFloatPointer("bfloat16")


@inlined
def _from_float16(half: Any) -> Any:
    magnitude = uint32(half & 0x7FFF)
    if magnitude < 0x0400:
        bits = reinterpret(float32(int32(magnitude)) * float32(2.0**-24), uint32)
    else:
        bits = uint32((magnitude << 13) + (0x7000_0000 if magnitude >= 0x7C00 else 0x3800_0000))
    return reinterpret(uint32(bits | uint32(half & 0x8000) << 16), float32)


@inlined
def _to_float16(value: Any) -> Any:
    bits = reinterpret(value, uint32)
    magnitude = uint32(bits & 0x7FFF_FFFF)
    if magnitude >= 0x4780_0000:  # 2**16 or more
        half = uint32(0x7E00 if magnitude > 0x7F80_0000 else 0x7C00)
    elif magnitude < 0x3880_0000:  # subnormal: in 0.5 + x the last place is 2**-24
        half = uint32(reinterpret(abs(value) + float32(0.5), uint32) - 0x3F00_0000)
    else:  # move the exponent's bias, and round to even
        half = uint32(uint32(magnitude - 0x3800_0000 + 0x0FFF + (magnitude >> 13 & 1)) >> 13)
    return uint16(half | bits >> 16 & 0x8000)


@inlined
def _to_bfloat16(value: Any) -> Any:
    bits = reinterpret(value, uint32)
    rounded = uint16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded if value == value else uint16(0x7FC0)


def read(pointer: Pointer, at: int) -> Any:
    """``pointer[at]`` as a number."""
    raise TypeError("only for use inside a kernel")


def encode(pointer: Pointer, value: Any) -> Any:
    """`value` as an element of `pointer`. 16-bit floats round by way of float32, as in torch."""
    raise TypeError("only for use inside a kernel")


@overload(read, jit_options={"forceinline": True})
def _read(pointer: Pointer, at: int) -> Any:
    def half(pointer: Pointer, at: int) -> Any:
        return _from_float16(pointer[at])

    def plain(pointer: Pointer, at: int) -> Any:
        return pointer[at]

    return half if pointer == FLOAT16 else plain


@overload(encode, jit_options={"forceinline": True})
def _encode(pointer: Pointer, value: Any) -> Any:
    def half(pointer: Pointer, value: Any) -> Any:
        return _to_float16(float32(value))

    def brain(pointer: Pointer, value: Any) -> Any:
        return _to_bfloat16(float32(value))

    def plain(pointer: Pointer, value: Any) -> Any:
        return like(pointer, value)

    return {FLOAT16: half, BFLOAT16: brain}.get(pointer, plain)


def log1p(x: Any) -> Any:
    """``log(1 + x)`` in the type of `x`, within 2 units in the last place, and with no branch."""
    raise TypeError("only for use inside a kernel")


@overload(
    log1p, jit_options={"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}
)
def _log1p(x: Any) -> Any:
    real, bits = (np.float32, np.int32) if x == types.float32 else (np.float64, np.int64)
    mantissa, bias = np.finfo(real).nmant, np.finfo(real).maxexp - 1
    root_half = real(math.sqrt(0.5)).view(bits)
    series = tuple(real(2 / (2 * n + 1)) for n in range(4 if x == types.float32 else 10, 0, -1))
    real_type, bits_type = from_dtype(np.dtype(real)), from_dtype(np.dtype(bits))

    def body(x: Any) -> Any:
        # 1 + x = 2**k * (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)). Taking f from x itself, as
        # x / 2**k + (1 / 2**k - 1), keeps the bits that the sum 1 + x rounds away.
        one, quarter = real(1), real(0.25)
        k = bits(bits(reinterpret(one + x, bits_type) - root_half) >> mantissa)
        scale = reinterpret(bits(bits(bias + 2 - k) << mantissa), real_type)  # 4 / 2**k is normal
        f = x if k == 0 else x * quarter * scale + (quarter * scale - one)
        # log(1 + f) = 2 atanh(t), with t = f / (2 + f) and 2 t = f - f t.
        t = f / (real(2) + f)
        tail = real(0)
        for n in range(len(series)):
            tail = (tail + series[n]) * (t * t)
        y = real(np.int32(k)) * real(math.log(2)) + (f - t * (f - tail))
        y = y if x < real(math.inf) else x
        return real(-math.inf) if x == -one else real(math.nan) if x < -one else y

    return body
