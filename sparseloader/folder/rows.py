"""A layout whose rows stay in their files, and are checked each time they are read."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError
from ..kernels.csr import Csr, signed
from ..kernels.memory import Recycler, empty
from ..store.devices import require
from ..store.layouts.interface import Allocate, Layout, host_offsets

_COPY_BYTES = 32 << 20
_HOST = torch.device("cpu")


class OpenArray:
    """A 1-D array from byte `start` of a file. It stays open, so replacing the file is harmless."""

    def __init__(
        self, path: Path, start: int, dtype: torch.dtype, length: int, identity: Any = None
    ) -> None:
        self.path, self.start, self.dtype, self.length = path.absolute(), start, dtype, length
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        status = os.fstat(self.descriptor)
        self._identity = (status.st_ino, status.st_size, status.st_mtime_ns)
        if identity not in (None, self._identity):
            raise FormatError(f"{path} has changed since it was opened. Load the store again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenArray, (self.path, self.start, self.dtype, self.length, self._identity)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The array, if it is one of int64 offsets, mapped into memory."""
        with open(self.descriptor, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, "<i8", "r", self.start, (self.length,)))

    def byte_ranges(
        self, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[int, np.ndarray, np.ndarray]:
        size = self.dtype.itemsize
        return self.descriptor, self.start + starts * size, self.start + ends * size


class Assembler(Protocol):
    """What the files' own layout, plain or packed, makes of rows that were read from them."""

    def build(self, indptr: np.ndarray, spans: np.ndarray, arrays: list[Tensor]) -> Layout:
        """A layout over `arrays`, on their device."""

    def check(self, layout: Layout, rows: np.ndarray) -> None:
        """Raise `FormatError` unless this host layout of the files' `rows` is canonical."""


class OnDisk(Layout):
    """Row `i` of the files is ``array[spans[i]:spans[i + 1]]`` of each of `arrays`.

    In the plain layout `spans` is `indptr` itself. `subset`, if given, picks this layout's rows
    from those of the files. A loader makes its batches on `target` unless told otherwise.
    """

    on_disk = True

    def __init__(
        self,
        indptr: OpenArray,
        spans: OpenArray,
        arrays: tuple[OpenArray, ...],
        assembler: Assembler,
        target: torch.device,
        subset: np.ndarray | None = None,
    ) -> None:
        self._indptr, self._spans, self._arrays = indptr, spans, arrays
        self._assembler, self._subset = assembler, subset
        self.device, self._target = _HOST, target
        none = np.zeros(1, np.int64)
        bare = assembler.build(none, none, [empty((0,), a.dtype, _HOST) for a in arrays])
        self.n_columns, self.value_type = bare.n_columns, bare.value_type
        self.n_rows = indptr.length - 1 if subset is None else len(subset)
        self.nnz = int(self.offsets[-1])
        self._item_bytes = sum(array.dtype.itemsize for array in arrays)
        items = arrays[0].length if subset is None else int(self._span_lengths(subset).sum())
        self.nbytes = (
            bare.nbytes + items * self._item_bytes + self.n_rows * (8 if spans is indptr else 16)
        )

    @property
    def loader_device(self) -> torch.device:
        return self._target

    @property
    def offsets(self) -> np.ndarray:
        """Unchecked, if they are the file's own: good for planning, and not for addressing."""
        return self._indptr.offsets if self._subset is None else self._subset_offsets

    @cached_property
    def _subset_offsets(self) -> np.ndarray:
        assert self._subset is not None
        return host_offsets(self._entry_lengths(self._subset))

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Layout:
        return self._fetch(rows if self._subset is None else self._subset[rows], allocate)[0]

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.take(numbers, allocate).read(slice(0, len(numbers)), allocate)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Layout:
        return self.in_memory(move(empty((0,), torch.int64, _HOST)).device)

    def in_memory(self, device: torch.device) -> Layout:
        """All the rows on `device`, in the files' layout, by way of a bounded host buffer."""
        rows = np.arange(self.n_rows) if self._subset is None else self._subset
        indptr, spans = (
            host_offsets(self._entry_lengths(rows)),
            host_offsets(self._span_lengths(rows)),
        )
        arrays = [empty((int(spans[-1]),), array.dtype, device) for array in self._arrays]
        buffers, start = Recycler(_HOST), 0
        while start < len(rows):
            limit = spans[start] + _COPY_BYTES // self._item_bytes
            stop = max(start + 1, int(np.searchsorted(spans, limit, side="right")) - 1)
            for array, piece in zip(
                arrays, self._fetch(rows[start:stop], buffers.empty)[1], strict=True
            ):
                signed(array)[spans[start] : spans[stop]] = signed(piece)
            start = stop
        return self._assembler.build(indptr, spans, arrays)

    def _fetch(self, rows: np.ndarray, allocate: Allocate | None) -> tuple[Layout, list[Tensor]]:
        """These rows of the files, checked: as a layout, and as the arrays that it is over."""
        from ..kernels.cpu.read_ranges import announce, read_ranges

        indptr, spans = (
            host_offsets(self._entry_lengths(rows)),
            host_offsets(self._span_lengths(rows)),
        )
        total, advice = int(spans[-1]), "A loader's `rows=` chooses rows without reading them."
        require(total * self._item_bytes, _HOST, f"Reading {len(rows):,} rows", advice)
        allocate = allocate or partial(empty, device=_HOST)
        taken = [allocate((total,), array.dtype) for array in self._arrays]

        # Rows that follow each other in the files are one read.
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts = self._spans.offsets[rows[firsts]]
        ends = starts + np.diff(spans[np.append(firsts, len(rows))])
        for array in self._arrays:
            announce(*array.byte_ranges(starts, ends))
        for array, out in zip(self._arrays, taken, strict=True):
            try:
                read_ranges(*array.byte_ranges(starts, ends), out)
            except EOFError:
                raise FormatError(f"{array.path} was cut short after it was opened") from None
        layout = self._assembler.build(indptr, spans, taken)
        self._assembler.check(layout, rows)
        return layout, taken

    def _entry_lengths(self, rows: np.ndarray) -> np.ndarray:
        return _checked_lengths(self._indptr, rows, int(self._indptr.offsets[-1]), self.n_columns)

    def _span_lengths(self, rows: np.ndarray) -> np.ndarray:
        return _checked_lengths(self._spans, rows, self._arrays[0].length, self._arrays[0].length)


def _checked_lengths(file: OpenArray, rows: np.ndarray, end: int, longest: int) -> np.ndarray:
    starts, ends = file.offsets[rows], file.offsets[rows + 1]
    wrong = (starts < 0) | (ends < starts) | (ends > end) | (ends - starts > longest)
    if wrong.any():
        raise FormatError(
            f"{file.path} is damaged: the offsets of row {rows[wrong.argmax()]:,} fall, or lie "
            "outside the data. `sparseloader verify` checks the whole folder."
        )
    return ends - starts
