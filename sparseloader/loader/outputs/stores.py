"""Batches that are small stores, with their view still fused.

Rows are copied as they are stored, several batches at a launch. All that isn't a row is worked out
once for the loader, and shared by its batches.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ...kernels.csr import Csr, index_type, narrow, offsets_of
from ...kernels.form import ROW_FIELDS, Form
from ...kernels.memory import shared_empty, upload
from ...store.annotations import Table
from ...store.devices import DeviceLike, resolve_device
from ...store.layouts.plain import Plain
from ...store.layouts.untrimmed import Untrimmed
from ...store.matrix import Matrix
from ...store.pieces import InMemory
from ...store.store import CSRStore
from ...store.views.magnitudes import Bounds
from ...store.views.steps import Chain
from ...store.window import Window
from .interface import Context, Output


class StoreBatch(CSRStore):
    """A loader's batch as a store. Frameworks can pin it, move it and look through it."""

    #: The output that made it. A view of a batch has none.
    _output: Stores | None = None
    # Lightning looks for the batch size in everything that has this method.
    __iter__ = None  # type: ignore[assignment]

    def to(self, device: DeviceLike, non_blocking: bool = False) -> Self:
        """The batch on `device`. A copy to a GPU is queued, whatever `non_blocking` says."""
        target = resolve_device(device)
        if (self.device.type, target.type) == ("cpu", "cuda"):
            return self._moved(partial(upload, device=target))
        return super().to(target)

    def pin_memory(self) -> Self:
        """The batch in pinned memory, as ``DataLoader(pin_memory=True)`` asks."""
        return self._moved(lambda array: array.pin_memory()) if self.device.type == "cpu" else self

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        old = self._matrix
        form = old.form.moved(move)
        fill = None if old.fill is None else form.fill()
        return self._with(_knowing(old.layout.moved(move), form, fill, old._bounds, old.value_type))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A worker sends the rows, and of the rest only a handle.

        Sending a tensor moves it to shared memory, from a thread that runs beside the kernels. So
        none is sent that a kernel may be reading, such as the view's vectors.
        """
        output, csr = self._output, self._matrix.layout.csr
        if output is None or csr is None or get_worker_info() is None:
            return super().__reduce_ex__(protocol)
        vectors = self._matrix.form.vectors
        by_row = {name: vectors[name].numpy() for name in ROW_FIELDS if name in vectors}
        indices, data = (a if a.is_shared() else a.clone() for a in (csr.indices, csr.data))
        rows = Csr(csr.indptr.clone(), indices, data, csr.n_columns)
        var = None if self._var is output.var else self._var
        return _received, (output.pickled, rows, by_row, self._obs, var)


@dataclass(frozen=True, eq=False)
class Stores(Output):
    var: Table
    chain: Chain
    #: The view, without its vectors for rows.
    form: Form
    # What a matrix finds out about itself, by waiting for a GPU. They hold for any of its rows.
    is_shifted: bool
    bounds: Bounds
    value_type: torch.dtype
    row_bytes = 0
    needs_lengths = True

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype) -> Stores:
        """Nothing is rounded to `dtype`, since values are worked out by whatever reads the batch.
        float64 is the type that the batch then reports, and exports."""
        matrix = store._matrix
        form = replace(matrix.form, row_factor=None, row_scale=None)
        value_type = dtype if dtype == torch.float64 else matrix.value_type
        return cls(
            store._var, store._chain, form, matrix.fill is not None, matrix._bounds, value_type
        )

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[CSRStore]:
        fill, start = window.form.fill() if self.is_shifted else None, 0
        for layout, form in _copies(window, sizes, context):
            made = [self.batch(layout, form, fill)]
            rows, start = window.rows[start : start + layout.n_rows], start + layout.n_rows
            del layout, form  # no name keeps a batch, so its memory is free once the user is done
            if fill is not None and window.has_absent_rows and rows.min(initial=0) < 0:
                made = [_with_rows_of_zeros(made[0], rows < 0)]
            yield made.pop()

    def batch(self, layout: Plain, form: Form, fill: Tensor | None) -> StoreBatch:
        matrix = _knowing(layout, form, fill, self.bounds, self.value_type)
        obs = Table("obs", _numbered(layout.n_rows))
        batch = StoreBatch(matrix, obs, self.var, chain=self.chain)
        batch._output = self
        return batch

    def shaped(self, batch: CSRStore, shape: tuple[int, ...]) -> CSRStore:
        return batch  # it has two axes, so units follow one another

    @cached_property
    def pickled(self) -> _Pickled:
        data = pickle.dumps(self)
        shared = shared_empty((len(data),), torch.uint8)
        shared.numpy()[:] = np.frombuffer(data, np.uint8)
        return _Pickled(hashlib.blake2b(data).digest(), shared)


def _copies(window: Window, sizes: list[int], context: Context) -> Iterator[tuple[Plain, Form]]:
    """Each batch's rows, and their form."""
    is_exact = window.layout.exact_lengths
    if not is_exact and window.backend.NAME == "cuda":  # only the GPU knows where to cut a piece
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            csr, form = window.part(start, stop).read(context.empty)
            yield Untrimmed(csr), form
        return
    for piece, group in window.pieces(sizes):
        csr, form = piece.read(context.empty)
        offsets = piece.offsets if is_exact else csr.indptr.cpu().numpy()
        for start, stop in pairwise(accumulate(group, initial=0)):
            first, last = int(offsets[start]), int(offsets[stop])
            indptr = csr.indptr[start : stop + 1] - first
            rows = Csr(indptr, csr.indices[first:last], csr.data[first:last], csr.n_columns)
            on_host = None if indptr.is_cpu else offsets[start : stop + 1] - first
            yield Plain(rows, on_host), form.take_rows(slice(start, stop))
            del rows
        del csr  # the next piece takes its memory


def _knowing(
    layout: Any, form: Form, fill: Tensor | None, bounds: Bounds, value_type: torch.dtype
) -> Matrix:
    matrix = Matrix(layout, form)
    vars(matrix).update(fill=fill, _bounds=bounds, value_type=value_type)
    return matrix


@lru_cache(maxsize=16)
def _numbered(n_rows: int) -> InMemory:
    """A table reads a frame of its own from this, if it is asked for one."""
    return InMemory(pd.DataFrame(index=pd.RangeIndex(n_rows)))


def _with_rows_of_zeros(batch: StoreBatch, is_absent: np.ndarray) -> StoreBatch:
    """A centred view has no way to make a row of zeros, so this batch holds its values instead.
    Counting them waits for a GPU."""
    dense = batch.gather(slice(None), dtype=batch._matrix.value_type)
    dense.masked_fill_(upload(is_absent, dense.device)[:, None], 0)
    is_stored, n_columns = dense != 0, dense.shape[1]
    indices = narrow(is_stored.nonzero()[:, 1], index_type(n_columns)).contiguous()
    rows = Csr(offsets_of(is_stored.sum(1)), indices, dense[is_stored], n_columns)
    return batch._with(Matrix(Plain(rows)), chain=Chain(is_cut=True))


@dataclass(frozen=True)
class _Pickled:
    """An output in shared memory, which its receiver reads once."""

    digest: bytes
    data: Tensor = field(compare=False)


@lru_cache(maxsize=8)
def _unpickled(pickled: _Pickled) -> Stores:
    return pickle.loads(pickled.data.numpy())  # type: ignore[arg-type]


def _received(
    pickled: _Pickled, rows: Csr, by_row: dict[str, np.ndarray], obs: Table, var: Table | None
) -> StoreBatch:
    output = _unpickled(pickled)
    vectors: dict[str, Any] = {name: torch.tensor(values) for name, values in by_row.items()}
    form = replace(output.form, **vectors)
    batch = output.batch(Plain(rows), form, form.fill() if output.is_shifted else None)
    batch._obs, batch._var = obs, var or output.var
    return batch
