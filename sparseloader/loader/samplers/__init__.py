"""Which rows come at each position of each epoch. Samplers know nothing of ranks or tiers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ..groups import pieces
from .shares import InShares, Shares
from .shuffled import Shuffled, ShuffledBlocks
from .units import Drawn, Units
from .weighted import LabelWeights, Weighted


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
class InUnits:
    """Another sampler, which picks among `units` of several rows."""

    sampler: Sampler
    units: Units
    seed: int | str

    def __len__(self) -> int:
        return len(self.sampler)

    def rows(self, units: np.ndarray, epoch: int) -> Drawn:
        return self.units.draw(self.sampler.rows(units, epoch), self.seed, epoch)


@dataclass(frozen=True, eq=False)
class Order:
    """The loader's arguments that say which rows come when.

    `rows`, if given, are the `length` rows to choose from. With `weights`, one for each of those,
    or with `shares`, they are drawn with replacement. With `units`, what is chosen is a unit.
    """

    length: int
    shuffle: bool
    seed: int | str
    rows: np.ndarray | None = None
    weights: np.ndarray | LabelWeights | None = None
    block_size: int = 1
    shares: Shares | None = None
    units: Units | None = None

    def sampler(self) -> Sampler | InUnits:
        sampler: Sampler
        if self.shares is not None:
            sampler = InShares(self.shares, self.length, self.seed, self.block_size)
        elif self.weights is not None:
            sampler = Weighted(self.weights, self.seed)
        elif not self.shuffle:
            sampler = InOrder(self.length)
        elif self.block_size == 1:
            sampler = Shuffled(self.length, self.seed)
        else:
            sampler = ShuffledBlocks(self.length, self.seed, self.block_size)
        if self.rows is not None:
            sampler = Subset(sampler, self.rows)
        return sampler if self.units is None else InUnits(sampler, self.units, self.seed)

    @cached_property
    def fingerprint(self) -> str:
        """Saved states hold this, so it can't change."""
        digest = hashlib.sha256()
        random = self.shuffle or self.weights is not None
        digest.update(f"{self.length},{(self.seed, self.block_size) if random else None}".encode())
        for name, array, dtype in ((b"rows", self.rows, "<i8"), (b"weights", self.weights, "<f8")):
            if array is not None:
                digest.update(name)
                for piece in pieces(len(array)):
                    digest.update(np.ascontiguousarray(array[piece], dtype).data)
        for draws in (self.shares, self.units):
            if draws is not None:  # both are random, with or without `shuffle`
                digest.update(f"{self.seed},{self.block_size},{draws.fingerprint}".encode())
        return digest.hexdigest()
