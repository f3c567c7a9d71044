"""Rows of a CSR matrix into a dense batch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, signed, widen
from ..form import Form
from ..interface import Gather
from .entries import transform

_GATHER_CELLS = 1 << 24


def gather(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    fill = form.fill()
    form = form.moved(lambda vector: vector.to(real))
    # Every row is padded to the longest, which keeps all shapes known without asking the device.
    longest = int(matrix.indptr.diff().max()) if matrix.nnz else 0
    steps = torch.arange(longest, device=matrix.device)
    n_rows, n_columns = matrix.n_rows, matrix.n_columns

    def run_block(rows: Tensor, out: Tensor) -> None:
        valid = ((rows >= -n_rows) & (rows < n_rows))[:, None]
        wide = out.new_zeros(len(rows), n_columns + 1)  # the padding lands in the extra column
        if fill is not None:
            wide[:, :-1] = torch.where(valid, fill.to(dtype), 0)
        if longest:
            row = rows.remainder(n_rows)[:, None]
            entry = matrix.indptr[row] + steps
            stored = valid & (entry < matrix.indptr[row + 1])
            entry.clamp_(max=matrix.nnz - 1)
            column = widen(signed(matrix.indices)[entry], torch.int64, matrix.indices.dtype)
            x = signed(matrix.data)[entry]
            y = transform(x, matrix.data.dtype, row, column, form, dtype, real)
            wide.scatter_(1, torch.where(stored, column, n_columns), y)
        out.copy_(wide[:, :-1])

    def run(rows: Tensor, out: Tensor) -> None:
        step = max(1, _GATHER_CELLS // n_columns)
        for start in range(0, len(rows), step):
            run_block(rows[start : start + step], out[start : start + step])

    return run
