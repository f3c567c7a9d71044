"""Rows that agree on some `obs` columns.

There may be a hundred million rows, so codes stay narrow, and whatever is wider is made in pieces.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..errors import listing
from ..store.labels import encode_labels
from ..store.store import CSRStore

_PIECE = 1 << 18


def pieces(n_rows: int, least: int = 0) -> Iterator[slice]:
    """``range(n_rows)`` in pieces, which are at least as long as a table that each one costs."""
    step = max(_PIECE, least)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def count_labels(codes: np.ndarray, n_labels: int) -> np.ndarray:
    """How many rows have each code. The count of -1 comes last, so that codes index the result."""
    counts = np.zeros(n_labels + 1, np.int64)
    for piece in pieces(len(codes), n_labels):
        counts += np.bincount(np.add(codes[piece], 1, dtype=np.int64), minlength=n_labels + 1)
    return np.roll(counts, -1)


def column_names(argument: str, given: Any) -> tuple[Any, ...]:
    """One name or several, each once."""
    if isinstance(given, Set):  # its order differs from one process to the next
        given = sorted(given, key=str)
    names = [given] if isinstance(given, str | int | np.integer) else given
    if not isinstance(names, list | tuple | pd.Index) or not all(
        isinstance(name, Hashable) for name in names
    ):
        raise TypeError(
            f"{argument} takes the names of obs columns, not {type(given).__name__}. Give labels "
            "to the store first, as in store.obs['name'] = labels."
        )
    return tuple(dict.fromkeys(names))


def control_values(control: Any) -> dict[Any, list[Any]]:
    """For each column, the values that a control row may have."""
    if not isinstance(control, Mapping) or not control:
        raise TypeError(f"control must be a dict such as {{'pert': 'ctrl'}}, not {control!r}")
    values = {}
    for name, given in control.items():
        given = given.tolist() if isinstance(given, np.ndarray | Tensor) else given
        is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        values[name] = list(given) if is_several else [given]
    return values


class Labels:
    """The labels of the loader's `rows`, or of all rows. Each column is read once.

    A missing label counts as one more label.
    """

    def __init__(self, store: CSRStore, rows: np.ndarray | None = None) -> None:
        self.rows, self.n_store_rows, self.shard = rows, len(store), store._matrix.shard
        self._obs, self._length = store._obs, len(store if rows is None else rows)
        self._columns: dict[Any, tuple[np.ndarray, list[Any]]] = {}

    def __len__(self) -> int:
        return self._length

    @property
    def place(self) -> str:
        """Which rows these are, for a message."""
        shard = self.shard
        whole = "the store" if shard is None else f"shard {shard.rank} of {shard.world_size}"
        return whole if self.rows is None else f"`rows` of {whole}"

    def column(self, name: Any) -> tuple[np.ndarray, list[Any]]:
        """A code for each of the rows, -1 for missing, and the names behind the codes."""
        if name not in self._columns:
            codes, names = encode_labels(self._obs.column(name))
            self._columns[name] = codes if self.rows is None else codes[self.rows], names
        return self._columns[name]

    def among(self, positions: np.ndarray) -> Labels:
        """The labels of just these of the rows, in the columns that have been read."""
        some = copy(self)
        some._length = len(positions)
        some._columns = {name: (c[positions], known) for name, (c, known) in self._columns.items()}
        return some

    def combine(self, names: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """An int32 group for each of the rows, and the position of one row of each group.

        Groups are numbered in the order of their labels, by the first column first.
        """
        digits = [(codes, len(known) + 1) for codes, known in map(self.column, names)]
        if math.prod(base for _, base in digits) >= 2**63:
            leading, examples = self.combine(names[:-1])
            digits = [(leading, len(examples) + 1), digits[-1]]

        def keys(piece: slice) -> np.ndarray:
            number = np.zeros(piece.stop - piece.start, np.int64)
            for codes, base in digits:  # from -1 to `base - 2`, which sorts like any digit
                number *= base
                number += codes[piece]
            return number

        found = [pd.unique(keys(piece)) for piece in pieces(len(self))]
        present = pd.Index(np.sort(pd.unique(np.concatenate([np.empty(0, np.int64), *found]))))
        del found
        groups, examples = np.empty(len(self), np.int32), np.empty(len(present), np.int64)
        for piece in pieces(len(self)):
            groups[piece] = numbers = present.get_indexer(keys(piece))
            examples[numbers] = np.arange(piece.start, piece.stop)
        return groups, examples

    def matching(self, control: Mapping[Any, list[Any]]) -> np.ndarray:
        """Which of the rows have, in every column of `control`, one of its values."""
        mask = np.ones(len(self), bool)
        for name, values in control.items():
            codes, names = self.column(name)
            found = self.codes_of(name, values)
            unknown = [value for value, code in zip(values, found, strict=True) if code is None]
            if unknown and self.shard is None:  # other shards may have them
                raise ValueError(
                    f"control has {listing(unknown)}, which obs[{name!r}] doesn't hold. "
                    f"Available: {listing(names, 50)}"
                )
            is_wanted = np.zeros(len(names) + 1, bool)
            is_wanted[[code for code in found if code is not None]] = True
            mask &= is_wanted[codes]
        return mask

    def codes_of(self, name: Any, values: Iterable[Any]) -> list[int | None]:
        """The code of each value in a column: -1 for None or NaN, and None if it has none."""
        known = {label: code for code, label in enumerate(self.column(name)[1])}

        def code_of(value: Any) -> int | None:
            if isinstance(value, float) and abs(value) < 1e38 and value not in known:
                value = float(np.float32(value))  # a dose of 0.1, in a float32 column
            return -1 if pd.isna(value) is True else known.get(value)

        return list(map(code_of, values))

    def at(self, names: Sequence[Any], position: int) -> tuple[Any, ...]:
        """One row's labels, with None for a missing one."""
        columns = map(self.column, names)
        return tuple(
            None if codes[position] < 0 else known[codes[position]] for codes, known in columns
        )

    def describe(self, names: Sequence[Any], positions: np.ndarray, most: int = 8) -> str:
        """Some rows' labels, for a message."""
        shown = [
            ", ".join(f"{n}={v!r}" for n, v in zip(names, self.at(names, position), strict=True))
            for position in positions[:most]
        ]
        rest = f", ... ({len(positions):,} in all)" if len(positions) > most else ""
        return ", ".join(f"({labels})" for labels in shown) + rest
