"""Several matrices as one, each read through a map of its columns. docs/kernels.md has more.

A kernel finds everything in two tables, so one launch serves any number of parts:

    runs      first row | source | its row there | map | copies
    table     indptr | indices or words | data or word_offsets | flags | number of words

A row is in the last run that starts at or before it. The table has a line of addresses for each
source. A run's `map` and `copies` are offsets into `maps`, or -1 for none:

    column = maps[map + stored]         where a stored column goes; `n_columns` for nowhere
    column = maps[copies + column]      the next column that repeats it; `n_columns` for none

For a packed source, `stored` is the rank: its own `columns` are already part of the map.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .csr import VALUE_TYPES, Csr, index_type
from .packed import PackedRows

Source = Csr | PackedRows

# The fields of a run and of a line of the table, repeated in cuda/parts.cuh.
FIRST_ROW, SOURCE, SOURCE_ROW, MAP, COPIES, RUN_FIELDS = range(6)
INDPTR, INDICES, DATA, FLAGS, N_WORDS, TABLE_FIELDS = range(6)
#: The flags are these two bits, and the place of the value type among `VALUE_TYPES`.
PACKED, WIDE_INDICES, TYPE_BITS = 32, 16, 15


@dataclass(frozen=True, eq=False)
class Parts:
    """Contiguous tensors on one device. The table holds addresses, so this is never pickled."""

    sources: Sequence[Source]
    #: int64 `[runs, RUN_FIELDS]`, by strictly rising first row.
    runs: Tensor
    #: Of `map_type`.
    maps: Tensor
    #: If given, row `i` is row ``chosen[i]`` of the runs. int64.
    chosen: Tensor | None
    n_rows: int
    n_columns: int
    #: It holds the values of every source, and their sums.
    value_type: torch.dtype
    #: Whether any stored column goes nowhere, several go to one column, and any run has `copies`.
    drops: bool
    adds: bool
    repeats: bool
    #: `table_of(sources)`. On the CPU, a launcher first calls `update_table`.
    table: Tensor

    @property
    def device(self) -> torch.device:
        return self.runs.device

    def update_table(self, rows: Tensor) -> None:
        """Note the present addresses of the sources that have these rows.

        torch moves a host tensor's memory when it shares it with another process.
        """
        table, arrays = self.table.numpy(), self._arrays
        used: slice | np.ndarray = slice(None)
        if len(self.sources) > len(rows) and self.n_rows:
            runs, numbers = self.runs.numpy(), rows.numpy() % self.n_rows
            numbers = numbers if self.chosen is None else self.chosen.numpy()[numbers]
            used = runs[self._first_rows.searchsorted(numbers, "right") - 1, SOURCE]
        table[used, :FLAGS] = addresses(arrays[used])

    @cached_property
    def _arrays(self) -> np.ndarray:
        return objects([array for source in self.sources for array in _arrays(source)], FLAGS)

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.ascontiguousarray(self.runs.numpy()[:, FIRST_ROW])


def map_type(n_columns: int, widest_source: int) -> torch.dtype:
    """The type of `Parts.maps`, which holds every stored column, and `n_columns` itself."""
    return index_type(max(n_columns + 1, widest_source))


def table_of(sources: Sequence[Source]) -> Tensor:
    """The int64 `[sources, TABLE_FIELDS]` table, on the host."""
    lines = [(*map(Tensor.data_ptr, _arrays(s)), _flags(s), len(_arrays(s)[1])) for s in sources]
    return torch.from_numpy(np.array(lines, np.int64).reshape(-1, TABLE_FIELDS))


def objects(tensors: Sequence[Tensor], width: int) -> np.ndarray:
    """Tensors as a `[lines, width]` array of objects, from which many can be picked at once."""
    return np.fromiter(tensors, object, len(tensors)).reshape(-1, width)


def addresses(tensors: np.ndarray) -> np.ndarray:
    """Where each of an array of tensors is now. No Python code runs for any one of them."""
    found = np.fromiter(map(Tensor.data_ptr, tensors.flat), np.int64, tensors.size)
    return found.reshape(tensors.shape)


def _arrays(source: Source) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(source, Csr):
        return source.indptr, source.indices, source.data
    return source.indptr, source.words, source.word_offsets


def _flags(source: Source) -> int:
    if isinstance(source, Csr):
        is_wide = source.indices.dtype == torch.int32
        return WIDE_INDICES * is_wide | VALUE_TYPES.index(source.data.dtype)
    return PACKED | VALUE_TYPES.index(source.value_type)
