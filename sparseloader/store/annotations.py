"""The `obs` and `var` tables of a store, read only when they are asked for."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing
from .names import are_names, check_order
from .pieces import InMemory, Names, PieceReader, Taken, end_to_end, joined_column


class Table:
    """A data frame that may still be on disk. A store and its views share one."""

    #: Whether `concat_obs` made its column "part".
    names_parts = False
    #: The folder of the corpus that its rows were loaded from.
    corpus: Path | None = None

    def __init__(self, kind: str, source: pd.DataFrame | PieceReader) -> None:
        self.kind, self._source = kind, source
        self.length = len(source) if isinstance(source, pd.DataFrame) else source.length

    @classmethod
    def of(cls, kind: str, given: Any, length: int) -> Table:
        """A checked copy of a user's frame or dict; a numbered, empty table for None."""
        what = "rows" if kind == "obs" else "columns"
        if given is None:
            given = {}
        if isinstance(given, Mapping):
            _check_same_order(kind, given)
            given = {name: _as_column(values) for name, values in given.items()}
            for name, values in given.items():
                if np.ndim(values) != 1 or len(values) != length:
                    raise ValueError(
                        f"{kind}[{name!r}] has shape {np.shape(values)}, for {length:,} {what}"
                    )
            given = pd.DataFrame(given, index=pd.RangeIndex(length))
        if not isinstance(given, pd.DataFrame):
            raise TypeError(f"{kind} must be a DataFrame or a dict, not {type(given).__name__}")
        if len(given) != length:
            raise ValueError(f"{kind} has {len(given):,} entries, for {length:,} {what}")
        return cls(kind, given.copy())

    def replaced_by(self, given: Any, length: int) -> Table:
        """`Table.of`, with a warning if what is given has this table's names in another order."""
        new = Table.of(self.kind, given, length)
        new.corpus = self.corpus
        parts = given.items() if isinstance(given, Mapping) else [(None, given)]
        if not isinstance(self._source, pd.DataFrame) or self.length == len(self._source):
            for name, part in parts:
                self.check_order(part, f"the new {self.kind}{'' if name is None else [name]}")
        return new

    @property
    def frame(self) -> pd.DataFrame:
        """The whole table. Users may edit it, and it matches the matrix only by position."""
        if not isinstance(self._source, pd.DataFrame):
            self._source = self.peek()
        if len(self._source) != self.length:
            remedy = "take()" if self.kind == "obs" else "select_columns()"
            raise ValueError(
                f"{self.kind} was changed in place from {self.length:,} entries to "
                f"{len(self._source):,}, and no longer matches the matrix. Assign a whole "
                f"{self.kind} or load the store again, and filter with {remedy}."
            )
        return self._source

    def peek(self) -> pd.DataFrame:
        """The whole table. One that is still on disk stays there."""
        return self.frame if isinstance(self._source, pd.DataFrame) else end_to_end(self.pieces())

    @property
    def reader(self) -> PieceReader:
        return InMemory(self.frame) if isinstance(self._source, pd.DataFrame) else self._source

    def pieces(self, names: Names = None, *, index: bool = True) -> Iterator[pd.DataFrame]:
        """These columns, by default all, in runs of rows that have the types of the whole."""
        return self.reader.pieces(names, None, index)

    @property
    def index(self) -> pd.Index:
        """The rows' names, read alone if the table hasn't been."""
        if isinstance(self._source, pd.DataFrame):
            return self.frame.index
        return end_to_end(self.pieces([])).index

    def has_the_rows_of(self, other: Table) -> bool:
        """Whether that is known without reading either."""
        return self._source is other._source

    def check_order(self, value: Any, what: str) -> None:
        """Warn if `value`, which goes with this table by position, has its names reordered."""

        def labels() -> pd.Index:  # a bare matrix has none that a user's table could come from
            index = self.index
            return index[:0] if isinstance(index, pd.RangeIndex) and not self.names else index

        check_order(value, labels, what, self.kind)

    @property
    def names(self) -> list[str]:
        source = self._source
        return list(source.columns) if isinstance(source, pd.DataFrame) else source.names

    def column(self, name: str) -> pd.Series:
        """One column to take labels or numbers from. A subclass may make labels categorical."""
        return self.stored_column(name)

    def stored_column(self, name: str) -> pd.Series:
        """One column as it is, read alone if the table hasn't been."""
        if name not in self.names:
            raise KeyError(
                f"{self.kind} has no column {name!r}. Available: {listing(self.names, 50)}"
            )
        if self.names.count(name) > 1:
            raise ValueError(f"{self.kind} has several columns named {name!r}")
        if isinstance(self._source, pd.DataFrame):
            return self.frame[name]
        pieces = [piece.iloc[:, 0] for piece in self.pieces([name], index=False)]
        return joined_column(pieces).rename(name)

    def copy(self) -> Table:
        twin = copy.copy(self)  # of the same class: a shard's table knows the whole's labels
        if isinstance(self._source, pd.DataFrame):
            twin._source = self.frame.copy()
        return twin

    def take(self, rows: np.ndarray) -> Table:
        """These rows, numbered from 0. Of a table on disk, no others are ever read."""
        source = self._source
        if isinstance(source, pd.DataFrame):
            taken = Table(self.kind, self.frame.take(rows))
        elif isinstance(source, Taken):
            taken = Table(self.kind, Taken(source.whole, source.rows[rows]))
        else:
            taken = Table(self.kind, Taken(source, rows))
        taken.names_parts, taken.corpus = self.names_parts, self.corpus
        return taken

    def shard(self, rows: np.ndarray) -> Table:
        """`take` for one rank: labels get the codes that they have in the whole."""
        return _ShardTable(self, rows)


class _ShardTable(Table):
    def __init__(self, whole: Table, rows: np.ndarray) -> None:
        vars(self).update(vars(whole.take(rows)))
        self._whole = whole

    def column(self, name: str) -> pd.Series:
        own = super().column(name)
        is_text = own.dtype.kind == "O" and not isinstance(own.dtype, pd.CategoricalDtype)
        if is_text and name in self._whole.names:
            pieces = self._whole.pieces([name], index=False)
            distinct = joined_column([piece.iloc[:, 0].drop_duplicates() for piece in pieces])
            labels = pd.Categorical(distinct).categories
            if own.dropna().isin(labels).all():
                return own.astype(pd.CategoricalDtype(labels))
        return own


class RowArrays(UserDict[str, Any]):
    """`obsm` as users see it: an array that is on disk is read when they ask for it."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.data = arrays

    def __getitem__(self, name: str) -> Any:
        try:
            return np.asarray(self.data[name])
        except MemoryError:  # its rows can still be had by indexing it
            return self.data[name]


def nullable_type(dtype: Any) -> Any:
    """The type that holds the same values and missing ones, where pandas would otherwise cast."""
    if isinstance(dtype, np.dtype) and dtype.kind in "iub":
        return pd.array(np.empty(0, dtype)).dtype
    return dtype


def take_with_gaps(frame: pd.DataFrame, numbers: np.ndarray, names: pd.Index) -> pd.DataFrame:
    """These rows under new names. -1 is a missing row; integers and booleans stay what they are."""
    frame = frame.reset_index(drop=True)
    if (numbers < 0).any():
        for at, dtype in enumerate(frame.dtypes):
            frame.isetitem(at, frame.iloc[:, at].astype(nullable_type(dtype)))
    return frame.reindex(numbers).set_axis(names)


def _as_column(values: Any) -> Any:
    """Values by position: a Series would otherwise be aligned by its labels."""
    if isinstance(values, pd.Series):
        return values.array
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def _check_same_order(kind: str, columns: Mapping[Any, Any]) -> None:
    """Columns go side by side by position, so Series among them should agree on their order."""
    named = [(k, v) for k, v in columns.items() if isinstance(v, pd.Series) and are_names(v.index)]
    for name, values in named[1:]:
        check_order(values, lambda: named[0][1].index, f"{kind}[{name!r}]", kind)
