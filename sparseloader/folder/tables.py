"""`obs` and `var` as Parquet files, described in the manifest. Only what is asked for is read."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FormatError, naming
from ..store.pieces import (
    PIECE_ROWS,
    Names,
    PieceReader,
    as_index,
    categorical_type,
    frame_of,
    numbered,
    piece_lengths,
    spans,
)
from .encodings import Description, decode, from_json, is_null
from .files import StoredFile
from .urls import Url

# How pyarrow, pandas and Python refuse values or descriptions that they can't make sense of.
_REFUSALS = (
    pa.ArrowException, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError,
    ValueError,
)  # fmt: skip
_MOST_KEPT_LABELS = 1 << 10
#: A file up to this size is read whole, in one call.
_SMALL_BYTES = 1 << 20


def file_names(kind: str) -> tuple[str, str]:
    return f"{kind}.parquet", f"{kind}.categories.parquet"


def _decode_categorical(array: pa.Array, dtype: pd.CategoricalDtype, field: str) -> pd.Series:
    is_text = pa.types.is_dictionary(array.type)
    if is_text and len(array.dictionary) > len(array):  # look up only those that occur
        array = array.dictionary_decode().dictionary_encode()
    codes = (array.indices if is_text else array).fill_null(-1).to_numpy()
    if is_text:  # each row group has a dictionary of its own
        known = dtype.categories.get_indexer(array.dictionary.to_numpy(zero_copy_only=False))
        codes = np.append(known, -1).astype(np.min_scalar_type(-len(dtype.categories) - 1))[codes]
    if not np.array_equal(codes < 0, is_null(array)):
        raise FormatError(f"{field!r} has labels that aren't among its categories")
    return pd.Series(pd.Categorical.from_codes(np.array(codes), dtype=dtype), copy=False)


class _CheckedStream(io.RawIOBase):
    """A file for pyarrow, of which only the pieces that it reads are checked."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._file.n_bytes)[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(self._file.n_bytes - self._position, 0)
        raw = np.empty(left if size is None or size < 0 else min(size, left), np.uint8)
        if not len(raw):
            return b""
        self._file.read_checked(start, raw)
        self._position += len(raw)
        return raw.tobytes()


@dataclass(frozen=True, eq=False)
class TableReader(PieceReader):
    """A folder's table. It holds no open file, and notices if the folder is replaced."""

    values: StoredFile
    categories: StoredFile
    description: Description
    length: int

    @cached_property
    def names(self) -> list[Any]:
        with self._decoding():
            return [from_json(column["name"]) for column in self.description["columns"]]

    def may_mix_types(self, name: Any) -> bool:
        return bool(self.description["columns"][self.names.index(name)]["encoding"] != "text")

    @property
    def is_numbered(self) -> bool:
        return "range" in self.description

    @property
    def is_brief(self) -> bool:
        is_small = self.values.n_bytes + self.categories.n_bytes <= _SMALL_BYTES
        return isinstance(self.values.path, Url) and is_small and self.length <= PIECE_ROWS

    def known_types(self, names: Sequence[Any]) -> dict[Any, Any]:
        with self._decoding():
            wanted = {name: self.description["columns"][self.names.index(name)] for name in names}
            types = {n: np.dtype(d["dtype"]) for n, d in wanted.items() if d["encoding"] == "numpy"}
            fields = {
                n: str(d["field"]) for n, d in wanted.items() if d["encoding"] == "categorical"
            }
        if self.categories.n_bytes > _SMALL_BYTES:  # they wouldn't be kept for the next read
            return types
        found = self._categorical_types({field: wanted[name] for name, field in fields.items()})
        return types | {name: found[field] for name, field in fields.items()}

    def verify(self) -> None:
        """Check every byte, and that every value can be read."""
        self.values.check()
        self.categories.check()
        for _ in self.pieces(None, None, True):
            pass

    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        places = range(len(self.names)) if names is None else list(map(self.names.index, names))
        with self._decoding():
            levels = self.description.get("index", []) if index else []
            wanted = [*(self.description["columns"][at] for at in places), *levels]
            fields = list(dict.fromkeys(str(d["field"]) for d in wanted))
            labels = self._labels() if names is None else list(names)
            counter = self._range() if index and not levels else pd.RangeIndex(self.length)
            categorical = {str(d["field"]): d for d in wanted if d["encoding"] == "categorical"}
        dtypes = self._categorical_types(categorical)
        for start, own, length, batch in _batches(self.values, fields, self.length, rows):
            with self._decoding():
                decoded = [
                    _decode_categorical(batch[d["field"]], dtypes[d["field"]], d["field"])
                    if d["encoding"] == "categorical"
                    else decode(batch[d["field"]], d)
                    for d in wanted
                ]
                columns, own_levels = decoded[: len(places)], decoded[len(places) :]
                piece = frame_of(
                    columns,
                    labels,
                    self._index(own_levels) if levels else numbered(counter, start, own, length),
                )
            yield piece

    def _categorical_types(self, described: dict[str, Description]) -> dict[str, Any]:
        types = {field: self._kept_types.get(field) for field in described}
        if unread := [field for field, dtype in types.items() if dtype is None]:
            *_, lists = next(_batches(self.categories, unread, 1, None))
            with self._decoding():
                for field in unread:
                    labels = decode(lists[field][0].values, described[field]["categories"])
                    types[field] = categorical_type(as_index(labels), described[field]["ordered"])
                    if len(labels) <= _MOST_KEPT_LABELS:
                        self._kept_types[field] = types[field]
        return types

    @cached_property
    def _kept_types(self) -> dict[str, Any]:
        """A corpus asks each part for its types first, and later for its rows."""
        return {}

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Only the libraries can tell what a description may hold. The checksums were right, so
        the message doesn't call the folder damaged."""
        with naming(self.values.path.parent):
            try:
                yield
            except (FormatError, MemoryError):
                raise
            except _REFUSALS as error:
                raise FormatError(
                    f"this version can't decode {self.values.path.name} as the manifest describes "
                    f"it ({type(error).__name__}: {error})"
                ) from error

    def _range(self) -> pd.RangeIndex:
        with self._decoding():
            given = self.description["range"]
            start, step, name = given["start"], given["step"], from_json(given["name"])
            return pd.RangeIndex(start, start + step * self.length, step, name=name)

    def _index(self, levels: list[pd.Series]) -> pd.Index:
        names = [from_json(level["name"]) for level in self.description["index"]]
        indexes = list(map(as_index, levels, names))
        return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)

    def _labels(self) -> pd.Index:
        labels = self.description["labels"]
        kind, names = labels["kind"], from_json(labels["names"])
        if kind == "levels":
            return pd.MultiIndex.from_tuples(self.names, names=names)
        if kind == "range":
            return pd.RangeIndex(len(self.names), name=names[0])
        # pandas infers "str" from the names, unless there are none.
        dtype = {"object": object, "string": "string", "str": None if self.names else str}.get(kind)
        return pd.Index(self.names, dtype, name=names[0], tupleize_cols=False)


def _batches(
    file: StoredFile, fields: list[str], n_rows: int, rows: np.ndarray | None
) -> Iterator[tuple[int, np.ndarray | None, int, Any]]:
    """The `fields` of the rising `rows`, in one batch or more. Before each: where its span starts,
    which rows of the span it has, and how long the span is. Other row groups aren't read."""
    if not n_rows or (rows is not None and not len(rows)):
        with _reading(file):
            schema = _opened(file, n_rows).schema_arrow if fields else pa.schema([])
            yield 0, rows, 0, {name: pa.nulls(0, schema.field(name).type) for name in fields}
    elif not fields:
        lengths = piece_lengths(n_rows)
        yield from ((start, own, lengths[at], {}) for at, start, own in spans(lengths, rows))
    else:
        with _reading(file):
            parquet = _opened(file, n_rows)
            metadata = parquet.metadata
            lengths = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
            for group, top, wanted in spans(lengths, rows):
                done, end = 0, lengths[group] if wanted is None else int(wanted[-1]) + 1
                size = min(PIECE_ROWS, end)
                for batch in parquet.iter_batches(size, [group], fields, use_threads=False):
                    if wanted is None:
                        yield top + done, None, len(batch), batch
                    elif len(own := wanted[slice(*wanted.searchsorted([done, done + len(batch)]))]):
                        yield top, own, len(batch), batch.take(own - done)
                    if (done := done + len(batch)) >= end:
                        break
                else:
                    raise file.damaged(f"has {done:,} rows in a group of {lengths[group]:,}")


def _opened(file: StoredFile, n_rows: int) -> pq.ParquetFile:
    stream = _CheckedStream(file.kept_open())
    source = pa.BufferReader(stream.read()) if file.n_bytes <= _SMALL_BYTES else stream
    parquet = pq.ParquetFile(source, pre_buffer=False)
    metadata = parquet.metadata
    in_groups = sum(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))
    for found in (metadata.num_rows, in_groups):
        if found != n_rows:
            raise file.damaged(f"has {found:,} rows, not {n_rows:,}")
    return parquet


@contextmanager
def _reading(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        # pyarrow's own OSErrors have no number.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise file.damaged(f"can't be read as Parquet ({error})") from error
