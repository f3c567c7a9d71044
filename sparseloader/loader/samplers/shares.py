"""Drawing labels in given shares: the loader's `shares`, and `balance` over sets.

Each label has a stretch of ``[0, 1)`` as long as its share. An epoch of `n` draws puts `n` evenly
spaced points there, from a random offset, and visits them in shuffled order. So every label gets
its share to within one draw, and nothing is kept for each row.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ...errors import listing
from ..groups import Labels, count_labels, pieces
from .lists import Lists, list_at
from .shuffled import derive_key, mix_blocks, permute, uniform
from .units import digest_of

#: Where labels lie in many runs that are shorter than this, a table of all rows takes their place,
#: at 4 bytes a row. Saved loader states depend on both numbers.
_LONG_RUN = 64
_FEW_RUNS = 4096
_BELOW_ONE = 1 - 2.0**-53


def checked_shares(shares: Any) -> dict[Any, float] | None:
    """A share for each label that is named; None for equal ones."""
    if shares is None or (isinstance(shares, str) and shares == "equal"):
        return None
    if not isinstance(shares, Mapping | pd.Series):
        raise TypeError(
            f"shares must be 'equal' or a dict such as {{'a': 0.7, 'b': 0.3}}, not {shares!r}"
        )
    for label, share in shares.items():
        if not isinstance(share, Real):
            raise TypeError(f"shares must be numbers, and {label!r} has {share!r}")
        if not 0 <= float(share) < math.inf:
            raise ValueError(
                f"shares can't be negative, NaN or infinite, and {label!r} has {share}"
            )
    if not any(share for _, share in shares.items()):
        raise ValueError("shares are all zero, so there is nothing to draw")
    return {label: float(share) for label, share in shares.items()}


def label_shares(
    labels: Labels, columns: Sequence[Any], examples: np.ndarray, counts: np.ndarray, shares: Any
) -> np.ndarray:
    """The share of each label, of which `examples` has one row and `counts` the rows to draw."""
    is_labelled = np.zeros(len(examples), bool)
    for name in columns:
        is_labelled |= labels.column(name)[0][examples] >= 0
    is_usable = is_labelled & (counts > 0)
    if not is_usable.any():
        raise ValueError(f"balance={listing(columns)} needs labels, and all of these rows lack one")
    if (given := checked_shares(shares)) is None:
        return is_usable.astype(np.float64)
    usable = examples[is_usable]
    found = list(zip(*(labels.column(name)[0][usable].tolist() for name in columns), strict=True))
    named = _codes_of(labels, columns, list(given))

    def names_of(rows: np.ndarray) -> list[Any]:
        names = [labels.at(columns, row) for row in rows]
        return names if len(columns) > 1 else [name for (name,) in names]

    present = set(found)
    if absent := [name for name in given if given[name] and named[name] not in present]:
        raise ValueError(
            f"shares names {listing(absent)}, and {labels.place} has no such {listing(columns)} "
            f"to draw. Available: {listing(names_of(usable), 50)}"
        )
    share_of = {named[name]: share for name, share in given.items()}
    left_out = usable[[codes not in share_of for codes in found]]
    if len(left_out) and (total := sum(given.values())) < 1 - 1e-6:
        raise ValueError(
            f"shares sum to {total:.6g} and leave out {listing(names_of(left_out))}. Give each a "
            "share, which may be 0."
        )
    wanted = np.zeros(len(examples))
    wanted[is_usable] = [share_of.get(codes, 0.0) for codes in found]
    return wanted / wanted.max()


def _codes_of(labels: Labels, columns: Sequence[Any], names: list[Any]) -> dict[Any, Any]:
    """Each name's code in each column. A name is a tuple of labels, or one column's label."""
    n = len(columns)
    tuples = [name if isinstance(name, tuple) and len(name) == n else (name,) for name in names]
    whole = {name: parts for name, parts in zip(names, tuples, strict=True) if len(parts) == n}
    codes = [labels.codes_of(c, [t[at] for t in whole.values()]) for at, c in enumerate(columns)]
    return dict.fromkeys(names) | dict(zip(whole, zip(*codes, strict=True), strict=True))


def bounds_of(shares: np.ndarray) -> np.ndarray:
    """The ends of each one's stretch, from exactly 0 to exactly 1."""
    ends = np.concatenate([[0], np.cumsum(shares)])
    return ends / ends[-1]


def evenly_spaced(numbers: np.ndarray, n: int, key: np.ndarray) -> np.ndarray:
    """These of `n` points in ``[0, 1)``."""
    return np.minimum((numbers + uniform(np.zeros(1, np.int64), key)) / n, _BELOW_ONE)


@dataclass(frozen=True, eq=False)
class Shares:
    """Rows in order of their label, as runs of neighbours, and each label's share.

    Label `g` has the places from ``offsets[g]`` on in that order, and a place in run `r` is the row
    ``place + shifts[r]``. Where labels are scattered there is one run, and `table` has the rows.
    """

    bounds: np.ndarray
    offsets: np.ndarray
    run_starts: np.ndarray
    shifts: np.ndarray
    table: np.ndarray | None
    #: The loader's arguments, which unlike the rest are the same on every shard.
    arguments: str

    @classmethod
    def of(cls, labels: Labels, column: Any, shares: Any) -> Shares:
        codes, names = labels.column(column)
        counts = count_labels(codes, len(names))[:-1]
        present = np.flatnonzero(counts)
        if (starts := _run_starts(codes)) is None:
            table = Lists.of(codes, len(names)).members
            run_starts = shifts = np.zeros(1, np.int64)
        else:
            order = np.argsort(codes[starts], kind="stable")
            order = order[codes[starts[order]] >= 0]
            lengths = np.diff(starts, append=len(codes))[order]
            run_starts, table = np.cumsum(lengths) - lengths, None
            shifts = starts[order] - run_starts
        offsets = np.concatenate([[0], np.cumsum(counts[present])])
        examples = _rows_at(offsets[:-1], run_starts, shifts, table)
        wanted = (
            label_shares(labels, [column], examples, counts[present], shares)
            if len(codes)
            else np.ones(1)
        )
        given = sorted(
            (str(label), share) for label, share in (checked_shares(shares) or {}).items()
        )
        return cls(bounds_of(wanted), offsets, run_starts, shifts, table, f"{column},{given}")

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.bounds, self.offsets, self.run_starts, self.shifts, self.table)


def _run_starts(codes: np.ndarray) -> np.ndarray | None:
    """Where each run of one label starts, unless there are too many."""
    found, count = [np.zeros(min(1, len(codes)), np.int64)], 0
    for piece in pieces(len(codes) - 1):
        found.append(piece.start + 1 + np.flatnonzero(codes[1:][piece] != codes[piece]))
        if (count := count + len(found[-1])) > max(_FEW_RUNS, len(codes) // _LONG_RUN):
            return None
    return np.concatenate(found)


def _rows_at(
    places: np.ndarray, run_starts: np.ndarray, shifts: np.ndarray, table: np.ndarray | None
) -> np.ndarray:
    if table is not None:
        return table.take(places).astype(np.int64)
    return places + shifts.take(list_at(run_starts, places))


@dataclass(frozen=True, eq=False)
class InShares:
    """Each point picks a label, and a block of `block_size` of its rows that follow one another."""

    shares: Shares
    length: int
    seed: int | str
    block_size: int

    def __len__(self) -> int:
        return self.length

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        shares, size, n_blocks = self.shares, self.block_size, -(-self.length // self.block_size)
        if size > 1:
            units = mix_blocks(units, self.length, size, self.seed, epoch)
        blocks = permute(units // size, n_blocks, derive_key(self.seed, epoch))
        points = evenly_spaced(blocks, n_blocks, derive_key(self.seed, epoch, "labels"))
        labels = list_at(shares.bounds, points)
        # Anywhere up to the next point, or rows at even distances would always come together.
        points += uniform(blocks, derive_key(self.seed, epoch, "rows")) / n_blocks
        low, first = shares.bounds.take(labels), shares.offsets.take(labels)
        along = (points - low) / (shares.bounds[1:].take(labels) - low)
        n_rows = shares.offsets[1:].take(labels) - first
        places = ((along - np.floor(along)) * n_rows).astype(np.int64)
        if size > 1:
            places = (places + units % size) % n_rows
        return _rows_at(first + places, shares.run_starts, shares.shifts, shares.table)
