"""Rows of a ragged array, copied as bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .compiler import claim, launch
from .intrinsics import advance, copy_bytes, prefetch
from .numbers import inlined
from .threads import threads_for

_GRAIN = 32


def take(offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor) -> None:
    if out.numel():
        source, target = array.view(torch.uint8), out.view(torch.uint8)
        arguments = (offsets, source, array.itemsize, rows, len(rows), out_offsets, target)
        launch(_take, threads_for(out.nbytes), *arguments)


@inlined
def _take(
    work: Any,
    offsets: Any,
    source: Any,
    size: int,
    rows: Any,
    count: int,
    out_offsets: Any,
    target: Any,
) -> None:
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            prefetch(advance(source, offsets[rows[k]] * size))
        for k in range(first, last):
            start, length = out_offsets[k], out_offsets[k + 1] - out_offsets[k]
            copy_bytes(
                advance(target, start * size),
                advance(source, offsets[rows[k]] * size),
                length * size,
            )
        first, last = claim(work, count, _GRAIN)
