"""Layouts that are drawn anew in each epoch: thinned counts, and the norms of their rows.

A view of thinned counts is fitted on epoch 0 like any other, so its form is right for all that
reads epoch 0. Only the rows' norms must follow the epoch, which `Renormalized` sees to.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr, accumulator_type, narrow
from ...kernels.draws import epoch_key
from ...kernels.form import ROW_FIELDS, Form
from ...kernels.memory import upload
from ...kernels.thinning import Thinning
from .interface import Allocate, Layout
from .parts import trimmed

Move = Callable[[Tensor], Tensor]


def is_redrawn(layout: Layout) -> bool:
    """Whether its rows depend on the epoch."""
    return layout.in_epoch(1) is not layout


class Wrapper(Layout):
    """The entries of `inner`, without the row factors that it would fold into a form."""

    def __init__(self, inner: Layout) -> None:
        self._wrap(inner)

    def _wrap(self, inner: Layout) -> None:
        self.inner, self.device, self.value_type = inner, inner.device, inner.value_type
        self.n_rows, self.n_columns = inner.n_rows, inner.n_columns
        self.nnz, self.nbytes, self.on_disk = inner.nnz, inner.nbytes, inner.on_disk
        self.is_spread, self.exact_lengths = inner.is_spread, False

    def _around(self, inner: Layout, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        other._wrap(inner)
        return other

    @property
    def offsets(self) -> np.ndarray:
        return self.inner.offsets

    @property
    def leaves(self) -> Sequence[Layout]:
        return self.inner.leaves

    @property
    def loader_device(self) -> torch.device:
        return self.inner.loader_device

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.inner.lengths(rows)

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Self:
        return self._of_rows(rows, self.inner.take(rows, allocate))

    def fetch(self, rows: np.ndarray, device: torch.device, allocate: Allocate | None) -> Self:
        return self._of_rows(rows, self.inner.fetch(rows, device, allocate))

    def _of_rows(self, rows: np.ndarray, inner: Layout) -> Self:
        """The like of this around `inner`, which has only these rows."""
        return self._around(inner)

    def moved(self, move: Move) -> Self:
        return self._around(self.inner.moved(move))

    def in_epoch(self, epoch: int) -> Self:
        return self._around(self.inner.in_epoch(epoch))

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        return self.inner.read(rows, allocate)

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        return self.inner.read_at(index, indptr, nnz, allocate)


class Thinned(Wrapper):
    """The counts of `inner`, each replaced by a binomial draw.

    Rates are in the units of kernels/thinning.py: one for each row, or the two between which each
    row's is drawn. `ids` are the rows' numbers in the whole, unless those are simply their places.
    """

    def __init__(
        self,
        inner: Layout,
        rates: Tensor | tuple[int, int],
        seed: int,
        rest: bool,
        ids: Tensor | None,
    ) -> None:
        super().__init__(inner)
        self.rates = rates if isinstance(rates, Tensor) else None
        self.limits = rates if isinstance(rates, tuple) else (0, 0)
        self.seed, self.key, self.rest, self.ids = seed, epoch_key(seed, 0), rest, ids

    def _wrap(self, inner: Layout) -> None:
        super()._wrap(inner)
        # Counts have such a type where they were taken from among other values.
        if inner.value_type.is_floating_point or inner.value_type.itemsize > 4:
            self.value_type = torch.uint32

    def _of_rows(self, rows: np.ndarray, inner: Layout) -> Self:
        ids, rates = self._ids_and_rates(upload(rows.copy(), self.device))
        return self._around(inner, ids=ids, rates=rates)

    def moved(self, move: Move) -> Self:
        ids, rates = (None if tensor is None else move(tensor) for tensor in (self.ids, self.rates))
        return self._around(self.inner.moved(move), ids=ids, rates=rates)

    def in_epoch(self, epoch: int) -> Self:
        return self._around(self.inner, key=epoch_key(self.seed, epoch))

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        """It waits for the device, to learn how many entries are left."""
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows.copy()
        counts = self._as_counts(self.inner.read(rows, allocate))
        room = self._new_rows(counts.indptr, counts.nnz, allocate)
        return trimmed(self._thin(counts, None, upload(numbers, self.device), room)).csr

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        whole = self.inner.csr
        if whole is not None and whole.data.dtype == self.value_type:
            return self._thin(whole, index, index, self._new_rows(indptr, nnz, allocate))
        counts = self._as_counts(self.inner.read_at(index, indptr, nnz, allocate))
        return self._thin(counts, None, index, counts)

    def _thin(self, counts: Csr, rows: Tensor | None, index: Tensor, out: Csr) -> Csr:
        ids, rates = self._ids_and_rates(index)
        how = Thinning(self.key, ids, *self.limits, rates, self.rest)
        return kernels.backend_for(self.device).thin(counts, rows, how, out)

    def _ids_and_rates(self, index: Tensor) -> tuple[Tensor, Tensor | None]:
        ids = index if self.ids is None else self.ids[index]
        return ids, None if self.rates is None else self.rates[index]

    def _as_counts(self, csr: Csr) -> Csr:
        if csr.data.dtype == self.value_type:
            return csr
        return replace(csr, data=narrow(csr.data, self.value_type))


class Renormalized(Wrapper):
    """`inner`, with a factor for each row that keeps its norm at `target` in every epoch.

    The norm is that of the values under `measured`, the form just after the normalising step: their
    sum, or with `power` 2 their length. That form has epoch 0's factors, so those need no change.
    """

    def __init__(self, inner: Layout, measured: Form, power: int, target: float) -> None:
        super().__init__(inner)
        self.measured, self.power, self.target, self.epoch = measured, power, target, 0

    def _of_rows(self, rows: np.ndarray, inner: Layout) -> Self:
        return self._around(inner, measured=self.measured.take_rows(upload(rows, self.device)))

    def moved(self, move: Move) -> Self:
        inner = self.inner.moved(move)
        real = accumulator_type(inner.device)
        return self._around(inner, measured=self.measured.moved(lambda v: move(v.to(real))))

    def in_epoch(self, epoch: int) -> Self:
        return self._around(self.inner.in_epoch(epoch), epoch=epoch)

    def read_through(
        self, form: Form, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None
    ) -> tuple[Csr, Form]:
        csr, earlier = self.inner.read_through(Form(), index, indptr, nnz, allocate)
        if self.epoch == 0:
            return csr, form
        measured = _times(self.measured.take_rows(index), earlier)
        backend = kernels.backend_for(self.device)
        if backend.NAME == "portable":  # it sums whole arrays, and has waited for the draw anyway
            csr = trimmed(csr).csr
        sums = backend.moments(csr, measured, 1, None)[self.power - 1]
        norms = sums if self.power == 1 else sums.sqrt()
        factors = (self.target / norms).nan_to_num_(posinf=1.0)  # a row of zeros stays one
        own = Form(row_scale=factors) if measured.log1p else Form(row_factor=factors)
        return csr, _times(_times(form, earlier), own)


def _times(form: Form, factors: Form) -> Form:
    """`form` with its row factors multiplied by those of `factors`."""
    for name in ROW_FIELDS:
        if (factor := getattr(factors, name)) is not None:
            before = getattr(form, name)
            form = replace(form, **{name: factor if before is None else before * factor})
    return form
