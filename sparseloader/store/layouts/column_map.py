"""Where each stored column goes in a view or a corpus."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class ColumnMap:
    """Stored column `j` goes to column ``targets[j]``, or nowhere if that is `n_columns`.

    Stored columns with the same target are added up. Column ``copies[k]`` repeats column `k`, and
    comes after it; there too `n_columns` means none. Both arrays are int32.
    """

    targets: np.ndarray
    n_columns: int
    copies: np.ndarray | None = None

    @classmethod
    def selecting(cls, columns: np.ndarray, n_stored: int) -> ColumnMap:
        """Column `k` is the stored column ``columns[k]``. They may repeat, and -1 is empty."""
        n_columns, given = len(columns), np.flatnonzero(columns >= 0)
        order = given[np.argsort(columns[given], kind="stable")]
        is_first = np.diff(columns[order], prepend=-1) != 0
        targets = np.full(n_stored, n_columns, np.int32)
        targets[columns[order[is_first]]] = order[is_first]
        if is_first.all():
            return cls(targets, n_columns)
        copies = np.full(n_columns, n_columns, np.int32)
        copies[order[:-1][~is_first[1:]]] = order[~is_first]
        return cls(targets, n_columns, copies)

    @classmethod
    def adding(cls, targets: np.ndarray, n_columns: int) -> ColumnMap:
        """Stored column `j` is added to column ``targets[j]``; -1 leaves it out."""
        return cls(np.where(targets < 0, n_columns, targets).astype(np.int32), n_columns)

    def then(self, other: ColumnMap) -> ColumnMap | None:
        """This map followed by `other`; None if that adds up columns which this one repeats."""
        if self.copies is None:
            targets = np.append(other.targets, np.int32(other.n_columns))[self.targets]
            return ColumnMap(targets, other.n_columns, other.copies)
        if other.most_terms > 1:
            return None
        originals = np.append(self._originals(), -1)[other.sources()]
        chosen = ColumnMap.selecting(originals, self.n_columns)
        return ColumnMap(self.targets, self.n_columns).then(chosen)

    def sources(self) -> np.ndarray:
        """For each column, a stored column that goes into it, or -1."""
        found = np.full(self.n_columns + 1, -1)
        found[self.targets] = np.arange(len(self.targets))
        return found[self._originals()]

    def _originals(self) -> np.ndarray:
        """For each column, the first of those that are the same as it."""
        originals = np.arange(self.n_columns + 1)
        if self.copies is not None:
            originals[self.copies] = np.arange(self.n_columns)
        originals = originals[:-1]
        while not np.array_equal(further := originals[originals], originals):
            originals = further
        return originals

    @cached_property
    def most_terms(self) -> int:
        """The most stored columns that are added into one."""
        return int(np.bincount(self.targets[self.targets < self.n_columns]).max(initial=1))

    @cached_property
    def gain(self) -> int:
        """The most entries that repeated columns add to a row, before any are added up."""
        if self.copies is None:
            return 0
        return self.most_terms * int((self.copies < self.n_columns).sum())

    @cached_property
    def effects(self) -> tuple[bool, bool, bool]:
        """Whether it drops columns, adds some up and repeats some. If not, lengths are kept."""
        return bool((self.targets == self.n_columns).any()), self.most_terms > 1, self.gain > 0

    @cached_property
    def is_identity(self) -> bool:
        return np.array_equal(self.targets, np.arange(self.n_columns))
