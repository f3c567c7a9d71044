"""From windows of row numbers to batches. Row numbers and labels are uploaded once a window."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch

from ..kernels.cpu import threads
from ..kernels.memory import Recycler, upload
from ..kernels.torch_private import stream_handle
from ..store.matrix import Matrix
from .background import one_ahead
from .labels import RowValues
from .outputs import Dense, Output, separate
from .staging import Holder, Stager

Batch = dict[str, Any]
#: Row numbers end to end, and the size of each batch.
Window = tuple[np.ndarray, list[int]]

_WINDOW_ROWS = 1 << 16
_WINDOW_BATCHES = 256
_WINDOW_LABEL_BYTES = 16 << 20
#: Entries in a window that comes from disk or host memory. Up to three are held at once.
_FETCHED_NNZ = 1 << 24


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
                stream, done = stream_handle(index), 0
                while done < len(steps) and stream_handle(index) == stream:
                    yield next(batches)
                    done += 1
            steps = steps[done:]

    def _window_steps(self, batch_size: int) -> int:
        """How many batches to prepare at a time."""
        label_bytes = sum(values.row_bytes for values in self.labels.values())
        rows = min(_WINDOW_ROWS, _WINDOW_LABEL_BYTES // max(1, label_bytes))
        for stager in self._stagers.values():
            if stager.fetches:
                layout = stager.matrix.layout
                rows = min(rows, _FETCHED_NNZ * layout.n_rows // max(1, layout.nnz))
        return min(max(1, rows // batch_size), _WINDOW_BATCHES)

    def _from_windows(
        self, windows: Iterable[Window], in_worker: bool
    ) -> Generator[Batch, None, None]:
        with closing(self._fetch_all(windows)) as fetched:
            for (rows, sizes), holders in fetched:
                index = upload(rows, self.device)
                columns = {
                    key: self._matrix_batches(key, holder, index, sizes, in_worker)
                    for key, holder in holders.items()
                }
                labels = {key: values.take(rows, index) for key, values in self.labels.items()}
                # Kernels read `index`, so the user gets a copy.
                for key, values in {"index": index.clone(), **labels}.items():
                    parts = separate(values, sizes)
                    # Sending one part to another process would move the memory of them all.
                    columns[key] = map(torch.clone, parts) if in_worker else iter(parts)
                named = list(columns.items())
                for _ in sizes:
                    yield {key: next(column) for key, column in named}
                del holders, columns, named  # so that the next fetch can reuse their memory

    def _fetch_all(
        self, windows: Iterable[Window]
    ) -> Generator[tuple[Window, dict[str, Holder]], None, None]:
        def fetch(window: Window) -> tuple[Window, dict[str, Holder]]:
            return window, {key: stager.fetch(window[0]) for key, stager in self._stagers.items()}

        far = [stager.matrix.device.type for stager in self._stagers.values() if stager.fetches]
        if set(far) != {"cpu"}:  # nothing to fetch, or from a GPU, on whose stream it must stay
            return (fetch(window) for window in windows)
        # Where the CPU also makes the batches and trains, its other cores are taken.
        return one_ahead(fetch, windows, threads.work_alone if self.device.type == "cpu" else None)

    def _matrix_batches(
        self, key: str, holder: Holder, index: torch.Tensor, sizes: list[int], in_worker: bool
    ) -> Iterator[Any]:
        output = self.matrices[key][1]
        memory = _SharedMemory(self.device) if in_worker else self._memory[key]
        dense = output.dtype if isinstance(output, Dense) else None
        groups = self._stagers[key].stage(holder, index, sizes, dense)
        return chain.from_iterable(starmap(partial(output.batches, memory=memory), groups))

    @cached_property
    def _stagers(self) -> dict[str, Stager]:
        return {key: Stager(matrix, self.device) for key, (matrix, _) in self.matrices.items()}

    @cached_property
    def _memory(self) -> dict[str, Recycler]:
        return {key: Recycler(self.device) for key in self.matrices}


def next_ordinary(batches: Iterator[Batch]) -> Batch:
    """The next batch, made outside inference mode: those made along with it may be trained on."""
    if not torch.is_inference_mode_enabled():
        return next(batches)
    with torch.inference_mode(False):
        return next(batches)


class _SharedMemory(Recycler):
    """A worker's batch leaves its process, so it starts in shared memory and is never reused."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        storage = torch.UntypedStorage._new_shared(max(1, count * dtype.itemsize))
        flat = torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, (count,), (1,))
        return flat.view(shape).data  # a tensor of its own, not a view
