"""The rows of a `Parts` as a layout: what a corpus reads in place, and what it fetches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr, offsets_of, signed
from ...kernels.form import Form
from ...kernels.interface import Gather
from ...kernels.memory import upload
from ...kernels.parts import Parts, Source, table_of
from ...kernels.torch_private import stream_handle
from .column_map import ColumnMap
from .interface import Allocate, Layout, host_offsets
from .plain import Plain

Move = Callable[[Tensor], Tensor]


class Maps:
    """Column maps end to end, as kernels read them. Sources that share a map share its place.

    A source whose columns are renumbered gets a map of its own, which starts from the ranks.
    """

    def __init__(
        self,
        maps: Sequence[ColumnMap | None],
        renumberings: Sequence[Tensor | None],
        dtype: torch.dtype,
    ) -> None:
        kind = np.uint16 if dtype == torch.uint16 else np.int32
        arrays: list[np.ndarray] = [np.empty(0, kind)]
        known: dict[int, int] = {}
        size = 0

        def appended(array: np.ndarray) -> int:
            nonlocal size
            arrays.append(array.astype(kind, copy=False))
            size += len(array)
            return size - len(array)

        def shared(array: np.ndarray | None) -> int:
            if array is not None and id(array) not in known:
                known[id(array)] = appended(array)
            return known.get(id(array), -1)

        starts = []
        for own, ranked in zip(maps, renumberings, strict=True):
            if ranked is None:
                start = shared(None if own is None else own.targets)
            else:
                columns = ranked.cpu().numpy()
                start = appended(columns if own is None else own.targets[columns])
            starts.append((start, shared(None if own is None else own.copies)))
        #: For each source, its runs' `MAP` and `COPIES`.
        self.starts = np.array(starts, np.int64).reshape(-1, 2)
        self.host = torch.from_numpy(np.concatenate(arrays))
        self._sent: dict[Any, Tensor] = {}

    def sent(self, device: torch.device, move: Move) -> Tensor:
        """The maps on `device`. They are copied once for each stream, which orders their use."""
        key = (device, stream_handle(device.index) if device.type == "cuda" else None)
        # `move` leaves a tensor that is there already as it is, and notes its use.
        self._sent[key] = move(self._sent.get(key, signed(self.host)))
        return self._sent[key].view(self.host.dtype)


class PartRows(Layout):
    """`parts`, whose rows have at most these `lengths`."""

    def __init__(self, parts: Parts, maps: Maps, lengths: np.ndarray, is_exact: bool) -> None:
        self.parts, self._maps, self._lengths, self.exact_lengths = parts, maps, lengths, is_exact
        self.n_rows, self.n_columns = parts.n_rows, parts.n_columns
        self.device, self.value_type = parts.device, parts.value_type
        self.nnz = int(lengths.sum(dtype=np.int64))
        self.nbytes = self.nnz * (parts.maps.itemsize + parts.value_type.itemsize)  # once read

    @property
    def offsets(self) -> np.ndarray:
        return host_offsets(self._lengths)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._lengths[rows].astype(np.int64)

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Plain:
        offsets = host_offsets(self.lengths(rows))
        index, indptr = (upload(np.ascontiguousarray(a), self.device) for a in (rows, offsets))
        csr = self.read_at(index, indptr, int(offsets[-1]), allocate)
        return Plain(csr, offsets) if self.exact_lengths else trimmed(csr)

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.take(numbers, allocate).csr

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        backend, room = kernels.backend_for(self.device), self._new_rows(indptr, nnz, allocate)
        lengths = torch.empty_like(index)
        backend.read_parts(self.parts, index, room, lengths)
        if self.exact_lengths:
            return room
        out = self._new_rows(offsets_of(lengths), nnz, allocate)
        every = torch.arange(len(index), device=self.device)
        for spaced, closed in ((room.indices, out.indices), (room.data, out.data)):
            backend.take(indptr, spaced, every, out.indptr, closed)
        return out

    def gather(self, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather | None:
        """A gather that scatters each entry to its column, unless some are added or repeated."""
        gather, parts = kernels.backend_for(self.device).gather_parts, self.parts
        if gather is None or parts.adds or parts.repeats:
            return None
        return gather(parts, form, dtype, real)

    def moved(self, move: Move) -> PartRows:
        parts = self.parts
        runs = move(parts.runs)
        sources = [_moved(s, move) if s.device != runs.device else s for s in parts.sources]
        parts = replace(
            parts,
            sources=sources,
            runs=runs,
            maps=self._maps.sent(runs.device, move),
            chosen=None if parts.chosen is None else move(parts.chosen),
            table=move(table_of(sources)),
        )
        return PartRows(parts, self._maps, self._lengths, self.exact_lengths)


def trimmed(csr: Csr) -> Plain:
    """Rows without the room that follows the last of them. It waits for the device."""
    offsets = csr.indptr.cpu().numpy()
    nnz = int(offsets[-1])
    rows = replace(csr, indices=csr.indices[:nnz], data=csr.data[:nnz])
    return Plain(rows, None if csr.device.type == "cpu" else offsets)


def _moved(source: Source, move: Move) -> Source:
    """A packed source's `columns` stay behind: they are part of its map."""
    names = ("indices", "data") if isinstance(source, Csr) else ("word_offsets", "words")
    arrays: dict[str, Any] = {name: move(getattr(source, name)) for name in ("indptr", *names)}
    return replace(source, **arrays)
