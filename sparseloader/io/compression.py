"""Inflating and CRC-32 without the GIL: by libdeflate, or in its absence by the slower zlib."""

from __future__ import annotations

import zlib
from typing import Any

try:
    import deflate
except ImportError:
    deflate = None  # type: ignore[assignment]

crc32 = (deflate or zlib).crc32
_DAMAGED = zlib.error if deflate is None else deflate.DeflateError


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
