"""Which rows come at each position of each epoch. Samplers know nothing of stores or ranks."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from .shuffled import Shuffled, ShuffledBlocks
from .weighted import Weighted


class Sampler(Protocol):
    def __len__(self) -> int:
        """The units in an epoch. Batch sizes, ranks and states all count these."""

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        """The int64 row number of each unit.

        It is a pure function, which any thread or process may ask for any units. That is all that
        ranks, workers and resuming need.
        """


@dataclass(frozen=True)
class InOrder:
    length: int

    def __len__(self) -> int:
        return self.length

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        return units


@dataclass(frozen=True, eq=False)
class Subset:
    """Another sampler, which picks among the rows `chosen`."""

    sampler: Sampler
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.sampler)

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        return self.chosen.take(self.sampler.rows(units, epoch))


@dataclass(frozen=True, eq=False)
class Order:
    """The loader's arguments that say which rows come when.

    `rows`, if given, are the `length` rows to choose from. `weights`, if given, has one weight for
    each of those, and they are then drawn with replacement.
    """

    length: int
    shuffle: bool
    seed: int | str
    rows: np.ndarray | None = None
    weights: np.ndarray | None = None
    block_size: int = 1

    def sampler(self) -> Sampler:
        sampler: Sampler
        if self.weights is not None:
            sampler = Weighted(self.weights, self.seed)
        elif not self.shuffle:
            sampler = InOrder(self.length)
        elif self.block_size == 1:
            sampler = Shuffled(self.length, self.seed)
        else:
            sampler = ShuffledBlocks(self.length, self.seed, self.block_size)
        return sampler if self.rows is None else Subset(sampler, self.rows)

    @cached_property
    def fingerprint(self) -> str:
        """Saved states hold this, so it can't change."""
        digest = hashlib.sha256()
        random = self.shuffle or self.weights is not None
        digest.update(f"{self.length},{(self.seed, self.block_size) if random else None}".encode())
        for name, array, dtype in ((b"rows", self.rows, "<i8"), (b"weights", self.weights, "<f8")):
            if array is not None:
                digest.update(name)
                digest.update(np.ascontiguousarray(array, dtype).data)
        return digest.hexdigest()
