"""Repeating a chain of fitted steps on another store, whose columns may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from ...errors import listing, warn
from ..indexing import columns_by_name
from ..names import as_text, check_name_columns, poor_match
from .steps import Chain, MultiplyColumns, Scale, SelectColumns, Step, is_unnamed

if TYPE_CHECKING:
    from ..store import CSRStore


def repeat(chain: Chain, var: pd.DataFrame, other: CSRStore, missing: str | None) -> CSRStore:
    """`CSRStore.apply_to`, for a chain that ended in the columns `var`."""
    if missing not in (None, "error", "zero", "mean"):
        raise ValueError(f"missing must be 'error', 'zero', 'mean' or None, not {missing!r}")
    if missing == "mean" and not any(_centres(step) for _, step in chain.links):
        raise ValueError(
            "missing='mean' takes the means that scale() subtracts, and these steps have none. "
            "Use missing='zero'."
        )
    if not chain.links:
        warn(
            "this store has no step to apply, so the other one keeps its values. A store "
            "that was materialised or saved has none: call apply_to() on the view that it "
            "was made from. Just to match columns, use select_columns(store.var.index)."
        )
    elif chain.is_cut and not other._chain.is_cut:
        warn(
            "only the steps after materialize(), or after arithmetic between stores, are applied. "
            "For the earlier ones, first call apply_to() on the view that was materialised, and "
            "materialize() its result."
        )
    for step in _plan(chain, var.index, other, missing):
        other = other._then(step)
    check_name_columns(var, other.var, "the two stores' columns", "var")
    return other


def inputs_of(chain: Chain, final: pd.Index) -> list[pd.Index]:
    """The columns before and after each selection that comes ahead of every transform. Such a
    selection changes no value, so another store may have had it already."""
    inputs = [*(columns for columns, _ in chain.links), final]
    is_selection = [isinstance(step, SelectColumns) for _, step in chain.links]
    return inputs[: [*is_selection, False].index(False) + 1]


def _plan(chain: Chain, final: pd.Index, other: CSRStore, missing: str | None) -> list[Step]:
    """The steps that take `other` to the chain's last columns, `final`."""
    steps, inputs, theirs = (
        [step for _, step in chain.links],
        inputs_of(chain, final),
        other.var.index,
    )
    for start, columns in enumerate(inputs):
        if columns.equals(theirs):
            return steps[start:]
    for start, columns in enumerate(inputs):
        if (is_unnamed(columns) or is_unnamed(theirs)) and len(columns) == len(theirs):
            return steps[start:]
    if is_unnamed(inputs[0]) or is_unnamed(theirs):
        raise ValueError(
            f"this view was made from {len(inputs[0]):,} columns and the other store has "
            f"{len(theirs):,}. Without names on both sides they can't be matched."
        )
    ours, later = inputs[-1], steps[len(inputs) - 1 :]
    leading = [step for step in steps[: len(inputs) - 1] if isinstance(step, SelectColumns)]
    fills = missing is None and any(step.missing == "zero" for step in leading)
    if missing in (None, "error") and not fills:
        _require_all(ours, theirs)
    numbers = columns_by_name(ours, theirs, "zero")
    is_absent = numbers < 0
    if is_absent.any() and not fills:
        *_, in_result = _followed(is_absent, later)
        warn(
            f"the store lacks {is_absent.sum():,} of the {len(ours):,} columns that the steps "
            f"read, and {in_result.sum():,} of the {len(in_result):,} in the result: "
            f"{listing(ours[is_absent], 3)}. They count as zeros"
            f"{', until scale() gives them the fitted mean' * (missing == 'mean')}."
        )
    if missing == "mean":
        later = list(_with_means(is_absent, later))
    # No copy is made that a later selection makes needless, or that would bring a disk into memory.
    is_needless = any(isinstance(step, SelectColumns) for step in later)
    is_needless |= bool(later) and other._matrix.layout.on_disk
    copy = all(step.copy for step in leading) and not is_needless
    return [SelectColumns(numbers, ours, "zero" if fills else "error", copy), *later]


def _require_all(ours: pd.Index, theirs: pd.Index) -> None:
    absent = ours[~(ours.isin(theirs) | as_text(ours).isin(as_text(theirs)))]
    if len(absent):
        doubt = poor_match(ours, theirs)
        raise KeyError(
            f"the store lacks {len(absent):,} of the {len(ours):,} columns that the steps read: "
            f"{listing(absent)}{f', and {doubt}' if doubt else ''}. "
            "apply_to(store, missing='zero') counts them as zeros."
        )


def _followed(is_absent: np.ndarray, steps: list[Step]) -> Iterator[np.ndarray]:
    """Which columns are absent before each step, and after the last."""
    yield is_absent
    for step in steps:
        if isinstance(step, SelectColumns):
            is_absent = np.append(is_absent, False)[step.columns]
        yield is_absent


def _with_means(is_absent: np.ndarray, steps: list[Step]) -> Iterator[Step]:
    """The steps, changed so that centring leaves the absent columns at zero."""
    for step, absent in zip(steps, _followed(is_absent, steps), strict=False):
        if isinstance(step, Scale) and step.mean is not None and absent.any():
            present = torch.from_numpy(~absent).to(step.mean)
            yield MultiplyColumns(present)
            step = replace(step, mean=step.mean * present)
        yield step


def _centres(step: Step) -> bool:
    return isinstance(step, Scale) and step.mean is not None
