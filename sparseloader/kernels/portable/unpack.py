"""Packed rows into canonical CSR arrays: every entry finds its own two fields, then one sort."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, narrow, offsets_of, signed, widen
from ..packed import BLOCK, PackedRows

_SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    """Decode `rows`, which are in range, into `out`, whose `indptr` already fits their lengths."""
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
