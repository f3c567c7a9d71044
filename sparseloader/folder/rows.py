"""Rows that stay in their files, and are checked each time they are read.

This is the one reader of a folder's matrix: a load into memory is the disk tier, read whole.
docs/format.md says what is checked in a folder with row checksums, and in one without.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from ..errors import FormatError
from ..kernels.csr import Csr, signed
from ..kernels.memory import Recycler, empty
from ..kernels.packed import PackedRows
from ..prefetch import map_ahead
from ..store.devices import require, require_values
from ..store.layouts.interface import Allocate, Layout, host_offsets
from ..store.layouts.packed import Packed
from ..store.layouts.plain import Plain
from ..store.layouts.stacks import Stack
from .files import IF_REPLACED, REMEDY, ArrayFile, as_bytes, require_unchanged
from .row_index import RowIndex
from .urls import Url

#: Larger `obsm` arrays stay on disk, and get row checksums.
RESIDENT_OBSM_BYTES = 1 << 26
#: With no row checksums, a larger matrix is read from disk without waiting for its CRCs.
_CRC_FIRST_BYTES = 1 << 30
#: What a thread reads at a time, so that the checks find it in the cache.
_COPY_BYTES = 4 << 20
#: The same at a URL, where it is many requests at once.
_FETCH_BYTES = 64 << 20
_MISMATCH = "its checksum is wrong"
_INDEX_IT = "Index it to read only some of its rows."
_HOST = torch.device("cpu")


class OnDisk(Layout):
    """The rows of a folder's `files`, plain or packed; or only those of `subset`.

    Where rows start, and their checksums, are in memory: with `lazy`, from their first use. The
    files of entries stay open if they can, and then replacing the folder is harmless. Otherwise
    it makes the next read an error. A loader makes its batches on `target` unless told otherwise.
    With `crc_first`, files that have no row checksums are checked however large they are.
    """

    on_disk = True
    _index: RowIndex | None = None

    def __init__(
        self,
        files: Mapping[str, ArrayFile],
        n_columns: int,
        value_type: torch.dtype,
        nnz: int,
        target: torch.device = _HOST,
        subset: np.ndarray | None = None,
        crc_first: bool = False,
        lazy: bool = False,
    ) -> None:
        self._arguments = (files, n_columns, value_type, nnz, target, subset, crc_first, lazy)
        self.path, self.is_packed = files["indptr"].path.parent, "words" in files
        self.device, self.n_columns, self.value_type = _HOST, n_columns, value_type
        self._target, self._subset = target, subset
        self._files = [files[n].kept_open() for n in ("indices", "data", "words") if n in files]
        self._types = [getattr(torch, file.dtype.name) for file in self._files]
        self._item_bytes = sum(file.item_bytes for file in self._files)
        self._is_remote = isinstance(self.path, Url)
        is_small = sum(file.nbytes for file in self._files) <= _CRC_FIRST_BYTES
        self._crc_first = crc_first or is_small or self._is_remote
        self._all_files, self._all_nnz = files, nnz
        self.n_rows = files["indptr"].shape[0] - 1 if subset is None else len(subset)
        if not lazy:
            self.index()

    def index(self) -> RowIndex:
        # Before Python 3.12, a cached_property would make all the parts of a corpus take turns.
        if self._index is None:
            self._index = RowIndex.read(self._all_files, self._all_nnz, self._subset)
        return self._index

    @cached_property
    def nnz(self) -> int:  # type: ignore[override]
        return self._all_nnz if self._subset is None else int(self.index().indptr[-1])

    @cached_property
    def nbytes(self) -> int:  # type: ignore[override]
        n_items = self._files[0].shape[0] if self._subset is None else int(self.index().spans[-1])
        n_bytes = n_items * self._item_bytes + 8 * (self.n_rows + 1)
        if self.is_packed:
            n_bytes += 8 * (self.n_rows + 1) + self._all_files["columns"].nbytes
        return n_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDisk, self._arguments

    @property
    def loader_device(self) -> torch.device:
        return self._target

    @property
    def renumbering(self) -> Tensor | None:
        columns = self.index().columns if self.is_packed else None
        return columns if columns is not None and len(columns) else None

    @staticmethod
    def stack(parts: Sequence[OnDisk]) -> Stack:
        from .stack import DiskStack

        return DiskStack(parts)

    @property
    def offsets(self) -> np.ndarray:
        """A copy, which is twice the size of what is kept. `lengths` needs none."""
        return self.index().indptr.astype(np.int64, copy=False)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return _lengths(self.index().indptr, rows)

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Layout:
        from ..kernels.cpu.threads import threads_for

        spans = host_offsets(_lengths(self.index().spans, rows))
        n_bytes = int(spans[-1]) * self._item_bytes
        advice = "A loader's `rows=` chooses rows without reading them."
        require(n_bytes, _HOST, f"Reading {len(rows):,} rows", advice)
        allocate = allocate or partial(empty, device=_HOST)
        arrays = [allocate((int(spans[-1]),), dtype) for dtype in self._types]
        return self._fill(arrays, rows, spans, threads_for(n_bytes))

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.take(numbers, allocate).read(slice(0, len(numbers)), allocate)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Layout:
        return self.in_memory(move(empty((0,), torch.int64, _HOST)).device)

    def in_memory(self, device: torch.device) -> Layout:
        """All the rows on `device`, in the files' layout. A GPU gets them a piece at a time."""
        require_values(device, self.value_type)
        arrays = [empty((int(self.index().spans[-1]),), dtype, device) for dtype in self._types]
        for span, pieces, _ in self._scan(arrays if device.type == "cpu" else None):
            if device.type != "cpu":
                for array, piece in zip(arrays, pieces, strict=True):
                    signed(array)[span] = signed(piece)
        indptr = self.offsets
        spans = self.index().spans.astype(np.int64, copy=False) if self.is_packed else indptr
        return self._layout(arrays, indptr, spans)

    def blocks(self) -> Iterator[Csr]:
        """All the rows in bounded memory. Damage may be noticed as late as the last block."""
        return (layout.read(slice(0, layout.n_rows)) for _, _, layout in self._scan())

    def verify(self) -> None:
        for _ in self._scan(every_byte=True):
            pass

    def _scan(
        self, into: list[Tensor] | None = None, every_byte: bool = False
    ) -> Iterator[tuple[slice, list[Tensor], Layout]]:
        """Checked runs of rows, in order, read on several threads: each one's place among the
        items, its arrays, which are those of `into` if given, and the layout over them."""
        index, is_whole, buffers = self.index(), self._subset is None, Recycler(_HOST)

        def read(bounds: tuple[int, int]) -> tuple[slice, list[Tensor], Layout]:
            spans = index.spans[bounds[0] : bounds[1] + 1].astype(np.int64)
            start, stop = int(spans[0]), int(spans[-1])
            if into is None:
                arrays = [buffers.empty((stop - start,), dtype) for dtype in self._types]
            else:
                arrays = [array[start:stop] for array in into]
            layout = self._fill(arrays, np.arange(*bounds), spans - start, 1, in_order=is_whole)
            return slice(start, stop), arrays, layout

        needs_crcs = is_whole and (every_byte or self._is_remote or index.checksums is None)
        checks = [file.running_check() for file in self._files if needs_crcs]
        entry_bytes = 1 if self.is_packed else self._item_bytes
        step = _FETCH_BYTES if self._is_remote else _COPY_BYTES
        for piece in map_ahead(read, _runs(index.indptr, step // entry_bytes), step):
            for check, array in zip(checks, piece[1], strict=False):
                check(array.numpy())
            yield piece
        if self._is_remote and not needs_crcs:
            require_unchanged(self._files)

    def _fill(
        self,
        arrays: list[Tensor],
        rows: np.ndarray,
        spans: np.ndarray,
        n_threads: int,
        in_order: bool = False,
    ) -> Layout:
        """Read `rows` into `arrays`, and check them. Whoever reads `in_order` sees to the CRCs."""
        from ..kernels.cpu.check_packed import first_fault
        from ..kernels.cpu.check_rows import first_plain_fault, row_checksums

        checksums = self.index().checksums
        starts, ends = _joined(self.index().starts[rows].astype(np.int64), spans[1:] - spans[:-1])
        if not in_order:
            for file in self._files:
                file.announce(starts, ends)
        needs_crcs = checksums is None and not in_order
        for file, array in zip(self._files, arrays, strict=True):
            read = file.read_checked_ranges if needs_crcs and self._crc_first else file.read_ranges
            read(starts, ends, array.numpy(), n_threads)
            if needs_crcs and not self._crc_first:
                file.check_if_changed(starts, ends)

        indptr = host_offsets(self.lengths(rows)) if self.is_packed else spans
        layout = self._layout(arrays, indptr, spans)
        sums = None if checksums is None else np.empty(len(rows), np.uint64)
        if isinstance(layout, Plain):
            fault = first_plain_fault(layout.csr, sums, n_threads)
        else:
            fault = first_fault(layout.packed, n_threads)
            sums = None if sums is None else row_checksums(spans, [arrays[0].numpy()], n_threads)
        if fault is None and checksums is not None and (wrong := sums != checksums[rows]).any():
            fault = int(wrong.argmax()), _MISMATCH
        if fault is not None:
            row = rows[fault[0]] if self._subset is None else self._subset[rows[fault[0]]]
            raise _damaged_row(self._files, f"row {row:,}", fault[1])
        return layout

    def _layout(
        self, arrays: list[Tensor], indptr: np.ndarray, spans: np.ndarray
    ) -> Plain | Packed:
        device, on_host = arrays[0].device, (torch.from_numpy(indptr), torch.from_numpy(spans))
        if (order := self.index().columns) is None:
            csr = Csr(on_host[0].to(device), arrays[0], arrays[1], self.n_columns)
            return Plain(csr, None if device.type == "cpu" else indptr)
        starts, word_starts, columns = (a.to(device) for a in (*on_host, order))
        rows = PackedRows(starts, word_starts, arrays[0], columns, self.n_columns, self.value_type)
        return Packed(rows, on_host)


class DiskArray(NDArrayOperatorsMixin):
    """A large `obsm` array, read-only. Indexing reads and checks just the rows that it names.

    Any other use reads the whole array, once, and goes on as numpy would.
    """

    def __init__(self, file: ArrayFile, checksums: ArrayFile | None) -> None:
        self._file, self._checksum_file = file.kept_open(), checksums and checksums.kept_open()
        self.shape, self.dtype, self.nbytes = file.shape, file.dtype, file.nbytes
        self.ndim, self.size = len(file.shape), math.prod(file.shape)
        self.path = file.path.parent

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskArray, (self._file, self._checksum_file)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} in {self._file.path}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if "_whole" in vars(self):
            return self._whole[key]
        if isinstance(first, slice):
            return self._read(np.arange(*first.indices(len(self))))[:, *rest]
        rows = np.asarray(first)
        if rows.dtype == bool and rows.shape == self.shape[:1]:
            rows = np.flatnonzero(rows)
        if rows.dtype.kind not in "iu":
            return self._whole[key]
        if rows.size and not -len(self) <= int(rows.min()) <= int(rows.max()) < len(self):
            raise IndexError(f"a row number is out of range for {len(self):,} rows")
        distinct, places = np.unique(rows.astype(np.int64) % len(self), return_inverse=True)
        return self._read(distinct)[places.reshape(rows.shape), *rest]

    def take(self, indices: Any, axis: int | None = None, **options: Any) -> Any:
        if axis == 0 and not options:
            return self[np.asarray(indices)]
        return self._whole.take(indices, axis, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = self._file.read(_INDEX_IT) if copy else self._whole
        return whole.astype(self.dtype if dtype is None else dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, DiskArray) for out in options.get("out", ())):
            raise ValueError("output array is read-only")
        arrays = (x._whole if isinstance(x, DiskArray) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def verify(self) -> None:
        self._file.check()
        if self._checksum_file is not None:
            for bounds in _array_runs(self._file):
                self._read(np.arange(*bounds))

    @cached_property
    def _whole(self) -> np.ndarray:
        array = self._file.read(_INDEX_IT)
        array.flags.writeable = False
        return array

    @cached_property
    def _checksums(self) -> np.ndarray | None:
        return None if self._checksum_file is None else self._checksum_file.read()

    def _read(self, rows: np.ndarray) -> np.ndarray:
        from ..kernels.cpu.check_rows import row_checksums
        from ..kernels.cpu.threads import threads_for

        file, n_bytes = self._file, len(rows) * self._file.item_bytes
        require(n_bytes, _HOST, f"Reading {len(rows):,} rows of {file.path}", "Take fewer.")
        out, n_threads = np.empty((len(rows), *self.shape[1:]), self.dtype), threads_for(n_bytes)
        starts, ends = _joined(rows, np.ones(len(rows), np.int64))
        file.announce(starts, ends)
        if self._checksums is None:
            file.read_checked_ranges(starts, ends, out, n_threads)
            return out
        file.read_ranges(starts, ends, out, n_threads)
        sums = row_checksums(np.arange(len(rows) + 1), [out], n_threads)
        if (wrong := sums != self._checksums[rows]).any():
            raise _damaged_row([file], f"row {rows[wrong][0]:,} of {file.path.name}", _MISMATCH)
        return out


def checksums_of(files: list[ArrayFile], offsets: np.ndarray | None) -> Iterator[np.ndarray]:
    """The row checksums of files just written, in pieces. Without `offsets`, a row is one item."""
    from ..kernels.cpu.check_rows import row_checksums

    def summed(bounds: tuple[int, int]) -> np.ndarray:
        first, last = bounds
        spans = np.arange(first, last + 1) if offsets is None else offsets[first : last + 1]
        arrays = [np.empty((spans[-1] - spans[0], *f.shape[1:]), f.dtype) for f in files]
        for file, array in zip(files, arrays, strict=True):
            file.read_into(int(file.positions(spans[0])), as_bytes(array))
        return row_checksums(spans - spans[0], arrays, 1)

    most = _COPY_BYTES // sum(file.item_bytes for file in files)
    runs = _array_runs(files[0]) if offsets is None else _runs(offsets, most)
    return map_ahead(summed, runs, _COPY_BYTES)


def _lengths(offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.subtract(offsets[rows + 1], offsets[rows], dtype=np.int64)


def _runs(offsets: np.ndarray, most: int) -> list[tuple[int, int]]:
    """Runs of all rows: of at most `most` rows and `most` items each, or of one longer row."""
    bounds, most = [0], max(most, 1)
    while (first := bounds[-1]) < len(offsets) - 1:
        limit = min(int(offsets[first]) + most, int(offsets[-1]))
        last = int(offsets.searchsorted(offsets.dtype.type(limit), side="right")) - 1
        bounds.append(min(max(last, first + 1), first + most))
    return list(pairwise(bounds))


def _array_runs(file: ArrayFile) -> list[tuple[int, int]]:
    n_rows = file.shape[0]
    return list(
        pairwise([*range(0, n_rows, max(_COPY_BYTES // max(file.item_bytes, 1), 1)), n_rows])
    )


def _joined(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of ranges. Those that follow each other in a file are one read."""
    ends = starts + lengths
    is_edge = np.ones(len(starts) + 1, bool)
    np.not_equal(starts[1:], ends[:-1], out=is_edge[1:-1])
    return starts[is_edge[:-1]], ends[is_edge[1:]]


def _damaged_row(files: list[ArrayFile], row: str, cause: str) -> FormatError:
    for file in files:
        if file.has_changed:
            return file.changed(f"was changed after it was opened, and {row} is damaged: {cause}")
    folder = files[0].path.parent
    remedy = f"{REMEDY} {IF_REPLACED}" if isinstance(folder, Url) else REMEDY
    return FormatError(f"{row} is damaged: {cause}. {remedy}", source=folder)
