"""Joining blocks of rows into one plain layout."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ..kernels.csr import Csr, index_type, narrow, offsets_of, signed, widen
from ..kernels.memory import empty
from .capacity import require
from .layout import Plain
from .value_range import ValueRange

_ADVICE = "Keep fewer columns with `columns=`, or load it with `device='cpu'`."


def build_plain(blocks: Iterable[Csr], n_columns: int, device: torch.device) -> Plain:
    """The rows of canonical `blocks`, in order, copied to `device` in the narrowest exact type."""
    pieces: list[tuple[Tensor, Tensor]] = []
    lengths = [torch.zeros(0, dtype=torch.int64, device=device)]
    seen = ValueRange()
    for block in blocks:
        needs = ValueRange.of(block.data)
        seen |= needs
        data = convert_values(block.data, needs.dtype).to(device)
        pieces.append((block.indices.to(device), data))
        lengths.append(block.indptr.diff().to(device))

    nnz = sum(len(data) for _, data in pieces)
    n_bytes = nnz * (index_type(n_columns).itemsize + seen.dtype.itemsize)
    require(n_bytes, device, f"A matrix of {nnz:,} non-zeros", _ADVICE)
    indices, data = empty((nnz,), index_type(n_columns), device), empty((nnz,), seen.dtype, device)
    end = nnz
    while pieces:  # from the end, letting go of each piece once it is copied
        piece_indices, piece_data = pieces.pop()
        span = slice(end - len(piece_data), end)
        signed(indices)[span] = signed(piece_indices)
        signed(data)[span] = signed(convert_values(piece_data, data.dtype))
        end = span.start
    return Plain(Csr(offsets_of(torch.cat(lengths)), indices, data, n_columns))


def convert_values(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` as `dtype`, which holds them exactly."""
    if values.dtype == dtype:
        return values
    return narrow(values, dtype) if dtype in (torch.uint16, torch.uint32) else widen(values, dtype)


def drop_zeros(block: Csr) -> Csr:
    keep = signed(block.data) != 0
    if bool(keep.all()):
        return block
    indices = signed(block.indices)[keep].view(block.indices.dtype)
    data = signed(block.data)[keep].view(block.data.dtype)
    return Csr(offsets_of(keep)[block.indptr], indices, data, block.n_columns)
