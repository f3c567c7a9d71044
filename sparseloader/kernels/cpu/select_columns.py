"""Choosing and reordering columns: count each row's survivors, then place them.

A row's survivors are marked in a bitmap of the new columns and read back in order, so that no
sort is needed however the columns are reordered or repeated.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..csr import Csr, index_type, offsets_of
from ..portable.blocks import column_targets
from .compiler import claim, launch
from .intrinsics import Pointer, on_stack, trailing_zeros
from .numbers import inlined
from .threads import threads_for
from .transform import RUN

_GRAIN = 64
_WORD_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def select_columns(matrix: Csr, columns: Tensor) -> Csr:
    starts, targets = column_targets(columns, matrix.n_columns)
    copies = starts.diff().to(torch.int32)
    n_threads, source = threads_for(matrix.nbytes), (matrix.indptr, matrix.indices, matrix.n_rows)
    lengths = matrix.indptr.new_empty(matrix.n_rows)
    launch(_count, n_threads, *source, copies, lengths)
    indptr = offsets_of(lengths)
    indices = indptr.new_empty(int(indptr[-1]), dtype=index_type(len(columns)))
    data = matrix.data.new_empty(len(indices))
    if len(data):
        word = _WORD_OF_SIZE[data.itemsize]
        selection = (copies, starts, targets, len(columns))
        launch(
            _place,
            n_threads,
            *source,
            matrix.data.view(word),
            *selection,
            indptr,
            indices,
            data.view(word),
        )
    return Csr(indptr, indices, data, len(columns))


@inlined
def _count(
    work: Pointer, indptr: Pointer, indices: Pointer, n_rows: int, copies: Pointer, lengths: Pointer
) -> None:
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            length = 0
            for entry in range(indptr[row], indptr[row + 1]):
                length += copies[indices[entry]]
            lengths[row] = length
        first, last = claim(work, n_rows, _GRAIN)


@inlined
def _place(
    work: Pointer, indptr: Pointer, indices: Pointer, n_rows: int, data: Pointer,
    copies: Pointer, starts: Pointer, targets: Pointer, n_new: int,
    out_indptr: Pointer, out_indices: Pointer, out_data: Pointer,
) -> None:  # fmt: skip
    marks, origin = np.zeros(n_new // 64 + 1, np.uint64), np.empty(n_new, np.int64)
    survivors = on_stack(indptr, RUN)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            for start in range(indptr[row], indptr[row + 1], RUN):
                count = 0
                for entry in range(start, min(start + RUN, indptr[row + 1])):
                    survivors[count] = entry  # no branch: which entries survive is unpredictable
                    count += copies[indices[entry]] != 0
                for k in range(count):
                    column = indices[survivors[k]]
                    for at in range(starts[column], starts[column + 1]):
                        marks[targets[at] >> 6] |= np.uint64(1) << np.uint64(targets[at] & 63)
                        origin[targets[at]] = survivors[k]
            at, w = out_indptr[row], 0
            while at < out_indptr[row + 1]:
                word, marks[w] = marks[w], 0
                while word:
                    new = 64 * w + trailing_zeros(word)
                    out_indices[at], out_data[at] = new, data[origin[new]]
                    word &= word - np.uint64(1)
                    at += 1
                w += 1
        first, last = claim(work, n_rows, _GRAIN)
