"""Dense rows of a matrix, on request."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Gather
from ..kernels.memory import Recycler, upload
from .devices import require
from .indexing import device_rows
from .matrix import Matrix


def dense_rows(
    matrix: Matrix, rows: Any, dtype: torch.dtype, out: Tensor | None, check: bool, memory: Recycler
) -> Tensor:
    """`CSRStore.gather`."""
    (n_rows, n_columns), device = matrix.shape, matrix.device
    direct = matrix.gather(dtype)
    gather = direct or _by_blocks(matrix, dtype)
    numbers = device_rows(rows, n_rows, device if direct else torch.device("cpu"), check)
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
        gather(numbers if flat else numbers.view(-1), out if flat else out.view(-1, n_columns))
    return out


def _by_blocks(matrix: Matrix, dtype: torch.dtype) -> Gather:
    """The gather of a layout whose rows must first be unpacked or read.

    That takes their lengths, so this one is given its rows on the host.
    """
    n_rows, real = matrix.shape[0], matrix.real_type(dtype)

    def run(rows: Tensor, out: Tensor) -> None:
        numbers = rows.numpy()
        valid = (-n_rows <= numbers) & (numbers < n_rows)
        places = np.flatnonzero(valid)
        if not valid.all():
            out.zero_()
        for block in matrix.blocks(numbers[valid] % max(n_rows, 1)):
            # The rows between this block's that were out of range get a number that still is.
            chosen = places[block.span] - places[block.span.start]
            local = np.full(chosen[-1] + 1, len(chosen))
            local[chosen] = np.arange(len(chosen))
            gather = matrix.backend.gather(block.csr, block.form, dtype, real)
            gather(upload(local, out.device), out[places[block.span.start] :][: len(local)])

    return run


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
