"""Batches that keep only a row's non-zeros: as a torch CSR tensor, or ranked by value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.csr import Csr, accumulator_type, csr_tensor, offsets_of
from ...kernels.interface import Backend
from ...store.store import CSRStore
from ...store.window import Window
from .interface import Context, Output, launches, separate


@dataclass(frozen=True)
class Sparse(Output):
    dtype: torch.dtype
    #: Whether a factor of zero cancels entries. Only then is a GPU asked how many are left.
    cancels: bool
    row_bytes = 0
    needs_lengths = True

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype) -> Sparse:
        matrix = store._matrix
        matrix.require_sparse("output='csr'")
        form = matrix.form
        factors = (form.row_factor, form.column_factor, form.row_scale, form.column_scale)
        return cls(dtype, any(f is not None and not bool(f.all()) for f in factors))

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[Tensor]:
        # torch warns about its first CSR tensor only, and silencing that costs more than a batch.
        make, n_columns = csr_tensor, window.layout.n_columns
        for plain, group in window.unpacked(sizes, context.scratch):
            write, offsets = plain.sparse_rows(self.dtype), plain.offsets
            on_device = plain.indptr
            for start, stop in pairwise(accumulate(group, initial=0)):
                first, last = int(offsets[start]), int(offsets[stop])
                arrays = [on_device[start : stop + 1] - first]
                # torch's own memory, since it resizes these when the batch is changed in place.
                types = (torch.int64, self.dtype)
                arrays += [on_device.new_empty(last - first, dtype=dtype) for dtype in types]
                write(plain.index[start:stop], *arrays)
                if self.cancels:
                    keep = arrays[2] != 0
                    kept = keep.nonzero()[:, 0]
                    arrays = [offsets_of(keep)[arrays[0]], arrays[1][kept], arrays[2][kept]]
                yield make(arrays.pop(0), arrays.pop(0), arrays.pop(0), (stop - start, n_columns))
                make = _csr_tensor

    def shaped(self, batch: Tensor, shape: tuple[int, ...]) -> Tensor:
        return batch  # torch's batched CSR needs equally many entries in each unit


def _csr_tensor(indptr: Tensor, indices: Tensor, data: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(
        indptr, indices, data, shape, device=data.device, check_invariants=False
    )


class RankedBatch(NamedTuple):
    """Each row's largest non-zeros, largest first, ties by column. All are `[rows, max_length]`.

    Attributes
    ----------
    columns : int64
    values : the loader's dtype
    mask : bool
        True on real entries. Elsewhere `columns` and `values` are 0.
    """

    columns: Tensor
    values: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Ranked(Output):
    dtype: torch.dtype
    max_length: int
    #: The type in which values are compared: rounding them to `dtype` first would make false ties.
    exact: torch.dtype
    needs_lengths = True

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype, max_length: int) -> Ranked:
        matrix = store._matrix
        matrix.require_sparse("output='ranked'")
        stored = matrix.layout.value_type
        large = stored.itemsize > 2 and not stored.is_floating_point
        if large or torch.float64 in (dtype, matrix.value_type):
            return cls(dtype, max_length, accumulator_type(matrix.device))
        return cls(dtype, max_length, torch.float32)

    @property
    def row_bytes(self) -> int:
        return self.max_length * (9 + self.exact.itemsize)  # a column, a mask byte and a value

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[RankedBatch]:
        if self.exact.itemsize > accumulator_type(window.layout.device).itemsize:  # sent to mps
            yield from replace(self, exact=torch.float32).batches(window, sizes, context)
            return
        backend, real = window.backend, window.matrix.real_type(self.exact)
        for piece, group in window.pieces(sizes):
            (csr, form), offsets = piece.read(context.scratch), piece.offsets
            values = backend.values(csr, form, self.exact, real)
            start = 0
            for parts in launches(group, self.row_bytes, backend.LAUNCH_BYTES):
                stop = start + sum(parts)
                entries = slice(int(offsets[start]), int(offsets[stop]))
                indptr = csr.indptr[start : stop + 1] - entries.start
                block = Csr(indptr, csr.indices[entries], values[entries], csr.n_columns)
                made, start = [self._rank(backend, block, context)], stop
                if len(parts) > 1:
                    made = list(map(RankedBatch, *(separate(whole, parts) for whole in made[0])))
                while made:
                    yield made.pop(0)
            del csr, values, block  # the next piece takes their memory

    def _rank(self, backend: Backend, block: Csr, context: Context) -> RankedBatch:
        shape = (block.n_rows, self.max_length)
        columns, values = context.empty(shape, torch.int64), context.empty(shape, self.exact)
        mask = context.empty(shape, torch.uint8).view(torch.bool)
        backend.rank(block, columns, values, mask)
        return RankedBatch(columns, values.to(self.dtype), mask)
