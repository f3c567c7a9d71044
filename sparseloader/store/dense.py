"""Dense rows on request: `store[rows]`, and a plain `DataLoader` over a store."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.memory import Recycler, upload
from ..kernels.torch_private import collated_type
from .devices import require
from .indexing import device_rows
from .matrix import Matrix


def dense_rows(
    matrix: Matrix, rows: Any, dtype: torch.dtype, out: Tensor | None, check: bool, memory: Recycler
) -> Tensor:
    """`CSRStore.gather`."""
    (n_rows, n_columns), device = matrix.shape, matrix.device
    gather = matrix.gather(dtype)
    # Rows that must first be unpacked or read are sized on the host.
    numbers = device_rows(rows, n_rows, device if gather else torch.device("cpu"), check)
    shape = (*numbers.shape, n_columns)
    if out is None:
        what = f"A dense batch of {numbers.numel():,} x {n_columns:,}"
        require(math.prod(shape) * dtype.itemsize, device, what, "Take fewer rows at a time.")
        out = memory.empty(shape, dtype)
    else:
        _check_out(out, shape, dtype, device)
        torch.autograd.graph.increment_version(out)  # autograd can't see a kernel's writes
    if out.numel():
        flat = numbers.ndim == 1
        arrays = (numbers, out) if flat else (numbers.view(-1), out.view(-1, n_columns))
        (gather or partial(_through_windows, matrix))(*arrays)
    return out


def _through_windows(matrix: Matrix, rows: Tensor, out: Tensor) -> None:
    """As a gather does, it counts negative rows from the end, and zeroes those out of range."""
    numbers, n_rows = rows.numpy(), matrix.shape[0]
    valid = (-n_rows <= numbers) & (numbers < n_rows)
    if valid.any():
        matrix.write_dense(np.where(valid, numbers, numbers[valid.argmax()]) % n_rows, out)
    if not valid.all():
        out.index_fill_(0, upload(np.flatnonzero(~valid), out.device), 0)


def _check_out(out: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and these rows need {shape}")
    if out.dtype != dtype:
        raise ValueError(f"out is {out.dtype} and dtype is {dtype}: pass dtype=out.dtype")
    if out.device != device:
        raise ValueError(f"out is on {out.device} and the store on {device}")
    if out.layout != torch.strided or not out.is_contiguous() or out.is_neg():
        raise ValueError("out must be a dense, contiguous tensor")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out must not require a gradient")


class GatheredRows(list[Tensor]):
    """Lets a plain `DataLoader` yield a gathered batch without stacking it again.

    It hands what `__getitems__` returns to a collate function, which expects a list of rows and
    picks a method by the type of the first. So the rows are real views, for any collate function of
    the user's, and the first has a type of its own, for which the default one returns the batch.
    """

    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense.unbind())
        if self and _FIRST_ROW is not None:
            self[0] = self[0].as_subclass(_FIRST_ROW)
        self.dense, self.original = dense, tuple(self)


def _whole_batch(rows: Any) -> Tensor | None:
    untouched = (
        isinstance(rows, GatheredRows)
        and len(rows) == len(rows.original)
        and all(map(operator.is_, rows, rows.original))
    )
    return rows.dense if untouched else None


_FIRST_ROW = collated_type(_whole_batch)
