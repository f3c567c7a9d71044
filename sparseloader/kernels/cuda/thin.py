"""The launcher of thin.cu."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..csr import Csr, offsets_of
from ..thinning import Thinning
from . import runtime
from .launchers import C_TYPE, pointers, take

_ROWS_A_BLOCK = runtime.THREADS // 32
_UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}


def thin(matrix: Csr, rows: Tensor | None, how: Thinning, out: Csr) -> Csr:
    device, count = matrix.device, out.n_rows
    by_row = [tensor for tensor in (rows, how.ids, how.rates) if tensor is not None]
    if any((tensor.dtype, tensor.shape) != (torch.int64, (count,)) for tensor in by_row):
        raise ValueError(f"thin needs {count} int64 rows, ids and rates")
    if (out.indices.dtype, out.data.dtype) != (matrix.indices.dtype, matrix.data.dtype):
        raise ValueError("thin needs an output of the matrix's own types")
    if not out.nnz:
        return out
    name = f"thin<{C_TYPE[matrix.indices.dtype]}, {_UNSIGNED[matrix.data.itemsize]}>"
    spaced = [out.indptr.new_empty(out.nnz, dtype=array.dtype) for array in (out.indices, out.data)]
    lengths = out.indptr.new_empty(count)
    arguments = (
        *pointers(device, matrix.indptr, matrix.indices, matrix.data, rows), count, how.key,
        *pointers(device, how.ids), how.low, how.high, *pointers(device, how.rates), int(how.rest),
        *pointers(device, out.indptr, *spaced, lengths),
    )  # fmt: skip
    runtime.load("thin.cu", name, device)(-(-count // _ROWS_A_BLOCK), 0, arguments)
    indptr, in_order = offsets_of(lengths), torch.arange(count, device=device)
    for array, closed in zip(spaced, (out.indices, out.data), strict=True):
        take(out.indptr, array, in_order, indptr, closed)  # it copies the start of each room
    return replace(out, indptr=indptr)
