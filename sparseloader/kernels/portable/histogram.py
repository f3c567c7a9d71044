"""Adding entries to their columns' histograms. Sums of integers and extremes have no order."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, widen
from ..histogram import Histograms, ordered


def histogram(matrix: Csr, copies: Tensor | None, out: Histograms) -> None:
    columns, y, n_bins = widen(matrix.indices, torch.int64), matrix.data, len(out.counts) - 1
    at = (~((y == 0) | (y < out.low[columns]) | (y > out.high[columns]))).nonzero()[:, 0]
    columns, y = columns[at], y[at]
    bins = ((ordered(y) - out.start[columns]) * out.scale[columns]).clamp_(0, n_bins - 1).long()
    cells = bins.masked_fill_(y.isnan(), n_bins).mul_(matrix.n_columns).add_(columns)
    out.counts.view(-1).scatter_add_(
        0, cells, torch.ones_like(at) if copies is None else copies[at]
    )
    out.least.view(-1).scatter_reduce_(0, cells, y, "amin")
    out.greatest.view(-1).scatter_reduce_(0, cells, y, "amax")
