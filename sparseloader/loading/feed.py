"""From windows of row numbers to batches. Row numbers and labels are uploaded once a window."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..kernels.cuda import runtime
from ..kernels.memory import Recycler, upload
from ..store.matrix import Matrix
from .labels import RowValues
from .outputs import Dense, Output, separate
from .staging import Staged

Batch = dict[str, Any]
#: Row numbers end to end, and the size of each batch.
Window = tuple[np.ndarray, list[int]]

_WINDOW_ROWS = 1 << 16
_WINDOW_BATCHES = 256
_WINDOW_LABEL_BYTES = 16 << 20
#: Entries in a window whose rows are copied. The CPU's should still be in the cache when used.
_WINDOW_NNZ = {"cpu": 1 << 20}
_DEVICE_WINDOW_NNZ = 1 << 24


@dataclass(frozen=True, eq=False)
class Feed:
    matrices: dict[str, tuple[Matrix, Output]]
    labels: dict[str, RowValues]
    device: torch.device

    @property
    def on_host(self) -> bool:
        devices = (self.device, *(matrix.device for matrix, _ in self.matrices.values()))
        return all(device.type == "cpu" for device in devices)

    def batches(
        self, window_of: Callable[[range], Window], steps: range, batch_size: int, in_worker: bool
    ) -> Generator[Batch, None, None]:
        """A batch for each of `steps`, whose rows `window_of` works out."""
        size, index = self._window_steps(batch_size), self.device.index
        while steps:
            windows = (window_of(steps[at : at + size]) for at in range(0, len(steps), size))
            with closing(self._from_windows(windows, in_worker)) as batches:
                if self.device.type != "cuda":
                    yield from batches
                    return
                # What was prepared on one stream isn't safe on another, so a change starts afresh.
                stream, done = runtime.current_stream(index), 0
                while done < len(steps) and runtime.current_stream(index) == stream:
                    yield next(batches)
                    done += 1
            steps = steps[done:]

    def _window_steps(self, batch_size: int) -> int:
        """How many batches to prepare at a time."""
        label_bytes = sum(values.row_bytes for values in self.labels.values())
        rows = min(_WINDOW_ROWS, _WINDOW_LABEL_BYTES // max(1, label_bytes))
        for matrix, output in self.matrices.values():
            if not isinstance(output, Dense):
                budget = _WINDOW_NNZ.get(self.device.type, _DEVICE_WINDOW_NNZ)
                rows = min(rows, budget * matrix.shape[0] // max(1, matrix.layout.nnz))
        return min(max(1, rows // batch_size), _WINDOW_BATCHES)

    def _from_windows(
        self, windows: Iterable[Window], in_worker: bool
    ) -> Generator[Batch, None, None]:
        keys = [*self.matrices, "index", *self.labels]
        for rows, sizes in windows:
            index = upload(rows, self.device)
            columns: list[Iterable[Any]] = []
            for key, (matrix, output) in self.matrices.items():
                memory = _SharedMemory(self.device) if in_worker else self._memory[key][0]
                columns.append(
                    output.batches(Staged(matrix, rows, index, self._memory[key][1]), sizes, memory)
                )
            # Kernels read `index`, so the user gets a copy.
            for values in (index.clone(), *(v.take(rows, index) for v in self.labels.values())):
                parts = separate(values, sizes)
                # Sending one part to another process would move the memory of them all.
                columns.append(map(torch.clone, parts) if in_worker else parts)
            named = list(zip(keys, map(iter, columns), strict=True))
            for _ in sizes:
                yield {key: next(column) for key, column in named}

    @cached_property
    def _memory(self) -> dict[str, tuple[Recycler, Recycler]]:
        """For each matrix, memory for its batches and for its windows."""
        return {key: (Recycler(self.device), Recycler(self.device)) for key in self.matrices}


class _SharedMemory(Recycler):
    """A worker's batch leaves its process, so it starts in shared memory and is never reused."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        storage = torch.UntypedStorage._new_shared(max(1, int(np.prod(shape)) * dtype.itemsize))
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, shape)
