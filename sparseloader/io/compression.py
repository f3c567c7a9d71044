"""Inflating and CRC-32 without the GIL: by libdeflate, or in its absence by the slower zlib."""

from __future__ import annotations

import ctypes
import zlib
from functools import cache
from typing import Any

import numpy as np

try:
    import deflate
except ImportError:
    deflate = None  # type: ignore[assignment]

#: No deflated stream inflates by more than this.
MAX_DEFLATE_RATIO = 1032
_DAMAGED = zlib.error if deflate is None else deflate.DeflateError


def crc32(buffer: Any, value: int = 0) -> int:
    """As `zlib.crc32`."""
    function = _libdeflate_crc32()
    if function is None:
        return (deflate or zlib).crc32(buffer, value)
    data = np.frombuffer(buffer, np.uint8)
    return function(value, data.ctypes.data, data.size) if data.size else value


@cache
def _libdeflate_crc32() -> Any:
    """The C function, where the extension shows it. `deflate.crc32` itself holds the GIL."""
    try:
        function = ctypes.CDLL(deflate._deflate.__file__).libdeflate_crc32
    except (AttributeError, OSError):
        return None
    function.argtypes = (ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t)
    function.restype = ctypes.c_uint32
    return function


def inflated(stream: bytes, size: int) -> Any:
    """The `size` bytes of a zlib stream, or None if it is damaged."""
    try:
        if deflate is None:
            inflater = zlib.decompressobj()
            content = inflater.decompress(stream, size + 1)
            return content if inflater.eof and len(content) == size else None
        whole = deflate.zlib_decompress(stream, size)
    except _DAMAGED:
        return None
    return whole if len(whole) == size else None
