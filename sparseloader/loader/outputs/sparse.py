"""Batches that keep only a row's non-zeros, as a torch CSR tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...kernels.csr import csr_tensor, offsets_of
from ...store.store import CSRStore
from ...store.window import Window
from .interface import Context, Output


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
