"""What counts as the names of rows or columns, and telling the user when names disagree."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing, warn

_PLACEHOLDERS = ("", "na", "nan", "n/a", "<na>", "none", "null", "unknown", "-", ".")
#: The rest of a placeholder that was made unique, as in ``NA-1`` or ``NA.1``, or of a counter
#: that R or pandas made up, as in ``V1`` or ``Unnamed: 0``.
_MADE_UNIQUE = r"[-._]\d+$"
_COUNTER_PREFIX = r"^(?:V|X|Unnamed: )(?=\d+$)"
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
    """Names in a form under which 7 and "7" are the same."""
    return index if index.inferred_type == "string" else index.to_flat_index().map(str)


def is_counter(index: pd.Index, in_any_order: bool = False) -> bool:
    """Whether an index only counts, from 0 or from 1, in numbers or in text."""
    if not len(index):
        return True
    if isinstance(index, pd.RangeIndex):  # it may be too long to spell out
        return index.min() in (0, 1) and (abs(index.step) if in_any_order else index.step) == 1
    if index.inferred_type == "string":
        for part in (index[:1], index):  # the first is nearly always enough to tell
            digits = part.str.replace(_COUNTER_PREFIX, "", regex=True)
            if not np.all(digits.str.fullmatch(r"0|[1-9][0-9]{0,17}", na=False)):
                return False
        index = digits
    elif index.inferred_type != "integer" or index.hasnans:
        return False
    numbers = np.asarray(index.astype(np.int64))
    numbers = np.sort(numbers) if in_any_order else numbers
    return int(numbers[0]) in (0, 1) and bool((np.diff(numbers) == 1).all())


def is_placeholder(index: pd.Index) -> np.ndarray:
    """Which entries stand for a missing name."""
    text = as_text(index).astype(str).str.strip().str.casefold()
    made_unique = text.str.replace(_MADE_UNIQUE, "", regex=True).isin(("na", "nan", "none", ""))
    return np.asarray(index.to_flat_index().isna() | text.isin(_PLACEHOLDERS) | made_unique)


def are_names(index: pd.Index) -> bool:
    """Whether an index tells rows or columns apart. Counters and placeholders don't."""
    sample = index[:: max(1, len(index) // 4096)]
    return not is_counter(index) and bool(is_placeholder(sample).mean() < 0.5)


def reordering(wanted: pd.Index, names: pd.Index) -> np.ndarray | None:
    """Where each wanted name is among `names`, if the two hold the same names, each once."""
    if len(wanted) != len(names) or not (names.is_unique and wanted.is_unique):
        return None
    order = names.get_indexer(wanted)
    return None if (order < 0).any() else order


def poor_match(wanted: pd.Index, names: pd.Index) -> str | None:
    """Why to doubt that the names in only one of two lists are really absent from the other.

    That is where many are spelled another way, or where under half of the shorter list matches.
    """
    ours, theirs = (as_text(index).dropna().unique().astype(str) for index in (wanted, names))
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
    """Warn if a pandas `value`, which is used by position, has the store's names in another order.

    `kind` is ``"obs"`` or ``"var"``. `names` is called only if it must be.
    """
    if not isinstance(value, pd.Series | pd.DataFrame) or not are_names(value.index):
        return
    own = names()
    if len(own) != len(value) or not are_names(own):
        return
    if moved := _first_moved(value.index, own):
        warn(
            f"{what} is used by position, but it has the names of the store's {kind} in another "
            f"order: {moved[0]!r} stands where the store has {moved[1]!r}. Match them with "
            f"`.reindex(store.{kind}.index)`, or to go by position, `.reset_index(drop=True)`."
        )


def check_name_columns(ours: pd.DataFrame, theirs: pd.DataFrame, what: str, kind: str) -> None:
    """For two tables that were matched by position for want of an index of names: warn if a column
    holds the names instead, in another order."""
    if len(ours) != len(theirs) or (are_names(ours.index) and are_names(theirs.index)):
        return
    for label, one in _name_lists(ours):
        for other_label, other in _name_lists(theirs):
            if (label == other_label or None in (label, other_label)) and (
                moved := _first_moved(one, other)
            ):
                column = other_label if label is None else label
                warn(
                    f"{what} are matched by position, since {kind}'s index has no names. But "
                    f"{kind}[{column!r}] has, in another order: {moved[0]!r} meets {moved[1]!r}. "
                    f"To match them by it, set `store.{kind} = store.{kind}.set_index({column!r})` "
                    "on both."
                )
                return


def _name_lists(table: pd.DataFrame) -> Iterator[tuple[Any, pd.Index]]:
    """The index, under None, if it has names; or else the columns of text that seldom repeat."""
    if are_names(table.index):
        yield None, table.index
        return
    for label, column in table.items():
        sample = pd.Index(np.asarray(column.iloc[:4096], object))
        if sample.inferred_type == "string" and sample.nunique() > 0.9 * len(sample):
            yield label, pd.Index(np.asarray(column, object))


def _first_moved(labels: pd.Index, own: pd.Index) -> tuple[str, str] | None:
    """The first of `labels` that `own` has elsewhere, and what `own` has in its place."""
    if labels.equals(own):
        return None
    labels, own = as_text(labels), as_text(own)
    moved = np.flatnonzero((labels != own) & labels.isin(own) & labels.notna())
    return (labels[moved[0]], own[moved[0]]) if len(moved) else None
