"""The `obs` and `var` tables of a store, read only when they are asked for."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing
from .names import are_names, check_order

#: ``read(names)`` gives those columns, under any index; ``read(None)`` gives the whole table.
#: It must be picklable, since stores go to DataLoader workers.
ReadTable = Callable[[Sequence[str] | None], pd.DataFrame]


class Table:
    """A data frame that may still be on disk. A store and its views share one."""

    def __init__(
        self, kind: str, source: pd.DataFrame | ReadTable, names: Sequence[str] = ()
    ) -> None:
        self.kind, self._source, self._names = kind, source, list(names)
        self._length = len(source) if isinstance(source, pd.DataFrame) else None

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
        parts = given.items() if isinstance(given, Mapping) else [(None, given)]
        if self._length is None or self._length == len(self._source):  # type: ignore[arg-type]
            for name, part in parts:
                self.check_order(part, f"the new {self.kind}{'' if name is None else [name]}")
        return new

    @property
    def frame(self) -> pd.DataFrame:
        """The whole table. Users may edit it, and it matches the matrix only by position."""
        if not isinstance(self._source, pd.DataFrame):
            self._source = self._source(None)
            self._length = len(self._source)
        if len(self._source) != self._length:
            remedy = "take()" if self.kind == "obs" else "select_columns()"
            raise ValueError(
                f"{self.kind} was changed in place from {self._length:,} entries to "
                f"{len(self._source):,}, and no longer matches the matrix. Assign a whole "
                f"{self.kind} or load the store again, and filter with {remedy}."
            )
        return self._source

    def peek(self) -> pd.DataFrame:
        """The whole table. One that is still on disk stays there."""
        return self.frame if isinstance(self._source, pd.DataFrame) else self._source(None)

    def has_the_rows_of(self, other: Table) -> bool:
        """Whether that is known without reading either."""
        return self._source is other._source

    def check_order(self, value: Any, what: str) -> None:
        """Warn if `value`, which goes with this table by position, has its names reordered."""

        def labels() -> pd.Index:  # a bare matrix has none that a user's table could come from
            frame = self.peek()
            is_bare = isinstance(frame.index, pd.RangeIndex) and not len(frame.columns)
            return frame.index[:0] if is_bare else frame.index

        check_order(value, labels, what, self.kind)

    @property
    def names(self) -> list[str]:
        return list(self._source.columns) if isinstance(self._source, pd.DataFrame) else self._names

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
        source = self._source
        return (self.frame if isinstance(source, pd.DataFrame) else source([name]))[name]

    def copy(self) -> Table:
        twin = copy.copy(self)  # of the same class: a shard's table knows the whole's labels
        if isinstance(self._source, pd.DataFrame):
            twin._source = self.frame.copy()
        return twin

    def take(self, rows: np.ndarray) -> Table:
        if isinstance(self._source, pd.DataFrame):
            return Table(self.kind, self.frame.take(rows))
        return Table(self.kind, partial(_read_rows, self._source, rows), self._names)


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


def _read_rows(read: ReadTable, rows: np.ndarray, names: Sequence[str] | None) -> pd.DataFrame:
    return read(names).take(rows)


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
