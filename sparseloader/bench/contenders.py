"""Ways to make an epoch of shuffled dense batches, and the check that they make the right ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from ..io.load import load
from ..kernels.memory import empty
from ..loader.loader import SparseLoader
from ..store.store import CSRStore

#: Each call gives a new epoch of ``(row numbers, dense batch)``.
Contender = Callable[[], Iterable[tuple[Any, Tensor]]]

TARGET_SUM = 1e4
_CHECKED_BATCHES = 3
#: The floor's buffers on a GPU, together. They must outrun its L2 cache.
_GPU_FLOOR_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class Job:
    """Whole shuffled epochs of `matrix`, as batches of `dtype` on `device`."""

    matrix: sp.csr_matrix
    batch_size: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    #: Scale each row to `TARGET_SUM`, and take log1p.
    normalised: bool = False

    @property
    def n_bytes(self) -> int:
        return self.matrix.shape[0] * self.matrix.shape[1] * self.dtype.itemsize

    @cached_property
    def factors(self) -> np.ndarray:
        """What normalising multiplies each row by. Like ours, a rival's are worked out once."""
        totals = np.asarray(self.matrix.sum(axis=1, dtype=np.float64)).ravel()
        return (TARGET_SUM / np.where(totals == 0, TARGET_SUM, totals)).astype(np.float32)

    def shuffled_rows(self, seed: int) -> list[np.ndarray]:
        order = np.random.default_rng(seed).permutation(self.matrix.shape[0])
        return [order[at : at + self.batch_size] for at in range(0, len(order), self.batch_size)]

    def view_of(self, store: CSRStore) -> CSRStore:
        return store.normalize_total(TARGET_SUM).log1p() if self.normalised else store

    def check(self, name: str, contender: Contender) -> None:
        """Raise unless an epoch has each row once, and its first batches have the right values."""
        rows = np.sort(self.checked_rows(name, contender))
        once = np.array_equal(rows, np.arange(self.matrix.shape[0]))
        require(once, f"{name} didn't give each row once")

    def checked_rows(self, name: str, contender: Contender) -> np.ndarray:
        """The rows of an epoch. Raises unless its first batches, dense or CSR, are right."""
        seen = []
        tolerance = max(1e-5, 2 * torch.finfo(self.dtype).eps)
        for number, (rows, batch) in enumerate(contender()):
            seen.append(torch.as_tensor(rows).cpu().numpy().astype(np.int64))
            if number < _CHECKED_BATCHES:
                expected = torch.from_numpy(self.matrix[seen[-1]].toarray())
                if self.normalised:
                    expected.mul_(torch.from_numpy(self.factors[seen[-1], None])).log1p_()
                made = batch.cpu().float().to_dense()
                same = batch.shape == expected.shape and batch.dtype == self.dtype
                same = same and torch.allclose(made, expected, tolerance, 1e-7, True)
                require(same, f"{name} made a wrong batch")
        return np.concatenate(seen)


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise RuntimeError(f"{fault}, so it won't be timed")


def drain(contender: Contender) -> Callable[[], None]:
    """A run of one epoch that, like a training loop, holds a batch while the next is made."""

    def run() -> None:
        for _batch in contender():
            pass

    return run


def from_loader(loader: SparseLoader) -> Contender:
    return lambda: ((batch["index"], batch["X"]) for batch in loader)


def sparseloader(job: Job, store: CSRStore | None = None, **options: Any) -> Contender:
    view = job.view_of(load(job.matrix, device=job.device) if store is None else store)
    options = {
        "shuffle": True,
        "dtype": job.dtype,
        "device": job.device,
        "world_size": 1,
        **options,
    }
    return from_loader(SparseLoader(view, job.batch_size, **options))


def scipy_baselines(job: Job) -> dict[str, Contender]:
    """scipy's two ways, each followed by the copy if the device isn't the CPU."""
    shape = (min(job.batch_size, job.matrix.shape[0]), job.matrix.shape[1])
    buffer = (
        torch.empty(shape, pin_memory=True)
        if job.device.type == "cuda"
        else empty(shape, torch.float32, torch.device("cpu"))
    )
    seeds = count()

    def epoch(out: np.ndarray | None) -> Iterator[tuple[np.ndarray, Tensor]]:
        for rows in job.shuffled_rows(next(seeds)):
            part = job.matrix[rows]
            if job.normalised:
                part.data *= np.repeat(job.factors[rows], np.diff(part.indptr))
                np.log1p(part.data, out=part.data)
            dense = part.toarray(out=None if out is None else out[: len(rows)])
            yield rows, torch.from_numpy(dense).to(job.device, job.dtype)

    copy = "" if job.device.type == "cpu" else " + copy"
    return {
        f"scipy{copy}": partial(epoch, None),
        f"scipy, out={copy}": partial(epoch, buffer.numpy()),
    }


def floor(job: Job) -> Callable[[], None]:
    """`zero_()` on as many buffers of a batch's size as an epoch has batches."""
    n_rows, n_columns = job.matrix.shape
    size = min(job.batch_size, n_rows)
    batch_bytes = size * n_columns * job.dtype.itemsize
    n_buffers = (
        2 if job.device.type == "cpu" else min(max(2, _GPU_FLOOR_BYTES // batch_bytes), 1024)
    )
    buffers = [empty((size, n_columns), job.dtype, job.device) for _ in range(n_buffers)]
    full, rest = divmod(n_rows, size)

    def run() -> None:
        for buffer in islice(cycle(buffers), full):
            buffer.zero_()
        buffers[full % n_buffers][:rest].zero_()

    return run
