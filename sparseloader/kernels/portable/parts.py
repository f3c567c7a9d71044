"""Reading parts through their column maps, a source at a time."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..csr import Csr, accumulator_type, index_type, narrow, offsets_of, signed, widen
from ..parts import COPIES, FIRST_ROW, MAP, SOURCE, SOURCE_ROW, Parts, Source
from .blocks import rows_of_entries
from .rows import take, unpack


def read_parts(parts: Parts, rows: Tensor, out: Csr, lengths: Tensor) -> None:
    lengths.zero_()
    wanted = out.indptr.diff().nonzero()[:, 0]
    if not len(wanted):
        return
    rows = rows[wanted] if parts.chosen is None else parts.chosen[rows[wanted]]
    first_rows = parts.runs[:, FIRST_ROW].contiguous()
    runs = parts.runs[torch.searchsorted(first_rows, rows, right=True) - 1]
    rows = rows - runs[:, FIRST_ROW] + runs[:, SOURCE_ROW]

    is_float, n_columns = parts.value_type.is_floating_point, parts.n_columns
    sum_type = accumulator_type(parts.device) if is_float else torch.int64
    keys, values = [], []
    for source in runs[:, SOURCE].unique().tolist():
        own = (runs[:, SOURCE] == source).nonzero()[:, 0]
        stored = _stored_rows(parts.sources[source], rows[own])
        slot, x = own[rows_of_entries(stored)], widen(stored.data, sum_type)
        column = widen(stored.indices, torch.int64)
        column = _look_up(parts, runs[slot, MAP], column, column)
        while len(column):  # once, and again for each further copy of a column
            is_kept = column < n_columns
            slot, column, x = slot[is_kept], column[is_kept], x[is_kept]
            keys.append(wanted[slot] * n_columns + column)
            values.append(x)
            column = _look_up(parts, runs[slot, COPIES], column, torch.full_like(column, n_columns))
    if not keys:
        return

    key, place = torch.cat(keys).unique(return_inverse=True)
    sums = key.new_zeros(len(key), dtype=sum_type).index_add_(0, place, torch.cat(values))
    key, sums = key[sums != 0], sums[sums != 0]
    slot = key // max(n_columns, 1)
    lengths.index_add_(0, slot, torch.ones_like(slot))
    at = (out.indptr - offsets_of(lengths))[slot] + torch.arange(len(slot), device=slot.device)
    signed(out.indices)[at] = signed(narrow(key - slot * n_columns, out.indices.dtype))
    signed(out.data)[at] = signed(narrow(sums, out.data.dtype))


def _look_up(parts: Parts, starts: Tensor, column: Tensor, otherwise: Tensor) -> Tensor:
    """``maps[starts + column]``, and `otherwise` where `starts` is -1."""
    found, has_one = otherwise.clone(), starts >= 0
    at = (starts + column)[has_one]
    found[has_one] = widen(signed(parts.maps)[at], torch.int64, parts.maps.dtype)
    return found


def _stored_rows(source: Source, rows: Tensor) -> Csr:
    """Rows of one source, by their stored columns or their ranks."""
    indptr = offsets_of(source.indptr[rows + 1] - source.indptr[rows])
    types = (
        (source.indices.dtype, source.data.dtype)
        if isinstance(source, Csr)
        else (index_type(source.n_columns), source.value_type)
    )
    indices, data = (indptr.new_empty(int(indptr[-1]), dtype=dtype) for dtype in types)
    out = Csr(indptr, indices, data, source.n_columns)
    if isinstance(source, Csr):
        take(source.indptr, source.indices, rows, indptr, indices)
        take(source.indptr, source.data, rows, indptr, data)
    else:
        unpack(replace(source, columns=source.columns[:0]), rows, out)
    return out
