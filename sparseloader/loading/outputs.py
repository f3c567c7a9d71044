"""Making a window's rows of one matrix into batches: dense, sparse or ranked."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.csr import widen
from ..kernels.memory import Recycler
from ..store.exports import csr_tensor
from .staging import Staged

# A batch that the user keeps holds on to the others of its launch.
_MAX_BATCHES_A_LAUNCH = 64


class Output(Protocol):
    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Any]:
        """One batch for each of `sizes`. Each is made when it is asked for, and then let go."""


@dataclass(frozen=True)
class Dense:
    dtype: torch.dtype

    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Tensor]:
        dtype, n_columns = self.dtype, staged.matrix.shape[1]
        gather, rows = staged.gather(dtype)
        batch_bytes = max(1, max(sizes) * n_columns * dtype.itemsize)
        together = min(max(1, staged.backend.LAUNCH_BYTES // batch_bytes), _MAX_BATCHES_A_LAUNCH)
        launches = [sizes[start : start + together] for start in range(0, len(sizes), together)]
        counts = list(map(sum, launches))
        for parts, count, chosen in zip(
            launches, counts, rows.split_with_sizes(counts), strict=True
        ):
            made = [memory.empty((count, n_columns), dtype)]
            if n_columns:
                gather(chosen, made[0])
            if len(parts) > 1:
                made = separate(made[0], parts)[::-1]
            while made:
                yield made.pop()


@dataclass(frozen=True)
class Sparse:
    dtype: torch.dtype

    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Tensor]:
        csr, form = staged.read()
        values = staged.backend.values(csr, form, self.dtype, staged.matrix.real_type(self.dtype))
        offsets = staged.offsets
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            entries = slice(int(offsets[start]), int(offsets[stop]))
            indptr = csr.indptr[start : stop + 1] - entries.start
            indices = widen(csr.indices[entries], torch.int64)
            yield csr_tensor(
                indptr, indices, values[entries].clone(), (stop - start, csr.n_columns)
            )


class RankedBatch(NamedTuple):
    """Each row's largest non-zeros, largest first, ties by column. All are `[rows, max_length]`.

    Attributes
    ----------
    columns : int64
    values : the loader's dtype
    mask : bool
        True on real entries. Elsewhere `columns` and `values` are 0.
    """

    columns: Tensor
    values: Tensor
    mask: Tensor


def separate(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Consecutive parts of a tensor that nothing else will use, each with a version counter of its
    own: with plain slices, changing one in place would spoil the backward pass of another."""
    return list(tensor.unsafe_split_with_sizes(sizes))
