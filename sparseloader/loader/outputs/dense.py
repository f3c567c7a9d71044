"""Dense batches: `[rows, columns]`, several of them from one launch where they are small."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ...kernels.torch_private import split_apart
from ...store.store import CSRStore
from ...store.window import ABSENT, Window
from .interface import ALIGNMENT, Context, Output, launches, stay_aligned


@dataclass(frozen=True)
class Dense(Output):
    dtype: torch.dtype
    n_columns: int
    row_bytes: int

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype) -> Dense:
        return cls(dtype, store.shape[1], store.shape[1] * dtype.itemsize)

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[Tensor]:
        budget = window.backend.LAUNCH_BYTES
        for gather, rows, group in window.gathers(self.dtype, sizes, context.scratch):
            planned = launches(group, self.row_bytes, budget)
            is_padded = len(planned) < len(group) and not stay_aligned(group, self.row_bytes)
            if is_padded:
                unit = ALIGNMENT // math.gcd(self.row_bytes, ALIGNMENT)
                rows = _padded(rows, group, unit)
                planned = [[n for size in parts for n in (size, -size % unit)] for parts in planned]
            counts = list(map(sum, planned))
            for parts, count, chosen in zip(
                planned, counts, rows.split_with_sizes(counts), strict=True
            ):
                made = [context.empty((count, self.n_columns), self.dtype)]
                if self.n_columns:
                    gather(chosen, made[0])
                if len(parts) > 1:
                    made = split_apart(made[0], parts)[:: 1 + is_padded][::-1]
                while made:  # no name keeps a batch, so its memory is free once the user is done
                    yield made.pop()
            del gather  # nor the unpacked rows, whose memory the next group takes


def _padded(rows: Tensor, sizes: list[int], unit: int) -> Tensor:
    """`rows`, with absent rows after each batch, up to a multiple of `unit`."""
    padded = rows.new_full((sum(n + -n % unit for n in sizes),), ABSENT)
    source = target = 0
    for size, run in groupby(sizes):  # there are at most three
        count, room = len(list(run)), size + -size % unit
        places = padded[target : target + count * room].view(count, room)[:, :size]
        places.copy_(rows[source : source + count * size].view(count, size))
        source, target = source + count * size, target + count * room
    return padded
