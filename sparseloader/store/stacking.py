"""Several tables as one, whose columns are read only when they are asked for, part by part."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, groupby
from typing import Any

import numpy as np
import pandas as pd

from ..errors import warn
from ..prefetch import Ahead
from .annotations import Table
from .pieces import (
    Names,
    PieceReader,
    frame_of,
    joined_column,
    numbered,
    piece_lengths,
    spans,
)
from .uniting import Union, are_telling, first_values, repeated_name, stand_in, telling_values

PART_COLUMN = "part"
#: Tables at a URL that are read at a time.
_AT_ONCE = 16


def concat_obs(tables: Sequence[Table], parts: Sequence[Any]) -> Table:
    """The rows of `tables` in order, with the categorical column "part", which holds `parts`.

    Nothing is read yet, and later edits of a table don't show. A column "part" that the tables
    have is kept as "part_before", with a warning unless this function made it.
    """
    readers = [table.copy().reader for table in tables]
    taken, renamed = {name for reader in readers for name in reader.names}, {}
    if PART_COLUMN in taken:
        renamed[PART_COLUMN] = earlier = f"{PART_COLUMN}_before"
        while earlier in taken:
            renamed[PART_COLUMN] = earlier = f"{earlier}_"
        for table, part in zip(tables, parts, strict=True):
            if PART_COLUMN in table.names and not table.names_parts:
                warn(
                    f"the part {part!r} has a column {PART_COLUMN!r} of its own, which is now "
                    f"obs[{earlier!r}]. obs[{PART_COLUMN!r}] names the part that a row is in."
                )
                break
    table = Table("obs", Stacked(readers, PART_COLUMN, parts, renamed))
    table.names_parts = True
    return table


class Stacked(PieceReader):
    """`tables` end to end, with a last column `label` that gives each row its one of `parts`.

    Their columns are matched by name, after those in `renamed` have got their new names.
    """

    def __init__(
        self,
        tables: Sequence[PieceReader],
        label: str,
        parts: Sequence[Any],
        renamed: Mapping[Any, Any],
    ) -> None:
        self._tables, self._label = list(tables), label
        self._lengths = [table.length for table in tables]
        self.length = sum(self._lengths)
        codes, categories = pd.Index(list(parts), tupleize_cols=False).factorize()
        self._parts = pd.Categorical.from_codes(codes, categories)
        lists = dict.fromkeys(tuple(table.names) for table in tables)
        for names in lists:
            if len(set(names)) < len(names):
                raise repeated_name(next(name for name in names if names.count(name) > 1))
        #: Each column's name in the tables, by its name here.
        self._stored = {renamed.get(name, name): name for name in chain.from_iterable(lists)}
        self._filled = [at for at, length in enumerate(self._lengths) if length] or [0]
        self._unions: dict[Any, Union] = {}
        #: An empty index of the whole's type and names, and whether row numbers become text in it.
        self._index_type: tuple[pd.Index, bool] | None = None

    @property
    def names(self) -> list[Any]:
        return [*self._stored, self._label]

    @property
    def is_numbered(self) -> bool:
        return all(self._tables[at].is_numbered for at in self._filled)

    @property
    def leaves(self) -> list[PieceReader]:
        return [leaf for table in self._tables for leaf in table.leaves]

    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        names = self.names if names is None else list(names)
        stored = list(dict.fromkeys(self._stored[name] for name in names if name != self._label))
        reads_index = index and not self.is_numbered
        unsettled = [name for name in stored if name not in self._unions]
        self._settle(unsettled, reads_index and self._index_type is None)

        def read(at: int, start: int, own: np.ndarray | None) -> Iterator[pd.DataFrame]:
            done = 0
            for piece in self._read(at, stored, own, reads_index):
                length, given = len(piece), dict(piece.items())
                columns = [self._column(name, at, given, length) for name in names]
                if reads_index:
                    labels = self._index(at, piece.index)
                elif own is None:
                    labels = pd.RangeIndex(start + done, start + done + length)
                else:
                    labels = numbered(pd.RangeIndex(self.length), start, own[done:][:length], 0)
                yield frame_of(columns, names, labels)
                done += length

        found = spans(self._lengths, rows)
        yield from self._each(read, chain([next(found, (0, 0, rows))], found))

    def _each(self, read: Callable[..., Iterator[Any]], calls: Iterable[Any]) -> Iterator[Any]:
        """All that ``read(table's number, ...)`` gives for each of `calls`, in order."""
        for is_brief, some in groupby(calls, lambda call: self._tables[call[0]].is_brief):
            if is_brief:
                with closing(Ahead(lambda call: [*read(*call)], some, _AT_ONCE, _AT_ONCE)) as ahead:
                    yield from chain.from_iterable(ahead)
            else:
                yield from chain.from_iterable(read(*call) for call in some)

    def _read(
        self, at: int, names: list[Any], rows: np.ndarray | None, index: bool
    ) -> Iterator[pd.DataFrame]:
        """Pieces of one table, with those of `names` that it has. For none it isn't touched."""
        table = self._tables[at]
        has = set(table.names)
        if (own := [name for name in names if name in has]) or index:
            return table.pieces(own, rows, index)
        lengths = piece_lengths(table.length if rows is None else len(rows)) or [0]
        return (pd.DataFrame(index=pd.RangeIndex(length)) for length in lengths)

    def _column(self, name: Any, at: int, given: dict[Any, pd.Series], length: int) -> pd.Series:
        if name == self._label:
            return pd.Series(self._parts[at : at + 1].repeat(length), copy=False)
        stored = self._stored[name]
        return self._unions[stored].piece(at, given.get(stored), length)

    def _settle(self, names: list[Any], index: bool) -> None:
        """Find these columns' types, and the index's. As a rule, each table's first row tells."""
        if not names and not index:
            return
        seen: dict[Any, Any] = {}

        def look(at: int, table: PieceReader) -> Iterator[tuple[dict[Any, pd.Series], Any]]:
            own = [name for name in names if name in table.names]
            types = table.known_types(own) if table.length else {}
            head = {n: s for n, t in types.items() if (s := _stand_in(t, seen)) is not None}
            labels = None
            if (unknown := [name for name in own if name not in head]) or index:
                row = next(table.pieces(unknown, np.arange(min(table.length, 1)), index))
                head |= {n: _shared(_firsts(table, n, first), seen) for n, first in row.items()}
                labels = row.index
            yield head, labels

        heads, labels = zip(*self._each(look, enumerate(self._tables)), strict=True)
        if index:
            filled = [(self._tables[at].is_numbered, labels[at]) for at in self._filled]
            as_text = not all(pd.api.types.is_integer_dtype(own) for _, own in filled)
            first, *others = (i.astype(str) if as_text and counts else i for counts, i in filled)
            self._index_type = first.append(others)[:0], as_text
        for name in names:
            columns = firsts = [head.pop(name, None) for head in heads]
            if not are_telling(firsts):
                columns = [
                    first
                    if first is None or not len(first)
                    else telling_values(_column_pieces(table, name), firsts)
                    for table, first in zip(self._tables, firsts, strict=True)
                ]
            self._unions[name] = Union.of(columns, self._lengths)

    def _index(self, at: int, own: pd.Index) -> pd.Index:
        assert self._index_type is not None
        whole, as_text = self._index_type
        if not len(own):
            return whole
        if isinstance(whole, pd.MultiIndex):
            levels = [_typed(own.get_level_values(k), t) for k, t in enumerate(whole.dtypes)]
            return pd.MultiIndex.from_arrays(levels, names=whole.names)
        own = own.astype(str) if as_text and self._tables[at].is_numbered else own.to_flat_index()
        return _typed(own, whole.dtype).rename(whole.name)


def _typed(index: pd.Index, dtype: Any) -> pd.Index:
    if isinstance(dtype, pd.CategoricalDtype):  # `astype` ignores the order of unordered categories
        return pd.CategoricalIndex(index.astype(object), dtype=dtype)
    return pd.Index(index.astype(dtype).array, dtype=dtype, tupleize_cols=False)


def _firsts(table: PieceReader, name: Any, first_row: pd.Series) -> pd.Series:
    """A column's `first_values`. It is read past its first row only if it must be."""
    firsts = first_values(first_row)
    may_mix = first_row.dtype == object and table.may_mix_types(name)
    if may_mix or not len(firsts):
        for piece in _column_pieces(table, name):
            firsts = first_values(joined_column([firsts, first_values(piece)]))
            if len(firsts) > may_mix:
                break
    return firsts


def _stand_in(dtype: Any, seen: dict[Any, Any]) -> pd.Series | None:
    """`stand_in`, made once for the tables that share a type."""
    is_labelled = isinstance(dtype, pd.CategoricalDtype)
    key = ("type", id(dtype.categories), dtype.ordered) if is_labelled else ("type", dtype.str)
    if key not in seen:
        seen[key] = stand_in(dtype), dtype  # which keeps its id in use
    return seen[key][0]


def _shared(firsts: pd.Series, seen: dict[Any, Any]) -> pd.Series:
    """`firsts` or its like from another table, since a Series for each would take kilobytes."""
    if not isinstance(firsts.dtype, pd.CategoricalDtype):
        return firsts
    values = firsts.array
    return seen.setdefault((id(values.categories), values.ordered, *values.codes.tolist()), firsts)


def _column_pieces(table: PieceReader, name: Any) -> Iterator[pd.Series]:
    return (piece.iloc[:, 0] for piece in table.pieces([name], None, False))
