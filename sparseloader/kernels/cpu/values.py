"""The transformed value of every stored entry."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..csr import Csr
from ..form import Form
from .compiler import claim, launch
from .intrinsics import advance, on_stack
from .numbers import inlined
from .threads import threads_for
from .transform import RUN, encode_run, source_arguments

_GRAIN = 64


def values(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    out = matrix.data.new_empty(matrix.nnz, dtype=dtype)
    source = source_arguments(matrix, form, real)
    launch(_values, threads_for(out.nbytes), *source, matrix.n_rows, out)
    return out


@inlined
def _values(
    work: Any, indptr: Any, indices: Any, data: Any,
    flags: int, row_factor: Any, column_factor: Any, row_scale: Any, affine: Any,
    n_rows: int, out: Any,
) -> None:  # fmt: skip
    form, scratch = (flags, row_factor, column_factor, row_scale, affine), on_stack(row_factor, RUN)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            for entry in range(indptr[row], indptr[row + 1], RUN):
                count = min(RUN, indptr[row + 1] - entry)
                encode_run(advance(out, entry), scratch, indices, data, entry, count, row, form)
        first, last = claim(work, n_rows, _GRAIN)
