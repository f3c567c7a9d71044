"""The steps that led to a view, and how to repeat them on another store's columns."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from .indexing import columns_by_name
from .steps import SelectColumns, Step


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps, each with the names of the columns that it was given."""

    links: tuple[tuple[pd.Index, Step], ...] = ()

    def then(self, columns: pd.Index, step: Step) -> Chain:
        return Chain((*self.links, (columns, step)))

    def plan_for(self, theirs: pd.Index, final: pd.Index) -> list[Step]:
        """The steps that take a store with the columns `theirs` to this view's, `final`."""
        steps = [step for _, step in self.links]
        inputs = [*(columns for columns, _ in self.links), final]
        # A selection that comes before any transform changes no value, so it may be done already.
        leading = next(
            (k for k, s in enumerate(steps) if not isinstance(s, SelectColumns)), len(steps)
        )
        for start in range(leading + 1):
            if inputs[start].equals(theirs):
                return steps[start:]
        for start in range(leading + 1):
            unnamed = is_unnamed(inputs[start]) or is_unnamed(theirs)
            if unnamed and len(inputs[start]) == len(theirs):
                return steps[start:]
        ours = inputs[leading]
        if is_unnamed(inputs[0]) or is_unnamed(theirs):
            raise ValueError(
                f"this view was made from {len(inputs[0]):,} columns and the other store has "
                f"{len(theirs):,}. Without names on both sides they can't be matched."
            )
        fills = any(isinstance(s, SelectColumns) and s.missing == "zero" for s in steps[:leading])
        missing = "zero" if fills else "error"
        aligned = SelectColumns(columns_by_name(ours, theirs, missing), ours, missing)
        return [aligned, *steps[leading:]]


def is_unnamed(columns: pd.Index) -> bool:
    return columns.dtype.kind in "iu" and columns.equals(pd.RangeIndex(len(columns)))
