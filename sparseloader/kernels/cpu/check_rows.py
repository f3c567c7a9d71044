"""The checksum of a row, and whether plain rows from outside are canonical.

A row's bytes are read as 32-bit words, and its checksum is the sum of ``word[k] * (2k + 1)``
modulo 2**64. The factors are odd and all different, so no change to one word, and no two flipped
bits, leave the sum as it was. Unlike a CRC it vectorises on any CPU, from the shortest row on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types, uint32, uint64
from numba.extending import intrinsic

from ..csr import Csr
from ..packed import BITS_OF_SIZE
from .compiler import claim, launch
from .intrinsics import Pointer, address, advance, item_size, like
from .numbers import inlined

_GRAIN = 64
_CAUSES = {1: "its columns don't rise", 2: "a column is out of range", 3: "it stores a zero"}


def row_checksums(offsets: np.ndarray, arrays: Sequence[np.ndarray], n_threads: int) -> np.ndarray:
    """The checksums of rows that are ``array[offsets[i]:offsets[i + 1]]`` of one or two arrays.

    The arrays are contiguous, and the offsets lie within them.
    """
    sums = np.empty(len(offsets) - 1, np.uint64)
    first, second = [*((a.ctypes.data, a[:1].nbytes) for a in arrays), (0, 0)][:2]
    pointers = torch.from_numpy(offsets), torch.from_numpy(sums)
    launch(_sum_rows, n_threads, *pointers, len(sums), *first, *second)
    return sums


def first_plain_fault(csr: Csr, sums: np.ndarray | None, n_threads: int) -> tuple[int, str] | None:
    """The first damaged row and what is wrong with it. `indptr` is sound.

    `sums`, if given, gets each row's checksum in the same pass, while the row is in the cache.
    """
    faults = np.empty(csr.n_rows, np.uint8)
    out = torch.uint64 if sums is None else torch.from_numpy(sums)
    bits = csr.data.view(BITS_OF_SIZE[csr.data.itemsize])
    launch(
        _check_rows, n_threads, csr.indptr, csr.indices, bits, int(csr.data.is_floating_point()),
        len(faults), csr.n_columns, out, torch.from_numpy(faults),
    )  # fmt: skip
    if not faults.any():
        return None
    row = int(np.argmax(faults != 0))
    return row, _CAUSES[int(faults[row])]


@intrinsic
def _load(typing: Any, start: Any, k: Any, kind: Any) -> Any:
    """Number `k` of this type from an address, which needn't be aligned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.inttoptr(args[0], ir.IntType(kind.instance_type.bitwidth).as_pointer())
        return builder.load(builder.gep(first, [args[1]]), align=1)

    return kind.instance_type(types.int64, types.int64, kind), emit


@inlined
def _sum_words(start: int, n_bytes: int, first_word: int) -> int:
    total, factor = uint64(0), uint32(2 * first_word + 1)
    for k in range(n_bytes >> 2):  # two 32-bit operands make it one vector instruction
        total += uint64(_load(start, k, uint32)) * uint64(factor)
        factor = uint32(factor + uint32(2))
    for k in range(n_bytes & ~3, n_bytes):
        total += (uint64(_load(start, k, types.uint8)) << uint64(8 * (k & 3))) * uint64(factor)
    return total


@inlined
def _checksum(first: int, first_bytes: int, second: int, second_bytes: int) -> int:
    second_word = (first_bytes + 3) >> 2
    return _sum_words(first, first_bytes, 0) + _sum_words(second, second_bytes, second_word)


@inlined
def _sum_rows(
    work: Pointer, offsets: Pointer, sums: Pointer, n_rows: int,
    one: int, one_size: int, other: int, other_size: int,
) -> None:  # fmt: skip
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            at, count = offsets[row], offsets[row + 1] - offsets[row]
            sums[row] = _checksum(
                one + at * one_size, count * one_size, other + at * other_size, count * other_size
            )
        first, last = claim(work, n_rows, _GRAIN)


@inlined
def _fault(columns: Pointer, values: Pointer, count: int, n_columns: int, is_float: int) -> int:
    # A float with only its sign set is a zero too.
    magnitude = like(values, ~uint64(0) >> uint64(64 - 8 * item_size(values) + is_float))
    falls, least = False, magnitude
    for k in range(count - 1):  # no loop leaves early, so that each vectorises
        falls |= columns[k] >= columns[k + 1]
    for k in range(count):
        least = min(least, like(values, values[k] & magnitude))
    if falls:
        return 1
    if count and (columns[0] < 0 or columns[count - 1] >= n_columns):
        return 2
    return 0 if least else 3


@inlined
def _check_rows(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer, is_float: int,
    n_rows: int, n_columns: int, sums: Pointer, faults: Pointer,
) -> None:  # fmt: skip
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            at, count = indptr[row], indptr[row + 1] - indptr[row]
            columns, values = advance(indices, at), advance(data, at)
            if address(sums):
                sums[row] = _checksum(
                    address(columns), count * item_size(indices),
                    address(values), count * item_size(data),
                )  # fmt: skip
            faults[row] = _fault(columns, values, count, n_columns, is_float)
        first, last = claim(work, n_rows, _GRAIN)
