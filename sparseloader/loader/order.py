"""Which row comes at each position of each epoch. It knows nothing of stores, batches or ranks."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .permutation import derive_key, permute, uniform

#: With `block_size`, the rows of this many blocks are shuffled together.
MIXED_BLOCKS = 256


@dataclass(frozen=True, eq=False)
class Order:
    """A pure function of ``(seed, epoch, position)``.

    `rows`, if given, are the `length` rows to choose from. `weights`, if given, has one weight for
    each of those, and they are then drawn with replacement.
    """

    length: int
    shuffle: bool
    seed: int | str
    rows: np.ndarray | None = None
    weights: np.ndarray | None = None
    block_size: int = 1

    def __call__(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The rows at `positions`, which rise."""
        if self.weights is not None:
            draws = uniform(positions, derive_key(self.seed, epoch)) * self._cumulative[-1]
            chosen = np.searchsorted(self._cumulative, draws, side="right")
        elif not self.shuffle:
            chosen = positions
        elif self.block_size == 1:
            chosen = permute(positions, self.length, derive_key(self.seed, epoch))
        else:
            chosen = self._by_blocks(epoch, positions)
        return chosen if self.rows is None else self.rows[chosen]

    @cached_property
    def _cumulative(self) -> np.ndarray:
        assert self.weights is not None
        return np.cumsum(self.weights / self.weights.max())

    def _by_blocks(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Shuffle whole blocks, then the rows within each group of `MIXED_BLOCKS` of them."""
        size, n, key = self.block_size, self.length, derive_key(self.seed, epoch)
        span = size * MIXED_BLOCKS
        last_group = max(n // span - 1, 0)  # it takes the remainder too, so that none is small
        groups = np.minimum(positions // span, last_group)
        names, firsts = np.unique(groups, return_index=True)
        mixed = np.empty_like(positions)
        for group, first, stop in zip(names.tolist(), firsts, [*firsts[1:], None], strict=True):
            start, length = group * span, n - group * span if group == last_group else span
            group_key = derive_key(self.seed, epoch, group)
            mixed[first:stop] = start + permute(positions[first:stop] - start, length, group_key)
        blocks, within = np.divmod(mixed, size)
        whole = blocks < n // size
        blocks[whole] = permute(blocks[whole], n // size, key)
        # Rotating the rows moves the blocks' borders, and the short last block, every epoch.
        rotation = int(uniform(np.zeros(1, np.int64), key)[0] * n)
        return (blocks * size + within + rotation) % n

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        random = self.shuffle or self.weights is not None
        digest.update(f"{self.length},{(self.seed, self.block_size) if random else None}".encode())
        if self.rows is not None:
            digest.update(b"rows" + self.rows.astype("<i8").tobytes())
        if self.weights is not None:
            digest.update(b"weights" + self.weights.astype("<f8").tobytes())
        return digest.hexdigest()
