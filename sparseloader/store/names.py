"""What counts as the names of rows or columns, and telling the user when names disagree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing, warn

_PLACEHOLDERS = ("", "na", "nan", "n/a", "<na>", "none", "null", "unknown", "-", ".")
#: The rest of a placeholder that was made unique, as in ``NA-1`` or ``NA.1``.
_MADE_UNIQUE = r"[-._]\d+$"
#: A number as text, also in a name that R or pandas made up, as in ``V1`` or ``Unnamed: 0``.
_NUMBER = re.compile(r"(?:V|X|Unnamed: )?(0|[1-9][0-9]{0,17})")
#: A long index is judged by about this many of its entries.
_SAMPLE = 4096
#: Ways in which two spellings of one name differ, each with what makes them the same.
_SPELLINGS: dict[str, Callable[[pd.Index], pd.Index]] = {
    "spaces or quotes around them": lambda names: names.str.strip(" \t\r\"'"),
    "letter case": lambda names: names.str.casefold(),
    "a version number, such as '.7'": lambda names: names.str.replace(
        r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", regex=True
    ),
}
#: These also join names that are distinct, so they only explain a match that is poor anyway.
_LOOSE_SPELLINGS: dict[str, Callable[[pd.Index], pd.Index]] = {
    "a suffix, such as '.7' or '-1'": lambda names: names.str.replace(_MADE_UNIQUE, "", regex=True),
    "a prefix, such as a genome's": lambda names: names.str.replace(r"^.*[_:]", "", regex=True),
}


def as_text(index: pd.Index) -> pd.Index:
    """Names as Python's own strings, under which 7 and "7" are the same."""
    if index.dtype == object and index.inferred_type == "string" and not index.hasnans:
        return index
    return pd.Index(list(map(str, index.to_flat_index())), dtype=object, name=index.name)


def _sampled_numbers(index: pd.Index) -> tuple[np.ndarray, np.ndarray] | None:
    """Evenly spaced places and the whole numbers there; None if any entry is something else."""
    step = max(1, len(index) // _SAMPLE)
    found = [_NUMBER.fullmatch(str(name)) for name in index[::step]]
    if not all(found):
        return None
    return np.arange(0, len(index), step), np.array([int(m[1]) for m in found if m], np.int64)


def are_numbers(index: pd.Index) -> bool:
    """Whether an index holds whole numbers, as what is left of a counter after `take` does."""
    return _sampled_numbers(index) is not None


def is_counter(index: pd.Index) -> bool:
    """Whether an index only counts, from 0 or from 1, in numbers or in text."""
    if (sample := _sampled_numbers(index)) is None:
        return False
    places, numbers = sample
    return any(np.array_equal(numbers, places + first) for first in (0, 1))


def is_placeholder(index: pd.Index) -> np.ndarray:
    """Which entries stand for a missing name."""
    text = as_text(index).astype(str).str.strip().str.casefold()
    made_unique = text.str.replace(_MADE_UNIQUE, "", regex=True).isin(("na", "nan", "none", ""))
    return np.asarray(index.to_flat_index().isna() | text.isin(_PLACEHOLDERS) | made_unique)


def are_names(index: pd.Index) -> bool:
    """Whether an index tells rows or columns apart. Counters and placeholders don't."""
    sample = index[:: max(1, len(index) // _SAMPLE)]
    return not is_counter(index) and bool(is_placeholder(sample).mean() < 0.5)


def reordering(wanted: pd.Index, names: pd.Index) -> np.ndarray | None:
    """Where each wanted name is among `names`, if the two hold the same names, each once."""
    if len(wanted) != len(names) or not (names.is_unique and wanted.is_unique):
        return None
    order = names.get_indexer(wanted)
    return None if (order < 0).any() else order


def pair_names(
    ours: pd.Index, theirs: pd.Index, either_counts: bool = False
) -> tuple[np.ndarray | None, tuple[Any, Any] | None]:
    """Where `theirs` has each of `ours`, or else two differing names that meet by position.

    Numbers that aren't a reordering of a counter pass in silence. Only `ours` may be that counter,
    unless `either_counts`.
    """
    if are_numbers(ours) or are_numbers(theirs):
        # They may be row numbers, left by a take() that was meant to pair the rows just so.
        differing = first_moved(ours, theirs)
        if differing and (is_counter(ours) or (either_counts and is_counter(theirs))):
            differing = None if reordering(as_text(ours), as_text(theirs)) is None else differing
        return None, differing
    if not (are_names(ours) and are_names(theirs)):
        return None, None
    ours, theirs = as_text(ours), as_text(theirs)
    if ours.equals(theirs):
        return None, None
    if (order := reordering(ours, theirs)) is not None:
        return order, None
    at = int(np.argmax(ours != theirs))
    return None, (ours[at], theirs[at])


def poor_match(wanted: pd.Index, names: pd.Index) -> str | None:
    """Why to doubt that the names in only one of two lists are really absent from the other.

    That is where many are spelled another way, or where under half of the shorter list matches.
    """
    ours, theirs = (as_text(index.to_flat_index().dropna()).unique() for index in (wanted, names))
    n_matched, n_shorter = int(ours.isin(theirs).sum()), min(len(ours), len(theirs))
    lone, others = ours[~ours.isin(theirs)], theirs[~theirs.isin(ours)]
    if not len(lone) or not len(others):
        return None
    is_low = 2 * n_matched < n_shorter and len(ours) > 1
    found = f"only {n_matched:,} of {len(ours):,} names match ({n_matched / len(ours):.1%})"
    for cause, plain in (_SPELLINGS | _LOOSE_SPELLINGS if is_low else _SPELLINGS).items():
        alike = np.flatnonzero(plain(lone).isin(plain(others)))
        if 100 * len(alike) > n_shorter:
            twin = others[plain(others) == plain(lone)[alike[0]]][0]
            return (
                f"{found}, and {len(alike):,} more differ just by {cause}, as "
                f"{lone[alike[0]]!r} and {twin!r} do"
            )
    if not is_low or (n_matched and n_shorter - n_matched < 3):  # too few to tell anything
        return None
    return (
        f"{found}, so {listing(lone, 3)} may be names of another kind than {listing(others, 3)}, "
        "such as symbols for IDs"
    )


def check_order(value: Any, names: Callable[[], pd.Index], what: str, kind: str) -> None:
    """Warn if a pandas `value`, which is used by position, has the store's labels in another order.

    `kind` is ``"obs"`` or ``"var"``. `names` is called only if it must be.
    """
    if not isinstance(value, pd.Series | pd.DataFrame):
        return
    labels = value.index
    if isinstance(labels, pd.RangeIndex) and labels.equals(pd.RangeIndex(len(labels))):
        return
    own = names()
    if len(own) != len(labels) or not (moved := first_moved(labels, own)):
        return
    # Counters are no names, but all the same ones in another order still mean a sorted table.
    if (are_names(labels) and are_names(own)) or reordering(*_comparable(labels, own)) is not None:
        warn(
            f"{what} is used by position, but it has the labels of the store's {kind} in another "
            f"order: {moved[0]!r} stands where the store has {moved[1]!r}. Match them with "
            f"`.reindex(store.{kind}.index)`, or to go by position, `.reset_index(drop=True)`."
        )


def check_name_columns(ours: pd.DataFrame, theirs: pd.DataFrame, what: str, kind: str) -> None:
    """For two tables that were matched by position: warn if a column of names says otherwise."""
    if len(ours) != len(theirs):
        return
    if are_names(ours.index) and are_names(theirs.index):
        if kind != "var" or not ours.index.equals(theirs.index):
            return
        # Equal names may have been made up, as gene_0 is, or depend on the order, as A-1 does.
        one, other = dict(_name_columns(ours)), dict(_name_columns(theirs))
        pairs = [((label, one[label]), (label, other[label])) for label in one if label in other]
        pairs = [(a, b) for a, b in pairs if reordering(a[1], b[1]) is not None]
    else:
        sides = (
            [(None, table.index)] if are_names(table.index) else _name_columns(table)
            for table in (ours, theirs)
        )
        pairs = list(product(*sides))
        if any(a.equals(b) for (_, a), (_, b) in pairs):
            return
    for (label, names), (other_label, other_names) in pairs:
        if moved := first_moved(names, other_names):
            column = other_label if label is None else label
            warn(
                f"{what} are matched by position, but {kind}[{column!r}] names them in another "
                f"order: {moved[0]!r} meets {moved[1]!r}. To match them by name, give each store "
                f"its names right after loading it, as in "
                f"`store.{kind} = store.{kind}.set_index({column!r})`."
            )
            return


def _name_columns(table: pd.DataFrame) -> Iterator[tuple[Any, pd.Index]]:
    """The columns of text that seldom repeat."""
    for label, column in table.items():
        sample = pd.Index(np.asarray(column.iloc[:_SAMPLE], object), tupleize_cols=False)
        if sample.inferred_type == "string" and sample.nunique() > 0.9 * len(sample):
            yield label, pd.Index(np.asarray(column, object))


def _comparable(one: pd.Index, other: pd.Index) -> tuple[pd.Index, pd.Index]:
    are_plain = all(isinstance(i.dtype, np.dtype) and i.dtype.kind in "iu" for i in (one, other))
    return (one, other) if are_plain else (as_text(one), as_text(other))


def first_moved(labels: pd.Index, own: pd.Index) -> tuple[str, str] | None:
    """The first of `labels` that `own` has elsewhere, and what `own` has in its place."""
    if labels.equals(own) or are_numbers(labels) != are_numbers(own):
        return None
    is_given = labels.to_flat_index().notna()
    labels, own = _comparable(labels, own)
    moved = np.flatnonzero((labels != own) & labels.isin(own) & is_given)
    return (str(labels[moved[0]]), str(own[moved[0]])) if len(moved) else None
