"""Units of several rows, which is what a loader's `sampler` gives."""

from __future__ import annotations

import hashlib
import inspect
import math
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

#: A user's sampler is told from another by about this many of its rows, in each of two epochs.
_PROBED_ROWS = 1 << 16
_PROBED_UNITS = 1 << 10


class Drawn(NamedTuple):
    """Each is `[units, ...]`."""

    rows: np.ndarray
    mask: np.ndarray
    controls: np.ndarray | None = None


class Units(Protocol):
    """A sampler that knows its store. The loader chooses which units come when."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one unit's rows."""

    @property
    def has_controls(self) -> bool: ...

    @property
    def fingerprint(self) -> str:
        """Differs for units that give other rows. Saved states hold it."""

    def draw(self, units: np.ndarray, seed: int | str, epoch: int) -> Drawn:
        """A pure function, as `Sampler.rows` is."""


def digest_of(*parts: Any) -> str:
    """A hash of arrays and of anything that prints the same everywhere."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.shape}".encode())
            digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        else:
            digest.update(f"{part},".encode())
    return digest.hexdigest()


class UserUnits:
    """A sampler of the user's own. Kernels trust row numbers, so all that it returns is checked."""

    has_controls = False

    def __init__(self, sampler: Any, n_rows: int, rows: np.ndarray | None) -> None:
        if isinstance(sampler, type) or not (
            hasattr(sampler, "__len__") and callable(getattr(sampler, "rows", None))
        ):
            found = sampler if isinstance(sampler, type) else type(sampler).__name__
            raise TypeError(
                "sampler must be Sets(...), Neighbors(...), or an object with __len__() and "
                f"rows(units, epoch), not {found}. For a fixed list of rows, pass rows=."
            )
        self._sampler, self._n_rows, self.length = sampler, n_rows, len(sampler)
        self._name = f"{type(sampler).__name__}.rows()"
        if self.length and not n_rows:
            raise ValueError(f"the sampler has {self.length:,} unit(s), and the store has no rows")
        self._is_allowed = None
        if rows is not None:
            self._is_allowed = np.zeros(n_rows + 1, bool)
            self._is_allowed[rows] = self._is_allowed[-1] = True
        self.shape = self._ask(np.zeros(1, np.int64), 0).shape[1:] if self.length else ()
        if 0 in self.shape:
            raise ValueError(f"{self._name} returned units of shape {self.shape}, with no rows")
        # Now, since later another thread may be in a sampler that keeps one epoch's plan.
        self.fingerprint = digest_of(self.length, self.shape, *self._identity())

    def draw(self, units: np.ndarray, seed: int | str, epoch: int) -> Drawn:
        rows = self._ask(units, epoch)
        if rows.shape[1:] != self.shape:
            raise ValueError(
                f"{self._name} returned units of shape {self.shape} and then {rows.shape[1:]}. "
                "All must have one shape: fill short ones with -1."
            )
        if rows.min() < -1 or rows.max() >= self._n_rows:
            found = self._first(rows, (rows < -1) | (rows >= self._n_rows), units, epoch)
            raise IndexError(
                f"{found}, which is out of range for a store of {self._n_rows:,} rows. Only -1 "
                "stands for no row."
            )
        rows = np.array(rows, np.int64, order="C")
        if self._is_allowed is not None and not (is_allowed := self._is_allowed[rows]).all():
            raise IndexError(
                f"{self._first(rows, ~is_allowed, units, epoch)}, which is not among the loader's "
                "`rows`. A sampler returns the store's row numbers, also when `rows` is given."
            )
        return Drawn(rows, rows >= 0)

    def _ask(self, units: np.ndarray, epoch: int) -> np.ndarray:
        given = self._sampler.rows(units.copy(), epoch)
        try:
            rows = np.ma.asarray(given.cpu() if isinstance(given, Tensor) else given)
        except ValueError as error:
            raise ValueError(
                f"{self._name} returned units of different shapes. Fill short ones with -1."
            ) from error
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(
                f"{self._name} must return integer row numbers, not {rows.dtype} values"
            )
        if rows.shape[:1] != units.shape:
            raise ValueError(
                f"{self._name} was asked for {len(units):,} unit(s), and returned shape "
                f"{rows.shape}. Its first axis must have one entry for each."
            )
        return (
            np.ma.filled(rows.astype(np.int64), -1) if np.ma.is_masked(rows) else np.asarray(rows)
        )

    def _first(self, rows: np.ndarray, is_bad: np.ndarray, units: np.ndarray, epoch: int) -> str:
        at = tuple(np.argwhere(is_bad)[0])
        return f"{self._name} returned row {rows[at]} for unit {units[at[0]]} of epoch {epoch}"

    def _identity(self) -> list[Any]:
        """What the sampler says it is; or else its class, its arguments and some of its rows.

        Other attributes may be caches or counters, and text may be a path, so they are left out.
        """
        sampler = self._sampler
        if (stated := getattr(sampler, "fingerprint", None)) is not None:
            return [stated() if callable(stated) else stated]
        parts: list[Any] = [type(sampler).__name__]
        for name in inspect.signature(type(sampler).__init__).parameters:
            value = getattr(sampler, name, getattr(sampler, f"_{name}", None))
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                parts.append(value if value.ndim else value.item())
            elif isinstance(value, Number):
                parts.append(value)
        most = min(_PROBED_UNITS, max(1, _PROBED_ROWS // math.prod(self.shape)))
        units = np.arange(0, self.length, max(1, -(-self.length // most)))
        for epoch in (0, 1) if self.length else ():
            with suppress(Exception):  # it is raised again if a pass comes to these units
                parts.append(self._ask(units, epoch).astype(np.int64))
        return parts
