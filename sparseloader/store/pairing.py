"""Which rows and columns of two stores of one shape go together, in arithmetic between them."""

from __future__ import annotations

import numpy as np

from ..errors import warn
from .annotations import Table
from .matrix import Matrix
from .names import are_names, check_name_columns, pair_names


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
    order, differing = pair_names(one, other, either_counts=True)
    if differing:
        remedy = "take()" if kind == "obs" else "select_columns(first.var.index, missing='zero')"
        warn(
            f"{what} are paired by position, though their names differ: {differing[0]!r} meets "
            f"{differing[1]!r}. Match them with {remedy}. If they are paired as you want, say so "
            f"with `second.{kind} = second.{kind}.reset_index(drop=True)`."
        )
    return order
