"""How a store keeps its rows: what every layout provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr, index_type
from ...kernels.form import Form
from ...kernels.interface import Gather
from ...kernels.memory import empty, upload
from ..devices import require

if TYPE_CHECKING:
    from .stacks import Stack

#: ``allocate(shape, dtype)`` gives an uninitialised tensor on the layout's device.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Layout(ABC):
    """Canonical rows, of which any few can be had as a `Csr`.

    Row numbers are int64 numpy arrays, in range and not negative. They and the row lengths are
    known on the host, so no method waits for a GPU to learn how much to allocate.
    """

    n_rows: int
    n_columns: int
    nnz: int
    nbytes: int
    device: torch.device
    value_type: torch.dtype
    #: The whole matrix, where kernels can read it in place.
    csr: Csr | None = None
    on_disk = False
    #: Whether its rows are in the memory of several devices. `device` is then the host.
    is_spread = False
    #: How a layout that stores rows itself stores them. None for one that is made of others.
    is_packed: bool | None = None
    #: If not, `offsets`, `lengths` and `nnz` are upper bounds: reading a row may drop entries.
    exact_lengths = True

    @property
    @abstractmethod
    def offsets(self) -> np.ndarray:
        """The matrix's `indptr`, on the host."""

    @abstractmethod
    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Layout:
        """These rows in the same layout, in the memory of the same device."""

    def fetch(self, rows: np.ndarray, device: torch.device, allocate: Allocate | None) -> Layout:
        """These rising rows for a window, in whichever layout is cheapest to move to `device`."""
        return self.take(rows, allocate)

    @abstractmethod
    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        """These rows as plain arrays, which may share the layout's memory."""

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        """A copy of the rows `index`, with no wait. Only layouts in memory have this.

        `indptr` fits their `lengths`, except that a row which it gives no room is left empty.
        Without `exact_lengths`, the copy has an `indptr` of its own, and its arrays may be longer.
        """
        raise NotImplementedError

    def read_through(
        self, form: Form, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None
    ) -> tuple[Csr, Form]:
        """`read_at` with the `form` of those rows, into which a layout may fold row factors."""
        return self.read_at(index, indptr, nnz, allocate), form

    def in_epoch(self, epoch: int) -> Layout:
        """The rows that a loader reads in this epoch. All else reads those of epoch 0."""
        return self

    def _new_rows(self, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        types = (index_type(self.n_columns), self.value_type)
        n_bytes, what = nnz * sum(t.itemsize for t in types), f"A copy of {len(indptr) - 1:,} rows"
        require(n_bytes, self.device, what, "Take fewer rows at a time.")
        allocate = allocate or partial(empty, device=self.device)
        return Csr(indptr, allocate((nnz,), types[0]), allocate((nnz,), types[1]), self.n_columns)

    @abstractmethod
    def moved(self, move: Callable[[Tensor], Tensor]) -> Layout:
        """The layout with `move`, a copy to another device, applied to each array."""

    def gather(self, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather | None:
        """A gather straight from this layout, or None if rows must be `read` first."""
        if self.csr is None:
            return None
        return kernels.backend_for(self.device).gather(self.csr, form, dtype, real)

    @property
    def in_place(self) -> bool:
        """Whether the kernels of `device` can read the rows where they are."""
        return not (self.on_disk or self.is_spread)

    @property
    def leaves(self) -> Sequence[Layout]:
        """The layouts that store its rows."""
        return (self,)

    @property
    def renumbering(self) -> Tensor | None:
        """The column of each rank, if the rows are packed under other numbers than their own."""
        return None if not self.is_packed else self.take(np.zeros(0, np.int64)).renumbering

    @staticmethod
    def stack(parts: Sequence[Any]) -> Stack | None:
        """A quicker way to take rows from many layouts of this kind than to ask each of them."""
        return None

    @property
    def loader_device(self) -> torch.device:
        """Where a loader makes its batches unless it is told otherwise."""
        return self.device

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets[rows + 1] - self.offsets[rows]


def host_offsets(lengths: np.ndarray) -> np.ndarray:
    """The `indptr` of rows with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def take_ragged(
    offsets: Tensor,
    arrays: tuple[Tensor, ...],
    rows: np.ndarray,
    out_offsets: np.ndarray,
    allocate: Allocate | None,
) -> tuple[Tensor, list[Tensor]]:
    """Rows of arrays that share `offsets`: their new offsets, and the new arrays."""
    device, total = offsets.device, int(out_offsets[-1])
    n_bytes = total * sum(array.itemsize for array in arrays)
    advice = "A loader's `rows=` and a view's `fit_rows=` choose rows without copying them."
    require(n_bytes, device, f"Taking {len(rows):,} rows", advice)
    allocate = allocate or partial(empty, device=device)
    chosen, new_offsets = upload(rows, device), upload(out_offsets, device)
    taken = [allocate((total,), array.dtype) for array in arrays]
    for array, out in zip(arrays, taken, strict=True):
        kernels.backend_for(device).take(offsets, array, chosen, new_offsets, out)
    return new_offsets, taken
