"""Parts that store their rows alike, from all of which rows are copied in one go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...kernels.csr import Csr
from ...kernels.parts import Source
from .interface import Allocate, Layout, host_offsets
from .packed import Packed


class Stack:
    """Parts end to end, which have the same layout, tier, value type and index type.

    This one asks each part in turn. A layout's `stack` may give one that needn't.
    """

    def __init__(self, parts: Sequence[Layout]) -> None:
        self.parts, self.n_columns = parts, max(part.n_columns for part in parts)

    def take(self, numbers: np.ndarray, rows: np.ndarray, allocate: Allocate) -> Source:
        """Row ``rows[k]`` of part ``numbers[k]``, on the host, under its stored columns or ranks.

        The rows are in order of part, and there is at least one.
        """
        edges = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(rows)]
        if len(edges) == 2 and self.parts[numbers[0]].device.type == "cpu":
            return stored(self.parts[numbers[0]].take(rows, allocate))
        taken = (self.parts[numbers[a]].take(rows[a:b]) for a, b in pairwise(edges))
        pieces = [stored(piece.moved(Tensor.cpu)) for piece in taken]

        def offsets(name: str) -> Tensor:
            lengths = [np.diff(getattr(piece, name).numpy()) for piece in pieces]
            return torch.from_numpy(host_offsets(np.concatenate(lengths)))

        def items(name: str) -> Tensor:
            arrays = [getattr(piece, name) for piece in pieces]
            out = allocate((sum(map(len, arrays)),), arrays[0].dtype)
            np.concatenate([array.numpy() for array in arrays], out=out.numpy())
            return out

        if isinstance(pieces[0], Csr):
            return Csr(offsets("indptr"), items("indices"), items("data"), self.n_columns)
        arrays = {name: offsets(name) for name in ("indptr", "word_offsets")}
        return replace(pieces[0], **arrays, words=items("words"), n_columns=self.n_columns)


def stored(layout: Layout) -> Source:
    """The arrays of a plain or packed layout in memory."""
    source = layout.packed if isinstance(layout, Packed) else layout.csr
    assert source is not None
    return source
