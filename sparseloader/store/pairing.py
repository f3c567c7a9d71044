"""Which rows and columns of two stores of one shape go together, in arithmetic between them."""

from __future__ import annotations

import numpy as np

from ..errors import warn
from .annotations import Table
from .matrix import Matrix
from .names import (
    are_names,
    are_numbers,
    as_text,
    check_name_columns,
    first_moved,
    is_counter,
    reordering,
)


def require_alike(first: Matrix, second: Matrix) -> None:
    if first.shape != second.shape:
        raise ValueError(
            f"arithmetic between stores needs one shape, and these have {first.shape} and "
            f"{second.shape}. Match them with take() and select_columns(names, missing='zero')."
        )
    if first.device != second.device:
        raise ValueError(
            f"the stores are on {first.device} and {second.device}: move one of them with to()"
        )
    if (
        first.shard
        and second.shard
        and not np.array_equal(first.shard.row_ids, second.shard.row_ids)
    ):
        raise ValueError(
            "the stores are shards with different rows. Load both with the same shard=, and take() "
            "the same rows of both."
        )
    for matrix in (first, second):
        matrix.require_sparse("arithmetic between stores")


def pairing(ours: Table, theirs: Table) -> np.ndarray | None:
    """Where `theirs` has each entry of `ours`; None if they go together by position."""
    if ours.has_the_rows_of(theirs):
        return None
    kind, one, other = ours.kind, ours.index, theirs.index
    what = f"the two stores' {'rows' if kind == 'obs' else 'columns'}"
    if kind == "var" or not (are_names(one) and are_names(other)):
        check_name_columns(ours.peek(), theirs.peek(), what, kind)
    if one.equals(other):
        return None
    if are_numbers(one) or are_numbers(other):
        # They may be row numbers, left by a take() that was meant to pair the rows just so.
        differing = first_moved(one, other)
        is_whole = is_counter(one) or is_counter(other)
        if is_whole and reordering(as_text(one), as_text(other)) is None:
            return None
    elif are_names(one) and are_names(other):
        one, other = as_text(one), as_text(other)
        if one.equals(other):
            return None
        if (order := reordering(one, other)) is not None:
            return order
        at = int(np.argmax(one != other))
        differing = one[at], other[at]
    else:
        return None
    if differing:
        remedy = "take()" if kind == "obs" else "select_columns(first.var.index, missing='zero')"
        warn(
            f"{what} are paired by position, though their names differ: {differing[0]!r} meets "
            f"{differing[1]!r}. Match them with {remedy}. If they are paired as you want, say so "
            f"with `second.{kind} = second.{kind}.reset_index(drop=True)`."
        )
    return None
