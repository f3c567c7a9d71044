"""Tables that are read a piece at a time, so that memory doesn't grow with their length."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

#: The most rows in a piece, and the rows in a row group of a folder's Parquet files.
PIECE_ROWS = 1 << 16
#: Each piece that waits for others takes some kilobytes, however short it is.
_MOST_WAITING = 128

Names = Sequence[Any] | None

_LABELS: WeakValueDictionary[Any, pd.Index] = WeakValueDictionary()


class PieceReader(ABC):
    """Where a table's rows come from. It holds no open file, and it can be pickled."""

    length: int

    @property
    @abstractmethod
    def names(self) -> list[Any]:
        """The columns' names, known without reading any."""

    @property
    def is_numbered(self) -> bool:
        """Whether the whole table has a `RangeIndex`."""
        return False

    @property
    def leaves(self) -> list[PieceReader]:
        """The readers in which its rows really are."""
        return [self]

    @property
    def is_brief(self) -> bool:
        """Whether it is small and at a URL, so that reading it is mostly waiting for replies."""
        return False

    @abstractmethod
    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        """The columns `names` of the `rows`, in one frame or more. None stands for all.

        `rows` rise strictly. Every piece has the types and categories of the whole table. Without
        `index` a piece may have any index. With it, a piece of all rows has a `RangeIndex` exactly
        if the table `is_numbered`.
        """

    def may_mix_types(self, name: Any) -> bool:
        """Whether this column, if it holds Python objects, may hold others than text."""
        return True

    def known_types(self, names: Sequence[Any]) -> dict[Any, Any]:
        """The types of those of these columns for which no row need be read."""
        return {}


@dataclass(frozen=True, eq=False)
class InMemory(PieceReader):
    frame: pd.DataFrame

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self.frame)

    @property
    def names(self) -> list[Any]:
        return list(self.frame.columns)

    @property
    def is_numbered(self) -> bool:
        return isinstance(self.frame.index, pd.RangeIndex)

    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        places = slice(None) if names is None else list(map(self.names.index, names))
        for start in range(0, max(self.length if rows is None else len(rows), 1), PIECE_ROWS):
            span = slice(start, start + PIECE_ROWS)
            yield self.frame.iloc[span if rows is None else rows[span]].iloc[:, places]


@dataclass(frozen=True, eq=False)
class Taken(PieceReader):
    """Some rows of another table. Unless they rise, they are all in memory while they're read."""

    whole: PieceReader
    rows: np.ndarray

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self.rows)

    @property
    def names(self) -> list[Any]:
        return self.whole.names

    @property
    def leaves(self) -> list[PieceReader]:
        return self.whole.leaves

    def may_mix_types(self, name: Any) -> bool:
        return self.whole.may_mix_types(name)

    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        wanted = self.rows if rows is None else self.rows[rows]
        if (wanted[1:] > wanted[:-1]).all():
            pieces = self.whole.pieces(names, wanted, index)
        else:
            distinct, places = np.unique(wanted, return_inverse=True)
            found = end_to_end(self.whole.pieces(names, distinct, index))
            pieces = InMemory(found).pieces(None, places, index)
        for piece in pieces:
            if index and isinstance(piece.index, pd.RangeIndex):  # these rows are evenly spaced
                piece.index = pd.Index(piece.index.to_numpy(), name=piece.index.name)
            yield piece


def spans(
    lengths: Iterable[int], rows: np.ndarray | None
) -> Iterator[tuple[int, int, np.ndarray | None]]:
    """Those of consecutive runs that have some of the rising `rows`: each one's number, its first
    row, and the wanted rows counted from there (None for all of them)."""
    start = 0
    for number, length in enumerate(lengths):
        own = None if rows is None else rows[slice(*rows.searchsorted([start, start + length]))]
        if length and (own is None or len(own)):
            yield number, start, None if own is None else own - start
        start += length


def piece_lengths(length: int, most: int | None = None) -> list[int]:
    most = most or PIECE_ROWS
    return [min(most, length - start) for start in range(0, length, most)]


def numbered(whole: pd.RangeIndex, start: int, rows: np.ndarray | None, length: int) -> pd.Index:
    """The piece of a numbered index for a span that `spans` gave."""
    if rows is None:
        return whole[start : start + length]
    return pd.Index(whole.start + whole.step * (start + rows.astype(np.int64)), name=whole.name)


def end_to_end(pieces: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The pieces of one table as one frame. Unlike `pandas.concat`, it changes no type."""
    first, *others = frames = list(pieces)
    if not others:
        return first
    if isinstance(first.index, pd.RangeIndex):
        index = first.index.append([frame.index for frame in others])
    else:
        levels = [
            as_index(joined_column([as_column(f.index, level) for f in frames]), name)
            for level, name in enumerate(first.index.names)
        ]
        index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    columns = zip(*([column for _, column in frame.items()] for frame in frames), strict=True)
    return frame_of([joined_column(column) for column in columns], first.columns, index)


def lengthened(pieces: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The pieces of one table, with short ones put together."""
    waiting, n_rows = [], 0
    for piece in pieces:
        waiting.append(piece)
        n_rows += len(piece)
        if 2 * n_rows >= PIECE_ROWS:
            long, waiting, n_rows = end_to_end(waiting), [], 0
            yield long
        elif len(waiting) > _MOST_WAITING:
            waiting = [end_to_end(waiting)]
    if waiting:
        yield end_to_end(waiting)


def joined_column(pieces: Sequence[pd.Series]) -> pd.Series:
    """Pieces of one type, end to end."""
    dtype = pieces[0].dtype
    if isinstance(dtype, pd.CategoricalDtype):  # pandas would compare each piece's categories
        codes = np.concatenate([piece.array.codes for piece in pieces])
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), copy=False)
    return pd.concat(pieces, ignore_index=True)


def frame_of(columns: Sequence[pd.Series], labels: Sequence[Any], index: pd.Index) -> pd.DataFrame:
    """A frame of columns that are numbered from 0. Its labels may repeat."""
    frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)))
    if not isinstance(labels, pd.Index):
        labels = pd.Index(labels, None if labels else object, tupleize_cols=False)
    frame.index, frame.columns = index, labels
    return frame


def categorical_type(labels: pd.Index, ordered: bool) -> pd.CategoricalDtype:
    """The type with these categories. Tables that have the same text for them share one index, so
    that thousands of parts hold their labels once."""
    if labels.inferred_type == "string" and len(labels) <= PIECE_ROWS:  # True would pass for 1
        labels = _LABELS.setdefault((labels.dtype, labels.name, *labels.tolist()), labels)
    return pd.CategoricalDtype(labels, ordered)


def as_index(column: pd.Series, name: Any = None) -> pd.Index:
    return pd.Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def as_column(index: pd.Index, level: int = 0) -> pd.Series:
    values = index.get_level_values(level)
    return pd.Series(values.array, dtype=values.dtype, copy=False)
