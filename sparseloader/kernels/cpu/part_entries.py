"""Finding a row among parts, and reading its entries in the whole's types. See kernels/parts.py.

A kernel is compiled for the whole's value type and map type alone. Where a source has others, a
run of its entries is converted on the stack, so any mix of parts takes the same machine code.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from numba import float32, int8, int16, int32, int64, types, uint8, uint16, uint32, uint64
from numba.extending import intrinsic

from ..csr import VALUE_TYPES
from ..packed import BITS_OF_SIZE
from ..parts import (
    DATA,
    FIRST_ROW,
    FLAGS,
    INDICES,
    INDPTR,
    N_WORDS,
    PACKED,
    RUN_FIELDS,
    SOURCE,
    SOURCE_ROW,
    TABLE_FIELDS,
    TYPE_BITS,
    WIDE_INDICES,
    Parts,
)
from .bit_fields import cast_like
from .compiler import Argument
from .intrinsics import Pointer, address, advance, item_size, like, prefetch
from .numbers import inlined, read
from .unpack import decode, open_row

#: Parts inside a kernel: the table, runs, their number, maps and chosen.
PartsArguments: TypeAlias = tuple[Pointer, Pointer, int, Pointer, Pointer]
#: Room on the stack for a run: indices, bits and values; and the float16 and the whole's type.
Buffers: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer, int]

_ITEM_SIZES = tuple(dtype.itemsize for dtype in VALUE_TYPES)
_U8, _I8, _U16, _I16, _I32, _U32, _I64, _F16 = (
    VALUE_TYPES.index(getattr(torch, name))
    for name in ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "float16")
)


def operands(parts: Parts) -> tuple[Argument, ...]:
    """A kernel's leading arguments. The three types are null pointers."""
    chosen, dtype = torch.int64 if parts.chosen is None else parts.chosen, parts.value_type
    kinds = (BITS_OF_SIZE[dtype.itemsize], dtype, torch.float16, VALUE_TYPES.index(dtype))
    return parts.table, parts.runs, len(parts.runs), parts.maps, chosen, *kinds


@intrinsic
def at(typing: Any, place: Any, kind: Any) -> Any:
    """An address as a pointer to numbers of the type `kind`."""
    pointer = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, kind), emit


@inlined
def find_row(parts: PartsArguments, row: int) -> tuple[int, int]:
    """The run of a row that is in range, and its number in that run's source."""
    table, runs, n_runs, _, chosen = parts
    if address(chosen):
        row = chosen[row]
    run = 0
    while n_runs > 1:
        half = n_runs >> 1
        run += half * (runs[(run + half) * RUN_FIELDS + FIRST_ROW] <= row)  # with no branch
        n_runs -= half
    fields = advance(runs, run * RUN_FIELDS)
    row += fields[SOURCE_ROW] - fields[FIRST_ROW]
    line = advance(table, fields[SOURCE] * TABLE_FIELDS)
    prefetch(advance(at(line[INDPTR], int64), row))
    if line[FLAGS] & PACKED:
        prefetch(advance(at(line[DATA], int64), row))
    return run, row


@inlined
def line_of(parts: PartsArguments, run: int) -> Pointer:
    """The table's line for a run's source."""
    return advance(parts[0], parts[1][run * RUN_FIELDS + SOURCE] * TABLE_FIELDS)


@inlined
def bytes_of(line: Pointer, row: int) -> tuple[int, int, int, int]:
    """The two ranges of addresses that a source's row takes."""
    flags = line[FLAGS]
    offsets = at(line[DATA if flags & PACKED else INDPTR], int64)
    start, end = offsets[row], offsets[row + 1]
    wide = 4 if flags & (PACKED | WIDE_INDICES) else 2
    size = 0 if flags & PACKED else _ITEM_SIZES[flags & TYPE_BITS]
    indices, data = line[INDICES], line[DATA]
    return indices + wide * start, indices + wide * end, data + size * start, data + size * end


@inlined
def open_entries(line: Pointer, row: int) -> tuple[int, int, Any]:
    """Where a source's row starts, its length, and a cursor in case it is packed."""
    indptr = at(line[INDPTR], int64)
    start, length = indptr[row], indptr[row + 1] - indptr[row]
    word = at(line[DATA], int64)[row] if line[FLAGS] & PACKED else 0
    return start, length, open_row(at(line[INDICES], uint32), word, length)


@inlined
def next_entries(
    line: Pointer, start: int, done: int, count: int, cursor: Any, buffers: Buffers
) -> tuple[Pointer, Pointer, Any]:
    """The stored columns and the values of `count` entries after `done`, and the new cursor."""
    indices, bits, values, half, own_type = buffers
    flags, kind = line[FLAGS], line[FLAGS] & TYPE_BITS
    if flags & PACKED:
        cursor = decode(at(line[INDICES], uint32), line[N_WORDS], cursor, done, count, indices, bits)
        # A narrower value is the first bytes of its element of `bits`.
        source, step = address(bits), item_size(bits) // _ITEM_SIZES[kind]
    else:
        first = start + done
        source, step = line[DATA] + first * _ITEM_SIZES[kind], 1
        if flags & WIDE_INDICES or item_size(indices) == 2:
            indices = advance(cast_like(indices, at(line[INDICES], uint8)), first)
        else:
            _convert(indices, advance(at(line[INDICES], uint16), first), 1, count)
    if kind == own_type:
        return indices, cast_like(values, at(source, uint8)), cursor
    if kind == _U8:
        _convert(values, at(source, uint8), step, count)
    elif kind == _I8:
        _convert(values, at(source, int8), step, count)
    elif kind == _U16:
        _convert(values, at(source, uint16), step, count)
    elif kind == _I16:
        _convert(values, at(source, int16), step, count)
    elif kind == _I32:
        _convert(values, at(source, int32), step, count)
    elif kind == _U32:
        _convert(values, at(source, uint32), step, count)
    elif kind == _I64:
        _convert(values, at(source, int64), step, count)
    elif kind == _F16:
        _convert(values, cast_like(half, at(source, uint8)), step, count)
    else:  # no type is wider than float64
        _convert(values, at(source, float32), step, count)
    return indices, values, cursor


@inlined
def _convert(target: Pointer, source: Pointer, step: int, count: int) -> None:
    for k in range(count):
        target[k] = like(target, read(source, k * step))


@inlined
def keep_mapped(
    targets: Pointer, n_columns: int, indices: Pointer, data: Pointer, count: int,
    columns: Pointer, values: Pointer,
) -> int:  # fmt: skip
    """Write the entries that go somewhere, under their new columns, and return how many.

    It may write one more. Writing may be in place.
    """
    kept = 0
    for k in range(count):  # no branch: which entries are kept is unpredictable
        column = targets[indices[k]]
        columns[kept], values[kept] = column, data[k]
        kept += uint64(column) < uint64(n_columns)
    return kept
