"""Finding a row among parts, and reading its entries in the whole's types. See kernels/parts.py.

A kernel is compiled for the whole's value type and map type alone, so any mix of parts takes the
same machine code. A run of entries that is packed, or has other types, is decoded or converted on
the stack, by subroutines that are compiled only for parts that need them.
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
from .compiler import Argument, call, subroutine
from .intrinsics import Pointer, address, advance, item_size, prefetch
from .numbers import inlined, read
from .unpack import decode, open_row

#: Parts inside a kernel: the table, runs, their number, maps and chosen.
PartsArguments: TypeAlias = tuple[Pointer, Pointer, int, Pointer, Pointer]
#: The whole's value type as in the flags, and subroutines to decode, and to convert either array.
Readers: TypeAlias = tuple[int, int, int, int]

_ITEM_SIZES = tuple(dtype.itemsize for dtype in VALUE_TYPES)
_U8, _U16, _U32, _F16, _F32 = map(
    VALUE_TYPES.index, (torch.uint8, torch.uint16, torch.uint32, torch.float16, torch.float32)
)


def operands(parts: Parts) -> tuple[Argument, ...]:
    """A kernel's leading arguments: the parts, a null pointer of their type, and `Readers`."""
    dtype, index, flags = parts.value_type, parts.maps.dtype, parts.table.numpy()[:, FLAGS]
    own_type, decoder, index_converter, converter = VALUE_TYPES.index(dtype), 0, 0, 0
    if (flags & PACKED).any():
        bits = BITS_OF_SIZE[dtype.itemsize]
        decoder = subroutine(_decode, torch.uint32, 0, 0, 0, 0, torch.int64, index, bits)
    if index == torch.int32 and not (flags & (PACKED | WIDE_INDICES)).all():
        index_converter = subroutine(_convert, index, torch.float16, 0, 0, 0)
    if (flags & TYPE_BITS != own_type).any():
        converter = subroutine(_convert, dtype, torch.float16, 0, 0, 0)
    chosen = torch.int64 if parts.chosen is None else parts.chosen
    readers = (own_type, decoder, index_converter, converter)
    return parts.table, parts.runs, len(parts.runs), parts.maps, chosen, dtype, *readers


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
def length_of(line: Pointer, row: int) -> int:
    indptr = at(line[INDPTR], int64)
    return indptr[row + 1] - indptr[row]


@inlined
def next_entries(
    line: Pointer, row: int, done: int, count: int, readers: Readers,
    cursor: Pointer, indices: Pointer, bits: Pointer, values: Pointer,
) -> tuple[Pointer, Pointer]:  # fmt: skip
    """The stored columns and the values of `count` entries of a source's row, after `done`.

    The last three are room for a `RUN`, and `cursor` is two numbers that last through the row.
    """
    own_type, decoder, index_converter, converter = readers
    flags, kind = line[FLAGS], line[FLAGS] & TYPE_BITS
    first, step = at(line[INDPTR], int64)[row] + done, 1
    source = line[DATA] + first * _ITEM_SIZES[kind]
    if flags & PACKED:
        word = at(line[DATA], int64)[row]
        words, place = line[INDICES] + 4 * word, (length_of(line, row), done, count)
        call(decoder, (words, line[N_WORDS] - word, *place, cursor, indices, bits))
        # A narrower value is the first bytes of its element of `bits`.
        source, step = address(bits), item_size(bits) // _ITEM_SIZES[kind]
    elif flags & WIDE_INDICES or item_size(indices) == 2:
        indices = advance(cast_like(indices, at(line[INDICES], uint8)), first)
    else:
        call(index_converter, (indices, line[INDICES] + 2 * first, _U16, 1, count))
    if kind == own_type:
        return indices, cast_like(values, at(source, uint8))
    call(converter, (values, source, kind, step, count))
    return indices, values


@inlined
def _decode(
    work: Pointer, words: Pointer, n_words: int, length: int, done: int, count: int,
    cursor: Pointer, ranks: Pointer, bits: Pointer,
) -> None:  # fmt: skip
    place = (words, cursor[0], cursor[1]) if done else open_row(words, 0, length)
    _, cursor[0], cursor[1] = decode(words, n_words, place, done, count, ranks, bits)


@inlined
def _convert(
    work: Pointer, target: Pointer, half: Pointer, kind: int, step: int, count: int
) -> None:
    """Every `step`th number from `half` on, whose true type is `kind`, and not float64."""
    source = address(half)
    if kind == _U8:
        for k in range(count):
            target[k] = at(source, uint8)[k * step]
    elif kind == _U16:
        for k in range(count):
            target[k] = at(source, uint16)[k * step]
    elif kind == _F32:
        for k in range(count):
            target[k] = at(source, float32)[k * step]
    else:  # rarer types share a loop
        size = _ITEM_SIZES[kind]
        for k in range(count):
            place = source + k * step * size
            if kind == _F16:
                target[k] = read(half, k * step)
            elif size <= 2:
                target[k] = at(place, int8)[0] if size == 1 else at(place, int16)[0]
            elif kind == _U32:
                target[k] = at(place, uint32)[0]
            else:
                target[k] = at(place, int32)[0] if size == 4 else at(place, int64)[0]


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
