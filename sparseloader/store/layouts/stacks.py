"""Parts that store their rows alike, from all of which rows are copied in one go."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...kernels.csr import Csr
from ...kernels.packed import PackedRows
from ...kernels.parts import Source, addresses, objects
from ..devices import require
from .interface import Allocate, Layout, host_offsets
from .packed import Packed

_HOST = torch.device("cpu")


def stack_of(parts: Sequence[Layout]) -> Stack:
    first = parts[0]
    if len(parts) > 1 and first.in_place and first.device == _HOST:
        return HostStack(parts)
    return first.stack(parts) or Stack(parts)


class Stack:
    """Parts of the same layout, tier, value type and index type. This one asks each in turn."""

    def __init__(self, parts: Sequence[Layout]) -> None:
        self.parts, self.n_columns = parts, max(part.n_columns for part in parts)

    def take(self, numbers: np.ndarray, rows: np.ndarray, allocate: Allocate) -> Source:
        """Row ``rows[k]`` of part ``numbers[k]``, on the host, under its stored columns or ranks.

        The rows are in order of part, and there is at least one.
        """
        if numbers[0] == numbers[-1] and self.parts[0].device == _HOST:
            return stored(self.parts[numbers[0]].take(rows, allocate))
        edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        taken = (self.parts[numbers[a]].take(rows[a:b]) for a, b in pairwise(edges))
        pieces = [_arrays(stored(piece.moved(Tensor.cpu))) for piece in taken]
        by_array = [[array.numpy() for array in arrays] for arrays in zip(*pieces, strict=True)]
        indptr, spans = (host_offsets(np.concatenate([*map(np.diff, a)])) for a in by_array[:2])
        joined = [allocate((int(spans[-1]),), array.dtype) for array in pieces[0][2:]]
        for arrays, out in zip(by_array[2:], joined, strict=True):
            np.concatenate(arrays, out=out.numpy())
        return self._source(indptr, spans, joined)

    def _source(self, indptr: np.ndarray, spans: np.ndarray, arrays: list[Tensor]) -> Source:
        """The rows whose `_arrays` these are."""
        first, offsets = self.parts[0], torch.from_numpy(indptr)
        if not first.is_packed:
            return Csr(offsets, arrays[0], arrays[1], self.n_columns)
        words = (torch.from_numpy(spans), arrays[0], offsets[:0])
        return PackedRows(offsets, *words, self.n_columns, first.value_type)


class HostStack(Stack):
    """Parts in host memory, whose rows are copied from their addresses."""

    def __init__(self, parts: Sequence[Layout]) -> None:
        super().__init__(parts)
        tensors = [array for part in parts for array in _arrays(stored(part))]
        self._tensors = objects(tensors, len(tensors) // len(parts))

    def take(self, numbers: np.ndarray, rows: np.ndarray, allocate: Allocate) -> Source:
        from ...kernels.cpu.many_arrays import copy_ranges, look_up

        used, places = np.unique(numbers, return_inverse=True)
        indptrs, offsets, *arrays = addresses(self._tensors[used])[places].T
        sizes = np.full_like(rows, 8)
        indptr = host_offsets(look_up(indptrs, sizes, rows + 1) - look_up(indptrs, sizes, rows))
        starts = look_up(offsets, sizes, rows)
        spans = host_offsets(look_up(offsets, sizes, rows + 1) - starts)
        types = [tensor.dtype for tensor in self._tensors[0, 2:]]
        n_bytes = int(spans[-1]) * sum(dtype.itemsize for dtype in types)
        require(n_bytes, _HOST, f"Taking {len(rows):,} rows", "Take fewer rows at a time.")
        taken = [allocate((int(spans[-1]),), dtype) for dtype in types]
        for array, out in zip(arrays, taken, strict=True):
            copy_ranges(array + starts * out.itemsize, spans, out)
        return self._source(indptr, spans, taken)


def _arrays(source: Source) -> tuple[Tensor, ...]:
    """Its `indptr`, where each row starts in the arrays that follow, and those arrays."""
    if isinstance(source, Csr):
        return source.indptr, source.indptr, source.indices, source.data
    return source.indptr, source.word_offsets, source.words


def stored(layout: Layout) -> Source:
    """The arrays of a plain or packed layout in memory."""
    source = layout.packed if isinstance(layout, Packed) else layout.csr
    assert source is not None
    return source
