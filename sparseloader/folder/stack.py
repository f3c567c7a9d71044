"""Rows of many folders on disk, read and checked in one go however many folders they are in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..kernels.cpu.check_packed import first_fault
from ..kernels.cpu.check_rows import first_plain_fault, row_checksums
from ..kernels.cpu.many_arrays import FILE_FIELDS, announce, can_read_files, look_up, read_files
from ..kernels.cpu.threads import threads_for
from ..kernels.csr import Csr
from ..kernels.parts import Source
from ..store.devices import require
from ..store.layouts.interface import Allocate, host_offsets
from ..store.layouts.stacks import Stack
from .rows import OnDisk

_HOST = torch.device("cpu")
_STARTS, _SPANS, _INDPTR, _CHECKSUMS = range(4)


class DiskStack(Stack):
    """It makes the checks that each part would. Where one fails, or a part has no row checksums or
    is at a URL, the parts are asked in turn, and they say what is wrong."""

    parts: Sequence[OnDisk]

    def __init__(self, parts: Sequence[OnDisk]) -> None:
        super().__init__(parts)
        count, n_files = len(parts), len(parts[0]._files)
        self._widths = np.array([part.n_columns for part in parts])
        # A part is entered below when it is first read, since its index may be read only then.
        self._is_entered, self._is_ordinary = np.zeros((2, count), bool)
        #: For each array of a part's `RowIndex`, its address and the size of its items.
        self._addresses, self._sizes = np.zeros((2, 4, count), np.int64)
        #: For each of a part's files, its fields for the kernel, and where its array starts.
        self._files = np.zeros((n_files, count, FILE_FIELDS), np.int64)
        self._firsts = np.zeros((n_files, count), np.int64)
        self._owners: list[object] = []

    def take(self, numbers: np.ndarray, rows: np.ndarray, allocate: Allocate) -> Source:
        if numbers[0] != numbers[-1] and can_read_files():
            for number in np.unique(numbers[~self._is_entered[numbers]]):
                self._enter(number)
            if self._is_ordinary[numbers].all() and (taken := self._read(numbers, rows, allocate)):
                return taken
        return super().take(numbers, rows, allocate)

    def _enter(self, number: int) -> None:
        part = self.parts[number]
        index = part.index()
        if index.checksums is not None and isinstance(part.path, Path):
            arrays = (index.starts, index.spans, index.indptr, index.checksums)
            self._addresses[:, number] = [array.ctypes.data for array in arrays]
            self._sizes[:, number] = [array.itemsize for array in arrays]
            for at, file in enumerate(part._files):
                path = np.frombuffer(os.fsencode(str(file.path)) + b"\0", np.uint8)
                descriptor = -1 if file._held is None else file._held.descriptor
                stamp = [n - (n >> 63 << 64) * (n > 0) for n in file._first_stamp or ()]  # as int64
                self._files[at, number] = descriptor, path.ctypes.data, *stamp
                self._firsts[at, number] = file.offset
                self._owners.append(path)
            self._owners.append(index)
            self._is_ordinary[number] = True
        self._is_entered[number] = True

    def _read(self, numbers: np.ndarray, rows: np.ndarray, allocate: Allocate) -> Source | None:
        """The rows, or None if anything is amiss."""

        def items(array: int, which: np.ndarray) -> np.ndarray:
            return look_up(self._addresses[array][numbers], self._sizes[array][numbers], which)

        first, starts = self.parts[0], items(_STARTS, rows)
        spans = indptr = host_offsets(items(_SPANS, rows + 1) - items(_SPANS, rows))
        if first.is_packed:
            indptr = host_offsets(items(_INDPTR, rows + 1) - items(_INDPTR, rows))
        n_bytes = int(spans[-1]) * first._item_bytes
        advice = "A loader's `rows=` chooses rows without reading them."
        require(n_bytes, _HOST, f"Reading {len(rows):,} rows", advice)
        arrays = [allocate((int(spans[-1]),), dtype) for dtype in first._types]

        # Rows that follow each other in a file are one read.
        follows = (np.diff(numbers) == 0) & (np.diff(starts) == np.diff(spans[:-1]))
        edges = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
        which, reads = numbers[edges[:-1]], []
        for files, firsts, array in zip(self._files, self._firsts, arrays, strict=True):
            begins = firsts[which] + starts[edges[:-1]] * array.itemsize
            offsets = spans[edges] * array.itemsize
            announce(files, which, begins, begins + np.diff(offsets))
            reads.append((files, which, begins, offsets, array))
        if not all(read_files(*read) for read in reads):
            return None

        taken, widths = self._source(indptr, spans, arrays), self._widths[numbers]
        n_threads, sums = threads_for(n_bytes), np.empty(len(rows), np.uint64)
        if isinstance(taken, Csr):
            filled = np.diff(indptr) > 0
            last_columns = taken.indices.numpy()[indptr[1:][filled] - 1]
            is_wide = (last_columns >= widths[filled]).any()
            fault = first_plain_fault(taken, sums, n_threads) or is_wide
        else:
            fault = first_fault(taken, n_threads, widths)
            sums = row_checksums(spans, [arrays[0].numpy()], n_threads)
        return None if fault or (sums.view(np.int64) != items(_CHECKSUMS, rows)).any() else taken
