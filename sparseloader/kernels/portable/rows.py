"""Reading chosen rows: dense, sparse, as they are stored, and from the packed layout."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..csr import Csr, accumulator_type, narrow, offsets_of, signed, widen
from ..form import Form
from ..interface import Gather, SparseRows
from ..packed import BLOCK, PackedRows

#: Entries or rows that are worked on at a time.
PIECE = 1 << 19
_GATHER_CELLS = 1 << 24
_SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gather(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    fill = form.fill()
    form, real = in_working_type(form, real, matrix.device)
    # Every row is padded to the longest, which keeps all shapes known without asking the device.
    longest = longest_row(matrix)
    steps = torch.arange(longest, device=matrix.device)
    n_rows, n_columns = matrix.n_rows, matrix.n_columns

    def run_block(rows: Tensor, out: Tensor) -> None:
        valid = ((rows >= -n_rows) & (rows < n_rows))[:, None]
        wide = out.new_zeros(len(rows), n_columns + 1)  # the padding lands in the extra column
        if fill is not None:
            wide[:, :-1] = torch.where(valid, fill.to(dtype), 0)
        if longest:
            row = rows.remainder(n_rows)[:, None]
            entry = matrix.indptr[row] + steps
            stored = valid & (entry < matrix.indptr[row + 1])
            entry.mul_(stored)  # padding reads the first entry: what follows the last row is junk
            column = widen(signed(matrix.indices)[entry], torch.int64, matrix.indices.dtype)
            x = signed(matrix.data)[entry]
            y = transform(x, matrix.data.dtype, row, column, form, dtype, real)
            wide.scatter_(1, torch.where(stored, column, n_columns), y)
        out.copy_(wide[:, :-1])

    def run(rows: Tensor, out: Tensor) -> None:
        step = max(1, _GATHER_CELLS // n_columns)
        for start in range(0, len(rows), step):
            run_block(rows[start : start + step], out[start : start + step])

    return run


def sparse_rows(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> SparseRows:
    form, real = in_working_type(form, real, matrix.device)

    def run(rows: Tensor, offsets: Tensor, columns: Tensor, values: Tensor) -> None:
        for span, slot, place in pieces(offsets, len(values)):
            row = rows[slot]
            entry = matrix.indptr[row] + place - offsets[slot]
            columns[span] = widen(signed(matrix.indices)[entry], torch.int64, matrix.indices.dtype)
            x = signed(matrix.data)[entry]
            values[span] = transform(x, matrix.data.dtype, row, columns[span], form, dtype, real)

    return run


def take(offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor) -> None:
    if not len(out) or not len(rows):
        return
    # What `out` has beyond the rows is one more run, which is made zeros.
    ends = torch.cat([out_offsets, out_offsets.new_full((1,), len(out))])
    entry = runs(torch.cat([offsets[rows], offsets.new_full((1,), len(array))]), ends, len(out))
    is_beyond = entry >= len(array)
    signed(out).copy_(signed(array)[entry.masked_fill_(is_beyond, 0)].masked_fill_(is_beyond, 0))


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    if not out.nnz:
        return
    words, indptr = signed(packed.words), out.indptr
    lengths, starts = indptr.diff(), packed.word_offsets[rows]
    slot = torch.repeat_interleave(lengths, output_size=out.nnz)
    place = torch.arange(out.nnz, device=out.device) - indptr[slot]

    def before_in_row(amounts: Tensor) -> Tensor:
        sums = offsets_of(amounts)
        return sums[:-1] - sums[indptr[:-1]][slot]

    block, lane = place // BLOCK, place % BLOCK
    widths = words[starts[slot] + block // 2] >> 16 * (block % 2)
    gap_width, value_width = widths & 0xFF, widths >> 8 & 0xFF
    count = (lengths[slot] - block * BLOCK).clamp_(max=BLOCK)
    del place, block, widths
    # Only a row's last block is short, so each block before an entry's own takes a word a bit.
    at = before_in_row((gap_width + value_width) * (lane == BLOCK - 1))
    at += (starts + (lengths + 2 * BLOCK - 1) // (2 * BLOCK))[slot]
    gaps = _fields(words, at, lane, gap_width)
    at += (count * gap_width + 31) // 32
    bits = (_fields(words, at, lane, value_width) + 1).to(_SIGNED_OF_SIZE[out.data.itemsize])
    column = before_in_row(gaps + 1) + gaps
    del at, lane, count, gap_width, value_width, gaps

    if packed.is_renumbered:
        column = widen(packed.columns, torch.int64)[column]
        order = torch.argsort(slot * packed.n_columns + column)
        column, bits = column[order], bits[order]
    signed(out.indices).copy_(signed(narrow(column, out.indices.dtype)))
    out.data.view(bits.dtype).copy_(bits)


def _fields(words: Tensor, at: Tensor, lane: Tensor, width: Tensor) -> Tensor:
    """Field `lane` of those that start at word `at`, as int64."""
    bit = lane * width
    first = at + bit // 32
    # The clamps only ever swap one word that the mask drops for another.
    low, high = (words[(first + k).clamp_(max=len(words) - 1)].long() for k in (0, 1))
    field = (low & 0xFFFF_FFFF | high << 32) >> bit % 32
    return torch.where(width == 64, field, field & ~(-1 << width.clamp(max=32)))


def longest_row(matrix: Csr) -> int:
    parts = (matrix.indptr[row : row + PIECE + 1] for row in range(0, matrix.n_rows, PIECE))
    return max((int(part.diff().max()) for part in parts), default=0)


def pieces(offsets: Tensor, total: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The `total` entries between `offsets`, a `PIECE` at a time: their span counting from 0,
    which row each is in, and its offset."""
    for start in range(0, total, PIECE):
        span = slice(start, min(start + PIECE, total))
        place = torch.arange(span.start, span.stop, device=offsets.device).add_(offsets[0])
        yield span, torch.searchsorted(offsets, place, right=True).sub_(1), place


def runs(starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The ranges that begin at `starts` and are ``offsets.diff()`` long, end to end."""
    shifts = torch.repeat_interleave(starts - offsets[:-1], offsets.diff(), output_size=total)
    return shifts + torch.arange(total, device=starts.device)


def in_working_type(
    form: Form, real: torch.dtype, device: torch.device
) -> tuple[Form, torch.dtype]:
    """Rows that a loader has sent from the host may ask for a type that `device` lacks."""
    real = accumulator_type(device) if real == torch.float64 else real
    return form.moved(lambda vector: vector.to(real)), real


def transform(
    x: Tensor,
    stored: torch.dtype,
    row: Tensor,
    column: Tensor,
    form: Form,
    dtype: torch.dtype,
    real: torch.dtype,
) -> Tensor:
    if form.is_identity:
        return widen(x, dtype, stored)
    y = torch.ones_like(x, dtype=real) if form.binarize else widen(x, real, stored)
    if form.row_factor is not None:
        y = y * form.row_factor[row]
    if form.column_factor is not None:
        y = y * form.column_factor[column]
    if form.log1p:
        y = torch.log1p(y)
    if form.row_scale is not None:
        y = y * form.row_scale[row]
    if form.column_scale is not None:
        y = y * form.column_scale[column]
    if form.shift is not None:
        y = y + form.shift[column]
    if form.low is not None and form.high is not None:
        y = y.clamp(form.low[column], form.high[column])
    return y.to(dtype)
