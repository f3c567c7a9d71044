"""Whether ten times the rows take ten times as long, in an epoch from a cold disk.

A small folder is unfairly quick: the disk's own cache, or a virtual machine's host, may still hold
it. So the fair baseline is ten small folders, one after another, which are as many bytes as the
large one. A plain read of the same files shows what the disk alone makes of their size.
At full scale it takes about 9 GB in the temporary folder.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ...io.convert import convert
from ...io.load import load
from ...loader.loader import SparseLoader
from ..contenders import drain, from_loader, require
from ..report import Comparison
from ..timing import cache_states, race
from ..workloads import Settings

_TIMES, _BLOCK_SIZE = 10, 32
_ONE, _TEN, _LARGE = "one small folder", "ten small folders", "one large folder"
_COUNTERS = Path("/proc/self/io")

Run = Callable[[], None]


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, batch_size = workload.matrix(), max(settings.batch_sizes_of(workload))
        weights = (np.arange(matrix.shape[1]) % 7 + 1).astype(np.float32)
        epoch = partial(_epoch, batch_size, settings.device, weights, matrix @ weights)
        with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as name:
            root = Path(name)
            small = [convert(matrix, root / "0")]
            small += [shutil.copytree(small[0], root / str(k)) for k in range(1, _TIMES)]
            large = convert(small, root / "large")
            evict = cache_states(root).get("cold") or (lambda: None)
            for job, make in (("epoch", epoch), ("plain read", _plain_read)):
                tenths = [make(folder) for folder in small]
                runs = {_ONE: tenths[0], _TEN: _in_turn(tenths), _LARGE: make(large)}
                seconds = race(runs, settings.repeats, settings.device, evict)
                extras = {}
                for key, one in runs.items():
                    evict()
                    extras[key] = _counted(one, matrix.shape[0] * (1 if key == _ONE else _TIMES))
                extras[_LARGE]["x one"] = seconds[_LARGE] / seconds[_ONE]
                extras[_LARGE]["x a tenth of ten"] = _TIMES * seconds[_LARGE] / seconds[_TEN]
                case = {"workload": workload.name, "rows": _TIMES * matrix.shape[0], "job": job}
                yield Comparison(case, seconds, (), extras=extras)


def _epoch(
    batch_size: int, device: torch.device, weights: np.ndarray, sums: np.ndarray, folder: Path
) -> Run:
    """A shuffled epoch, once every row of one has been found to have its weighted sum."""
    store = load(folder, device=device, mmap=True)
    loader = SparseLoader(store, batch_size, shuffle=True, block_size=_BLOCK_SIZE)
    found, on_device = np.zeros(len(store)), torch.from_numpy(weights).to(device)
    for batch in loader:
        found[batch["index"].cpu().numpy()] += (batch["X"] @ on_device).cpu().numpy()
    is_right = np.allclose(found, np.resize(sums, len(store)), rtol=1e-4, atol=1e-4)
    require(is_right, f"an epoch of {folder.name} gave wrong rows")
    return drain(from_loader(loader))


def _plain_read(folder: Path) -> Run:
    def read() -> None:
        buffer = bytearray(4 << 20)
        for name in ("indices.npy", "data.npy"):
            with open(folder / name, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    return read


def _in_turn(runs: Sequence[Run]) -> Run:
    def run_all() -> None:
        for one in runs:
            one()

    return run_all


def _counted(one: Run, n_rows: int) -> dict[str, float]:
    """What a run asks of the system and the disk for each row, where Linux tells."""
    if not _COUNTERS.exists():
        return {}

    def counts() -> np.ndarray:
        told = dict(line.split(": ") for line in _COUNTERS.read_text().splitlines())
        return np.array([int(told["syscr"]), int(told["read_bytes"])])

    before = counts()
    one()
    reads, n_bytes = ((counts() - before) / n_rows).tolist()
    return {"reads a row": reads, "disk B a row": n_bytes}
