"""Many sources as one: their annotations matched by name, and types promoted without loss."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..errors import FormatError, argument, listing, warn
from ..store.annotations import Table, nullable_type
from ..store.names import are_names, reordering
from .aligning import aligned, named_alike
from .readers.obsm import check_exact
from .source import Source

SOURCE_COLUMN = "source_file"
_EARLIER_COLUMN = f"{SOURCE_COLUMN}_before"
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]{0,30}))(?:\.0)?")


def joined(sources: Sequence[Source], join: str | None, obsm_is_chosen: bool) -> Source:
    """The rows of all `sources`, in order."""
    originals = named_alike(sources)
    sources = aligned(originals, join)
    stored = [source.stored for source in sources if source.stored is not None]
    var = _merged_var([source.var.frame for source in originals], sources[0].var.frame.index)
    return Source(
        name=sources[0].name
        if len(sources) == 1
        else f"{sources[0].name} and {len(sources) - 1:,} more",
        shape=(sum(source.shape[0] for source in sources), sources[0].shape[1]),
        blocks=lambda: chain.from_iterable(source.blocks() for source in sources),
        stored=sum(stored) if len(stored) == len(sources) else None,
        obs=Table("obs", _stacked_obs(sources)),
        var=Table("var", var),
        obsm=_stacked_obsm(sources, obsm_is_chosen),
    )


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
                pieces.append(column[is_new].reset_index(drop=True))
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
    codes, names = pd.Index([source.name for source in sources]).factorize()
    paths = pd.Series(pd.Categorical.from_codes(np.repeat(codes, lengths), names))
    if SOURCE_COLUMN in columns:  # from an earlier join, so it knows better where a row is from
        earlier = columns.pop(SOURCE_COLUMN).reset_index(drop=True)
        label = _EARLIER_COLUMN
        while label in columns and not _repeats(columns[label], earlier):
            label += "_"
        columns[label] = earlier
        codes, names = (
            earlier.astype(object).where(earlier.notna(), paths.astype(object)).factorize()
        )
        paths = pd.Series(pd.Categorical.from_codes(codes, names))
    columns[SOURCE_COLUMN] = paths
    indexes = [frame.index for frame in frames if len(frame)] or [frames[0].index]
    if all(isinstance(index, pd.RangeIndex) for index in indexes):
        return _frame(columns, pd.RangeIndex(sum(lengths)))
    if not all(map(pd.api.types.is_integer_dtype, indexes)):
        indexes = [i.astype(str) if isinstance(i, pd.RangeIndex) else i for i in indexes]
    return _frame(columns, indexes[0].append(indexes[1:]))


def _repeats(column: pd.Series, other: pd.Series) -> bool:
    """Whether `column` holds nothing that `other` doesn't."""
    given = column.notna().to_numpy()
    return column[given].astype(object).tolist() == other[given].astype(object).tolist()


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
    columns = _spelled_alike(columns)
    # A column of nothing but missing values has whatever type its writer fell back on.
    given = [None if c is None or not c.notna().any() else c for c in columns]
    typed = [
        c
        for c, g in zip(columns, given, strict=True)
        if c is not None and (g is not None or _is_categorical(c))
    ]
    typed = typed or [c for c in columns if c is not None][:1]
    dtype = _common_type(typed)
    pieces = [
        _as(column.reset_index(drop=True), dtype) for column in given if column is not None
    ] or [_as(typed[0].iloc[:0], dtype)]
    values = pd.concat(pieces, ignore_index=True)
    is_given = np.repeat([column is not None for column in given], lengths)
    return (
        values
        if is_given.all()
        else _with_gaps(values, np.where(is_given, np.cumsum(is_given) - 1, -1))
    )


def _spelled_alike(columns: Sequence[pd.Series | None]) -> Sequence[pd.Series | None]:
    """Columns in which 1, 1.0 and "1", or True and "TRUE", have become one label: the text."""
    given = {at: c for at, c in enumerate(columns) if c is not None and c.notna().any()}
    firsts = [column.iloc[column.notna().argmax()] for column in given.values()]
    is_text = [isinstance(first, str) for first in firsts]
    if len(given) < 2 or not any(is_text):
        return columns
    is_mixed = any(pd.api.types.infer_dtype(_values(c)) != "string" for c in given.values())
    if not is_mixed and all(_meaning(first, False) is None for first in firsts):
        return columns  # such as barcodes, which would take long to go through
    try:
        labelled = {at: _labelled(column) for at, column in given.items()}
    except TypeError:  # lists, which are no labels
        return columns
    labels = {at: list(some.categories.to_numpy()) for at, some in labelled.items()}
    spellings: dict[Any, str] = {}
    distinct = set()  # meanings that one file spells in two ways, and so holds to be different
    for some in labels.values():
        own: dict[Any, str] = {}
        for label in (label for label in some if isinstance(label, str)):
            if (meaning := _meaning(label, is_mixed)) is not None:
                if own.setdefault(meaning, label) != label:
                    distinct.add(meaning)
                spellings.setdefault(meaning, label)
    if not spellings:
        return columns

    def spelled(label: Any) -> Any:
        meaning = _meaning(label, is_mixed)
        if meaning is None or (meaning in distinct and isinstance(label, str)):
            return label
        return str(meaning) if meaning in distinct else spellings.get(meaning, str(meaning))

    changed = list(columns)
    for at, column in given.items():
        if (new := [*map(spelled, labels[at])]) != labels[at]:
            codes, names = pd.Index(new, tupleize_cols=False).factorize()
            codes = np.append(codes, -1)[labelled[at].codes]
            values = pd.Series(pd.Categorical.from_codes(codes, names, labelled[at].ordered))
            changed[at] = values if _is_categorical(column) else values.astype(names.dtype)
    has_fractions = any(c.dtype.kind == "f" and (c.dropna() % 1).any() for c in given.values())
    if has_fractions and not distinct:
        with suppress(TypeError, ValueError):  # measurements stay numbers, if all the text is one
            return [None if c is None else c.astype(object).astype(float) for c in changed]
    return changed


def _values(column: pd.Series) -> Any:
    return column.cat.categories if _is_categorical(column) else column


def _meaning(label: Any, any_number: bool) -> int | float | None:
    """The number or truth value that a label is or spells. "01" does only with `any_number`."""
    if isinstance(label, bool | np.bool_):
        return bool(label)
    if not isinstance(label, str | int | float | np.integer | np.floating):
        return None
    text = str(label).strip()  # the shortest digits, so that float32's 0.1 is 0.1
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return int(whole[1])
    if any_number and "_" not in text:
        with suppress(ValueError):
            return None if np.isnan(number := float(text)) else number
    return None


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
    firsts = (c.dropna().iloc[:1].tolist() for c in columns if c.dtype == object)
    if any(isinstance(first, list | tuple | np.ndarray) for first in chain.from_iterable(firsts)):
        return np.dtype(object)  # several labels a row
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
    dtype = pd.concat([column.dropna().iloc[:1] for column in columns]).dtype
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


def _stacked_obsm(sources: Sequence[Source], is_chosen: bool) -> dict[str, np.ndarray]:
    """The arrays that all sources have. One that was asked for by name is never left out."""
    stacked = {}
    for name in dict.fromkeys(chain.from_iterable(source.obsm for source in sources)):
        try:
            arrays = _matched_arrays(sources, name)
        except FormatError as error:
            if is_chosen:
                raise
            warn(f"{error}, so it is left out. {argument('obsm')} names the arrays to keep.")
            continue
        stacked[name] = np.concatenate(arrays)
        check_exact(name, arrays, stacked[name].dtype)
    return stacked


def _matched_arrays(sources: Sequence[Source], name: str) -> list[np.ndarray]:
    """Each source's array. Those that were data frames get the columns' order of the first."""
    first = next(source for source in sources if name in source.obsm)
    frames = (source.obsm_columns[name] for source in sources if name in source.obsm_columns)
    labels = next(filter(are_names, frames), None)
    arrays = []
    for source in sources:
        if name not in source.obsm:
            problem = f"it has no numeric obsm[{name!r}], which {first.name} has"
            raise FormatError(problem, source=source.name)
        array, shape = source.obsm[name], first.obsm[name].shape
        if array.shape[1:] != shape[1:]:
            problem = f"obsm[{name!r}] has shape {array.shape}, and in {first.name} it has {shape}"
            raise FormatError(problem, source=source.name)
        own = source.obsm_columns.get(name)
        if labels is not None and own is not None and are_names(own) and not own.equals(labels):
            if (order := reordering(labels, own)) is None:
                warn(
                    f"{source.name}: obsm[{name!r}] is joined by position, though its columns are "
                    f"{listing(own, 4)} and another file's are {listing(labels, 4)}"
                )
            else:
                array = array[:, order]
        arrays.append(array)
    return arrays
