"""Many sources as one: columns and categories aligned by name, and types promoted without loss."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..errors import FormatError, argument, listing
from ..store.annotations import Table, nullable_type
from ..store.indexing import columns_by_name
from .source import Source, with_columns

SOURCE_COLUMN = "source_file"


def joined(sources: Sequence[Source], join: str | None) -> Source:
    """The rows of all `sources`, in order."""
    originals = [source.var.frame for source in sources]
    if not all(var.index.equals(originals[0].index) for var in originals):
        names = _common_names(sources, join)
        sources = [_aligned(source, names) for source in sources]
    stored = [source.stored for source in sources if source.stored is not None]
    return Source(
        name=sources[0].name
        if len(sources) == 1
        else f"{sources[0].name} and {len(sources) - 1:,} more",
        shape=(sum(source.shape[0] for source in sources), sources[0].shape[1]),
        blocks=lambda: chain.from_iterable(source.blocks() for source in sources),
        stored=sum(stored) if len(stored) == len(sources) else None,
        obs=Table("obs", _stacked_obs(sources)),
        var=Table("var", _merged_var(originals, sources[0].var.frame.index)),
        obsm=_stacked_obsm(sources),
    )


def _common_names(sources: Sequence[Source], join: str | None) -> pd.Index:
    first = sources[0]
    names = first.var.frame.index
    for source in sources[1:]:
        theirs = source.var.frame.index
        if pd.api.types.is_integer_dtype(names) != pd.api.types.is_integer_dtype(theirs):
            raise FormatError(
                f"its columns can't be aligned with those of {first.name}, "
                "since one has names for them and the other has none",
                source=source.name,
            )
        shared, new = names.isin(theirs), theirs[~theirs.isin(names)]
        if join is None and (len(new) or not shared.all()):
            raise FormatError(
                f"its columns differ from those of {first.name}. It lacks "
                f"{listing(names[~shared], 4)} and adds {listing(new, 4)}. "
                f"Say {argument('join', 'inner')} to keep the columns that all files have, or "
                f"{argument('join', 'outer')} to keep every one.",
                source=source.name,
            )
        names = names.append(new) if join == "outer" and len(new) else names
        names = names[shared] if join == "inner" else names
    if not len(names):
        raise FormatError(
            "no column name is in all of the files. One may name genes by ID and "
            "another by symbol.",
            source=first.name,
        )
    return names


def _aligned(source: Source, names: pd.Index) -> Source:
    try:
        numbers = columns_by_name(names, source.var.frame.index, "zero")
    except ValueError:
        index = source.var.frame.index
        repeated = index[index.duplicated() & index.isin(names)].unique()
        raise FormatError(
            f"its columns can't be aligned by name, since these names are "
            f"ambiguous, each held by several: {listing(repeated)}. Make them unique, or leave "
            f"them out with {argument('columns')}.",
            source=source.name,
        ) from None
    return with_columns(source, numbers, names)


def _merged_var(frames: list[pd.DataFrame], names: pd.Index) -> pd.DataFrame:
    """Each annotation of each column, from the first file that gives it."""
    merged = {}
    for label in dict.fromkeys(chain.from_iterable(frame.columns for frame in frames)):
        pieces: list[pd.Series] = []
        places, filled = np.full(len(names), -1), 0
        for column in (_column(frame, label) for frame in frames if label in frame):
            is_same = column.index.equals(names)
            at = np.arange(len(names)) if is_same else names.get_indexer(column.index)
            is_new = (at >= 0) & (places[at] < 0) & column.notna().to_numpy()
            if is_new.any() or not pieces:
                pieces.append(column[is_new])
                places[at[is_new]] = filled + np.arange(is_new.sum())
                filled += is_new.sum()
        values = _stacked(pieces, [len(piece) for piece in pieces])
        merged[label] = _with_gaps(values, places) if (places < 0).any() else values.take(places)
    return _frame(merged, names)


def _stacked_obs(sources: Sequence[Source]) -> pd.DataFrame:
    frames = [source.obs.frame for source in sources]
    lengths = [source.shape[0] for source in sources]
    columns = {
        label: _stacked(
            [_column(frame, label) if label in frame else None for frame in frames], lengths
        )
        for label in dict.fromkeys(chain.from_iterable(frame.columns for frame in frames))
    }
    if SOURCE_COLUMN in columns:  # from an earlier join
        label = f"{SOURCE_COLUMN}_before"
        while label in columns:
            label += "_"
        columns[label] = columns.pop(SOURCE_COLUMN)
    codes, names = pd.Index([source.name for source in sources]).factorize()
    columns[SOURCE_COLUMN] = pd.Series(pd.Categorical.from_codes(np.repeat(codes, lengths), names))
    indexes = [frame.index for frame in frames if len(frame)] or [frames[0].index]
    if all(isinstance(index, pd.RangeIndex) for index in indexes):
        return _frame(columns, pd.RangeIndex(sum(lengths)))
    if not all(map(pd.api.types.is_integer_dtype, indexes)):
        indexes = [i.astype(str) if isinstance(i, pd.RangeIndex) else i for i in indexes]
    return _frame(columns, indexes[0].append(indexes[1:]))


def _column(frame: pd.DataFrame, label: Any) -> pd.Series:
    if not isinstance(frame[label], pd.Series):
        raise FormatError(f"annotations can't be joined, since several are named {label!r}")
    return frame[label]


def _frame(columns: dict[Any, pd.Series], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(
        {k: v.reset_index(drop=True) for k, v in columns.items()}, pd.RangeIndex(len(index))
    ).set_axis(index)


def _stacked(columns: Sequence[pd.Series | None], lengths: Sequence[int]) -> pd.Series:
    """Columns end to end. None stands for one that a file lacks, and gives missing values."""
    # A column of nothing but missing values has whatever type its writer fell back on.
    given = [None if c is None or not c.notna().any() else c for c in columns]
    typed = [
        c
        for c, g in zip(columns, given, strict=True)
        if c is not None and (g is not None or _is_categorical(c))
    ]
    typed = typed or [c for c in columns if c is not None][:1]
    dtype = _common_type(typed)
    pieces = [_as(column, dtype) for column in given if column is not None] or [
        _as(typed[0][:0], dtype)
    ]
    values = pd.concat(pieces, ignore_index=True)
    is_given = np.repeat([column is not None for column in given], lengths)
    return (
        values
        if is_given.all()
        else _with_gaps(values, np.where(is_given, np.cumsum(is_given) - 1, -1))
    )


def _is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def _as(column: pd.Series, dtype: Any) -> pd.Series:
    if isinstance(dtype, pd.CategoricalDtype):  # `astype` ignores the order of unordered categories
        labels = _labelled(column)
        # As objects, since pandas rounds large integers to match floats, and True isn't its 1.
        places = {label: at for at, label in enumerate(dtype.categories.tolist())}
        codes = np.array([*map(places.__getitem__, labels.categories.tolist()), -1])[labels.codes]
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    return column.astype(dtype)


def _labelled(column: pd.Series) -> pd.Categorical:
    if column.dtype == np.float16:  # which no index can hold
        column = column.astype(np.float32)
    return column.astype("category").array


def _union(labels: list[pd.Index]) -> pd.Index:
    """Every label once and unchanged, under a common type where there is one."""
    if len({some.dtype.kind for some in labels}) == 1:
        return labels[0].append(labels[1:]).unique()
    items = list(dict.fromkeys(chain.from_iterable(some.tolist() for some in labels)))
    exact = pd.Index(items, object, tupleize_cols=False)
    inferred = exact.infer_objects()
    return inferred if inferred.tolist() == items else exact


def _common_type(columns: list[pd.Series]) -> Any:
    if any(map(_is_categorical, columns)):
        labels = [_labelled(column).categories for column in columns]
        labels = [some for some in labels if len(some)] or labels[:1]
        categories = _union(labels)
        if len({some.dtype.kind for some in labels}) > 1:
            labels = [some.astype(object) for some in labels]
        # An order survives if one file states all of it and the others agree.
        longest = max(labels, key=len)
        ordered = (
            all(_is_categorical(column) and column.cat.ordered for column in columns)
            and len(longest) == len(categories)
            and all(longest[longest.isin(some)].equals(some) for some in labels)
        )
        return pd.CategoricalDtype(longest if ordered else categories, ordered)
    if all(column.dtype == columns[0].dtype for column in columns):
        return columns[0].dtype
    kinds = {column.dtype.kind for column in columns}
    has_gaps = any(column.hasnans for column in columns)
    if "b" in kinds and kinds <= set("biuf"):  # pandas would make objects of these
        columns = [column for column in columns if column.dtype.kind != "b"] or columns
    dtype = pd.concat([column[column.notna()][:1] for column in columns]).dtype
    if has_gaps and dtype.kind in "iub":
        return nullable_type(dtype)
    if dtype.kind == "f" and any(
        column.dtype.kind in "iu" and max(int(column.max()), -int(column.min())) > 2**53
        for column in columns
    ):
        return np.dtype(object)
    return dtype


def _with_gaps(values: pd.Series, places: np.ndarray) -> pd.Series:
    """``values[places]``, missing where a place is -1, with integers staying integers."""
    return values.astype(nullable_type(values.dtype)).reset_index(drop=True).reindex(places)


def _stacked_obsm(sources: Sequence[Source]) -> dict[str, np.ndarray]:
    stacked = {}
    for name, first in sources[0].obsm.items():
        if all(name in source.obsm for source in sources):
            for source in sources:
                if source.obsm[name].shape[1:] != first.shape[1:]:
                    raise FormatError(
                        f"obsm[{name!r}] has shape {source.obsm[name].shape}, "
                        f"and in {sources[0].name} it has {first.shape}",
                        source=source.name,
                    )
            stacked[name] = np.concatenate([source.obsm[name] for source in sources])
    return stacked
