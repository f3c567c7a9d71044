"""Making a window's rows of one matrix into batches: dense, sparse or ranked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import Csr, accumulator_type, csr_tensor, widen
from ..kernels.memory import Recycler, upload
from ..store.layouts.plain import drop_zeros
from ..store.matrix import Matrix
from .staging import Staged

# A batch that the user keeps holds on to the others of its launch.
_MAX_BATCHES_A_LAUNCH = 64
# BLAS picks its kernel, and so its rounding, by an operand's address. Batches all start at a
# multiple of this, or a resumed run, whose launches begin elsewhere, would end with other weights.
_ALIGNMENT = 64


class Output(Protocol):
    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Any]:
        """One batch for each of `sizes`. Each is made when it is asked for, and then let go."""


@dataclass(frozen=True)
class Dense:
    dtype: torch.dtype

    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Tensor]:
        dtype, n_columns = self.dtype, staged.matrix.shape[1]
        gather, rows = staged.gather(dtype)
        row_bytes = n_columns * dtype.itemsize
        launches = _launches(sizes, row_bytes, staged.backend.LAUNCH_BYTES)
        is_padded = len(launches) < len(sizes) and not _stay_aligned(sizes, row_bytes)
        if is_padded:
            unit = _ALIGNMENT // math.gcd(row_bytes, _ALIGNMENT)
            rows = _padded(rows, sizes, unit)
            launches = [[n for size in parts for n in (size, -size % unit)] for parts in launches]
        counts = list(map(sum, launches))
        for parts, count, chosen in zip(
            launches, counts, rows.split_with_sizes(counts), strict=True
        ):
            made = [memory.empty((count, n_columns), dtype)]
            if n_columns:
                gather(chosen, made[0])
            if len(parts) > 1:
                made = _split(made[0], parts)[:: 1 + is_padded][::-1]
            while made:
                yield made.pop()


@dataclass(frozen=True)
class Sparse:
    dtype: torch.dtype
    #: Whether a factor of zero cancels entries. Only then is a GPU asked how many are left.
    cancels: bool

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype) -> Sparse:
        form = matrix.form
        factors = (form.row_factor, form.column_factor, form.row_scale, form.column_scale)
        return cls(dtype, any(f is not None and not bool(f.all()) for f in factors))

    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[Tensor]:
        csr, form = staged.read()
        values = staged.backend.values(csr, form, self.dtype, staged.matrix.real_type(self.dtype))
        if self.cancels:
            csr = drop_zeros(replace(csr, data=values))
            values, offsets = csr.data, csr.indptr.cpu().numpy()
        else:
            offsets = staged.offsets
        # torch warns about its first CSR tensor only, and silencing that costs more than a batch.
        make = csr_tensor
        for part in _parts(csr, values, offsets, sizes):
            indices, shape = widen(part.indices, torch.int64), (part.n_rows, part.n_columns)
            yield make(part.indptr, indices, part.data.clone(), shape)
            make = _csr_tensor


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


@dataclass(frozen=True)
class Ranked:
    dtype: torch.dtype
    max_length: int
    #: The type in which values are compared: rounding them to `dtype` first would make false ties.
    exact: torch.dtype

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype, max_length: int) -> Ranked:
        stored = matrix.layout.value_type
        large = stored.itemsize > 2 and not stored.is_floating_point
        if large or torch.float64 in (dtype, matrix.value_type):
            return cls(dtype, max_length, accumulator_type(matrix.device))
        return cls(dtype, max_length, torch.float32)

    @property
    def row_bytes(self) -> int:
        return self.max_length * (9 + self.exact.itemsize)  # a column, a mask byte and a value

    def batches(self, staged: Staged, sizes: list[int], memory: Recycler) -> Iterator[RankedBatch]:
        csr, form = staged.read()
        values = staged.backend.values(csr, form, self.exact, staged.matrix.real_type(self.exact))
        launches = _launches(sizes, self.row_bytes, staged.backend.LAUNCH_BYTES)
        blocks = _parts(csr, values, staged.offsets, list(map(sum, launches)))
        for parts, block in zip(launches, blocks, strict=True):
            made = [self._rank(staged, block, memory)]
            if len(parts) > 1:
                made = list(map(RankedBatch, *(separate(whole, parts) for whole in made[0])))[::-1]
            while made:
                yield made.pop()

    def _rank(self, staged: Staged, block: Csr, memory: Recycler) -> RankedBatch:
        shape = (block.n_rows, self.max_length)
        columns, values = memory.empty(shape, torch.int64), memory.empty(shape, self.exact)
        mask = memory.empty(shape, torch.uint8).view(torch.bool)
        staged.backend.rank(block, columns, values, mask)
        return RankedBatch(columns, values.to(self.dtype), mask)


def _stay_aligned(sizes: list[int], row_bytes: int) -> bool:
    return not any(size * row_bytes % _ALIGNMENT for size in set(sizes[:-1]))


def _padded(rows: Tensor, sizes: list[int], unit: int) -> Tensor:
    """`rows`, with rows that are out of range after each batch, up to a multiple of `unit`."""
    gaps = -np.array(sizes) % unit
    places = np.arange(len(rows)) + np.repeat(np.cumsum(gaps) - gaps, sizes)
    padded = rows.new_full((len(rows) + int(gaps.sum()),), torch.iinfo(torch.int64).max)
    return padded.scatter_(0, upload(places, rows.device), rows)


def _launches(sizes: list[int], row_bytes: int, budget: int) -> list[list[int]]:
    """The sizes of the batches that each launch makes."""
    fit = budget // max(1, max(sizes) * row_bytes)
    together = min(max(1, fit), _MAX_BATCHES_A_LAUNCH)
    return [sizes[start : start + together] for start in range(0, len(sizes), together)]


def _parts(csr: Csr, values: Tensor, offsets: np.ndarray, sizes: list[int]) -> Iterator[Csr]:
    """Consecutive rows of `csr` with `values` for its data. Only their `indptr` is a copy."""
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        first, last = int(offsets[start]), int(offsets[stop])
        indptr = csr.indptr[start : stop + 1] - first
        yield Csr(indptr, csr.indices[first:last], values[first:last], csr.n_columns)


def _csr_tensor(indptr: Tensor, indices: Tensor, data: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(
        indptr, indices, data, shape, device=data.device, check_invariants=False
    )


def separate(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """`_split`, with a copy where a part of floats would not be aligned."""
    if tensor.is_floating_point():
        if not _stay_aligned(sizes, tensor.nbytes // sum(sizes)):
            return [part.clone() for part in tensor.split_with_sizes(sizes)]
        if tensor.data_ptr() % _ALIGNMENT:  # numpy's memory
            tensor = tensor.clone()
    return _split(tensor, sizes)


def _split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Consecutive parts of a tensor that nothing else will use, each with a version counter of its
    own: with plain slices, changing one in place would spoil the backward pass of another."""
    return list(tensor.unsafe_split_with_sizes(sizes))
