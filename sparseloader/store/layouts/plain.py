"""The plain layout, ordinary CSR arrays, and how blocks of rows are joined into one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr, index_type, narrow, offsets_of, signed, widen
from ...kernels.memory import empty
from ..devices import require, require_values
from .interface import Allocate, Layout, host_offsets, take_ragged
from .value_types import ValueRange

_ADVICE = "Keep fewer rows or columns, or keep the store on the CPU."
#: When values outgrow their type, up to this many bytes of them wait on the host.
KEPT_BYTES = 1 << 27
_STEP = 1 << 22

#: Each call gives the same canonical blocks, on the host.
ReadBlocks = Callable[[], Iterable[Csr]]


class Plain(Layout):
    """Ordinary CSR arrays."""

    csr: Csr
    is_packed = False

    def __init__(self, csr: Csr, offsets: np.ndarray | None = None) -> None:
        self.csr, self.device, self.value_type = csr, csr.device, csr.data.dtype
        self.n_rows, self.n_columns = csr.n_rows, csr.n_columns
        self.nnz, self.nbytes = csr.nnz, csr.nbytes
        if offsets is not None:
            self._host_indptr = torch.from_numpy(offsets)

    @cached_property
    def _host_indptr(self) -> Tensor:
        return self.csr.indptr.cpu()

    @property
    def offsets(self) -> np.ndarray:
        # Not kept: torch moves a tensor's memory when it shares it with another process.
        return self._host_indptr.numpy()

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Plain:
        csr = self.csr
        offsets = host_offsets(self.lengths(rows))
        indptr, (indices, data) = take_ragged(
            csr.indptr, (csr.indices, csr.data), rows, offsets, allocate
        )
        return Plain(Csr(indptr, indices, data, self.n_columns), offsets)

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        if not isinstance(rows, slice):
            return self.take(rows, allocate).csr
        csr, first, last = self.csr, int(self.offsets[rows.start]), int(self.offsets[rows.stop])
        indptr = csr.indptr[rows.start : rows.stop + 1] - first
        return Csr(indptr, csr.indices[first:last], csr.data[first:last], self.n_columns)

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        csr, out = self.csr, self._new_rows(indptr, nnz, allocate)
        for array, taken in ((csr.indices, out.indices), (csr.data, out.data)):
            kernels.backend_for(self.device).take(csr.indptr, array, index, indptr, taken)
        return out

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        csr = self.csr
        arrays = Csr(move(csr.indptr), move(csr.indices), move(csr.data), self.n_columns)
        return type(self)(arrays, self.offsets.copy() if arrays.device.type != "cpu" else None)


@dataclass(frozen=True)
class Extent:
    """How many entries a matrix has, and what they need of a type."""

    nnz: int
    values: ValueRange

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @classmethod
    def of(cls, blocks: Iterable[Csr]) -> Extent:
        nnz, seen = 0, ValueRange()
        for block in blocks:
            nnz, seen = nnz + block.nnz, seen | ValueRange.of(block.data)
        return cls(nnz, seen)

    def plain_bytes(self, shape: tuple[int, int]) -> int:
        return 8 * (shape[0] + 1) + self.nnz * (index_type(shape[1]).itemsize + self.dtype.itemsize)


def build_plain(blocks: Iterable[Csr], n_columns: int, device: torch.device) -> Plain:
    """The rows of canonical `blocks`, in order, copied to `device` in the narrowest exact type.

    It holds all the blocks before it joins them. `stream_plain` doesn't, but may read twice.
    """
    pieces: list[tuple[Tensor, Tensor]] = []
    lengths = [torch.zeros(0, dtype=torch.int64, device=device)]
    seen, nnz, checked = ValueRange(), 0, 0
    for block in blocks:
        needs = ValueRange.of(block.data)
        seen, nnz = seen | needs, nnz + block.nnz
        require_values(device, needs.dtype)
        data = convert_values(block.data, needs.dtype).to(device)
        pieces.append((block.indices.to(device), data))
        lengths.append(block.indptr.diff().to(device))
        if nnz > checked * 1.25:  # joining needs as much again, so give up before memory runs out
            checked = nnz
            n_bytes = Extent(nnz, seen).plain_bytes((0, n_columns))
            require(n_bytes, device, f"Joining the first {nnz:,} non-zeros", _ADVICE)

    indices, data = _allocate(Extent(nnz, seen), (0, n_columns), device)
    end = nnz
    while pieces:  # from the end, letting go of each piece once it is copied
        piece_indices, piece_data = pieces.pop()
        end -= len(piece_data)
        _put(indices, end, piece_indices)
        _put(data, end, piece_data)
    return Plain(Csr(offsets_of(torch.cat(lengths)), indices, data, n_columns))


def stream_plain(
    read: ReadBlocks, shape: tuple[int, int], stored: int | None, device: torch.device
) -> Plain:
    """A plain layout filled in place, so that `device` never holds more than the result.

    `stored` bounds the number of entries. Without it, a first pass counts them.
    """
    if stored is None and device.type == "cpu":  # pages that a piece frees go to the result
        return build_plain(read(), shape[1], device)
    room = Extent.of(read()) if stored is None else Extent(stored, ValueRange())
    while isinstance(result := _fill(read(), shape, room, device), Extent):
        room = result
    return result


def _fill(
    blocks: Iterable[Csr], shape: tuple[int, int], room: Extent, device: torch.device
) -> Plain | Extent:
    """The layout, or else the room to try again with."""
    indices, data = _allocate(room, shape, device)
    lengths, end = [np.zeros(0, np.int64)], 0
    for block in blocks:
        room = Extent(room.nnz, room.values | ValueRange.of(block.data))
        if room.dtype != data.dtype:
            require_values(device, room.dtype)
            if end * data.itemsize > KEPT_BYTES and device.type != "cpu":
                return room
            kept = data[:end].cpu()
            del data
            n_bytes = room.nnz * room.dtype.itemsize
            require(n_bytes, device, f"Holding {room.nnz:,} values as {room.dtype}", _ADVICE)
            data = empty((room.nnz,), room.dtype, device)
            for start in range(0, end, _STEP):
                _put(data, start, kept[start : start + _STEP])
            del kept
        _put(indices, end, block.indices)
        _put(data, end, block.data)
        lengths.append(np.diff(block.indptr.numpy()))
        end += block.nnz
    if room.nnz - end > room.nnz // 32:  # so many zeros or duplicates that the slack matters
        return Extent(end, room.values)
    offsets = host_offsets(np.concatenate(lengths))
    csr = Csr(torch.from_numpy(offsets).to(device), indices[:end], data[:end], shape[1])
    return Plain(csr, None if device.type == "cpu" else offsets)


def _allocate(room: Extent, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    require_values(device, room.dtype)
    require(room.plain_bytes(shape), device, f"A matrix of {room.nnz:,} non-zeros", _ADVICE)
    return empty((room.nnz,), index_type(shape[1]), device), empty((room.nnz,), room.dtype, device)


def _put(target: Tensor, start: int, values: Tensor) -> None:
    span = slice(start, start + len(values))
    if target.device.type == values.device.type == "cpu":
        # numpy, because torch's threads would compete with those that read the next blocks.
        target.numpy()[span] = values.numpy()
    else:
        signed(target)[span] = signed(convert_values(values, target.dtype))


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
