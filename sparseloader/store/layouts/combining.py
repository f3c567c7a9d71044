"""Joining layouts, and choosing their rows and columns. Nothing here copies a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ...errors import FormatError
from ..devices import require_values
from .column_map import ColumnMap
from .interface import Layout
from .joined import Joined
from .mapped import Mapped
from .value_types import ValueRange

_SCANNED_ROWS = 1 << 12


def can_be_joined(layout: Layout) -> bool:
    """Whether kernels can read it as a part, or as several."""
    return isinstance(layout, Joined) or layout.is_packed is not None


def join(layouts: Sequence[Layout], maps: Sequence[ColumnMap | None] | None = None) -> Layout:
    """The rows of all `layouts`, each through its map, after which they are equally wide.

    Give parts that have the same columns the same map object, and it is kept once.
    """
    maps = [None] * len(layouts) if maps is None else maps
    if len(layouts) == 1:
        return layouts[0] if maps[0] is None else map_columns(layouts[0], maps[0])
    flat = _flattened(layouts, maps)
    if flat is None:
        raise ValueError("these rows can't be joined as they are. Call materialize() first.")
    return flat


def map_columns(layout: Layout, columns: ColumnMap) -> Layout:
    if columns.is_identity:
        return layout
    flat = _flattened([layout], [columns])
    return flat or Mapped(layout, columns, _value_type([layout], [columns]))


def choose_rows(layout: Layout, rows: np.ndarray) -> Layout:
    """These rows, in any order. A layout that can't be joined is asked to `take` them."""
    if not can_be_joined(layout):
        return layout.take(rows)
    if not isinstance(layout, Joined):
        layout = Joined([layout], [None], layout.n_columns, layout.value_type)
    chosen = rows if layout.chosen is None else layout.chosen[rows]
    chosen = chosen.astype(_row_type(int(layout.starts[-1])))
    return Joined(layout.parts, layout.maps, layout.n_columns, layout.value_type, chosen)


def _flattened(layouts: Sequence[Layout], maps: Sequence[ColumnMap | None]) -> Joined | None:
    if not all(map(can_be_joined, layouts)):
        return None
    parts: list[Layout] = []
    part_maps: list[ColumnMap | None] = []
    composed: dict[tuple[ColumnMap | None, ColumnMap | None], ColumnMap | None] = {}
    for layout, outer in zip(layouts, maps, strict=True):
        for inner in layout.maps if isinstance(layout, Joined) else [None]:
            if (inner, outer) not in composed:
                both = inner.then(outer) if inner and outer else inner or outer
                if inner and not both:
                    return None
                composed[inner, outer] = None if both and both.is_identity else both
            part_maps.append(composed[inner, outer])
        parts += layout.leaves
    n_columns = (maps[0] or layouts[0]).n_columns
    return Joined(parts, part_maps, n_columns, _value_type(parts, part_maps), _chosen(layouts))


def _chosen(layouts: Sequence[Layout]) -> np.ndarray | None:
    """The layouts' rows among all those of their parts; None if they are all of them."""
    choices = [layout.chosen if isinstance(layout, Joined) else None for layout in layouts]
    if len(layouts) == 1 or all(rows is None for rows in choices):
        return choices[0]
    sizes = [sum(part.n_rows for part in layout.leaves) for layout in layouts]
    dtype, start, pieces = _row_type(sum(sizes)), 0, []
    for rows, size in zip(choices, sizes, strict=True):
        pieces.append(
            (np.arange(size, dtype=dtype) if rows is None else rows.astype(dtype)) + start
        )
        start += size
    return np.concatenate(pieces)


def _row_type(n_rows: int) -> type:
    return np.int32 if n_rows < 2**31 else np.int64


def _value_type(parts: Sequence[Layout], maps: Sequence[ColumnMap | None]) -> torch.dtype:
    """The narrowest type that holds whatever the parts' types do, and the sums of their columns."""
    kinds = {
        (part.value_type, own.most_terms if own else 1)
        for part, own in zip(parts, maps, strict=True)
        if part.n_rows or len(parts) == 1
    } or {(parts[0].value_type, 1)}
    if len(kinds) == 1 and next(iter(kinds))[1] == 1:
        return next(iter(kinds))[0]
    needs = ValueRange()
    for dtype, terms in kinds:
        needs |= ValueRange.of_type(dtype, terms)
    if needs.high >= 2**63:
        _require_sums_fit(parts, maps)
    if not needs.whole and not needs.floats:  # fractions and int64, so the values must tell
        needs = ValueRange.of_type(torch.float64)
        for part in (part for part in parts if part.value_type == torch.int64):
            needs |= _scanned(part)
    for device in {part.device for part in parts}:
        require_values(device, needs.dtype)
    return needs.dtype


def _require_sums_fit(parts: Sequence[Layout], maps: Sequence[ColumnMap | None]) -> None:
    for part, own in zip(parts, maps, strict=True):
        if part.value_type == torch.int64 and own and own.most_terms > 1:
            seen = _scanned(part)
            if (largest := max(-seen.low, seen.high)) * own.most_terms >= 2**63:
                raise FormatError(
                    f"a sum of {own.most_terms:,} columns with values as large as {largest:,} may "
                    "not fit 64 bits. Scale the values down first."
                )


def _scanned(part: Layout) -> ValueRange:
    seen = ValueRange()
    for start in range(0, part.n_rows, _SCANNED_ROWS):
        seen |= ValueRange.of(part.read(slice(start, min(start + _SCANNED_ROWS, part.n_rows))).data)
    return seen
