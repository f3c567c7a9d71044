"""What a benchmark runs on: the user's settings, and a matrix described in TOML or in a file."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

from ..errors import listing
from .synthetic import synthetic_counts

_DEFAULT_BATCH_SIZES = (128, 1024)
_SIZES = ("rows", "columns", "nnz_per_row")
_KEYS = (*_SIZES, "batch_sizes")


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    batch_sizes: tuple[int, ...]
    make: Callable[[], sp.csr_matrix]

    def matrix(self) -> sp.csr_matrix:
        """float32, with sorted indices. Callers must not change it."""
        return _latest(self.make)

    @property
    def is_counts(self) -> bool:
        """Whether its rows can be normalised and logged."""
        data = self.matrix().data
        return bool(((data >= 0) & (data < np.inf)).all())


@dataclass(frozen=True)
class Settings:
    device: torch.device
    #: Workload names or files. Empty leaves the choice to each suite.
    names: tuple[str, ...] = ()
    #: Empty leaves the choice to each workload.
    batch_sizes: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    repeats: int = 5
    #: Multiplies the number of rows of synthetic workloads.
    scale: float = 1.0

    def workloads(self, *defaults: str) -> list[Workload]:
        """The workloads that the user named, or else the suite's `defaults`."""
        return [_find(name, self.scale) for name in self.names or defaults]

    def batch_sizes_of(self, workload: Workload) -> tuple[int, ...]:
        return self.batch_sizes or workload.batch_sizes


@lru_cache(maxsize=1)
def _latest(make: Callable[[], sp.csr_matrix]) -> sp.csr_matrix:
    return make()


def built_in() -> dict[str, Path]:
    """The shipped workloads: inside the package in a wheel, and beside it in a checkout."""
    here = Path(__file__).parent
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_workload(name: str, scale: float = 1.0) -> Workload:
    """A built-in workload, a TOML file like theirs, or any file that `load` reads.

    `scale` multiplies a synthetic workload's number of rows.
    """
    path = built_in().get(name, Path(name))
    if not path.exists():
        raise FileNotFoundError(
            f"{name!r} is no file and no workload. Workloads: {listing(built_in())}"
        )
    if path.suffix != ".toml":
        return Workload(path.name, _DEFAULT_BATCH_SIZES, partial(_read, path))
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    unknown = config.keys() - set(_KEYS)
    if unknown:
        raise ValueError(f"{path} has unknown keys {listing(unknown)}. Known: {listing(_KEYS)}")
    batch_sizes = config.get("batch_sizes", list(_DEFAULT_BATCH_SIZES))
    for key in _SIZES:
        if not _is_count(config.get(key)):
            raise ValueError(f"{path}: {key} must be a positive integer, not {config.get(key)!r}")
    if not isinstance(batch_sizes, list) or not batch_sizes or not all(map(_is_count, batch_sizes)):
        raise ValueError(
            f"{path}: batch_sizes must be a list of positive integers, not {batch_sizes!r}"
        )
    n_rows, n_columns, nnz_per_row = (config[key] for key in _SIZES)
    make = partial(synthetic_counts, max(1, round(n_rows * scale)), n_columns, nnz_per_row)
    return Workload(path.stem, tuple(batch_sizes), make)


_find = cache(find_workload)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _read(path: Path) -> sp.csr_matrix:
    from ..io.load import load

    matrix = load(path, device="cpu").to_scipy().astype(np.float32, copy=False)
    if not min(matrix.shape):
        raise ValueError(f"{path} has shape {matrix.shape}, so there is nothing to time")
    return matrix
