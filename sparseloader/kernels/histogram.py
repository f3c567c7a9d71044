"""A histogram for each column, whose bins are equally wide in the bits of floats."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Histograms:
    """Of column `j`, zeros are left out, and so are values below ``low[j]`` or above ``high[j]``.

    Any other `y` is in bin ``(ordered(y) - start[j]) * scale[j]``, or the nearest there is. The
    tables are `[bins + 1, columns]`, and their last bin only counts NaN. `start` and `counts` are
    int64, and the others of `accumulator_type`.
    """

    low: Tensor
    high: Tensor
    start: Tensor
    scale: Tensor
    counts: Tensor
    least: Tensor
    greatest: Tensor

    @classmethod
    def between(cls, low: Tensor, high: Tensor, n_bins: int) -> Histograms:
        """Empty ones, whose bins reach from `low` to `high`."""
        start, shape = ordered(low), (n_bins + 1, len(low))
        scale = n_bins / ((ordered(high) - start).clamp_(min=0) + 1).to(low.dtype)
        extremes = (low.new_full(shape, end) for end in (torch.inf, -torch.inf))
        return cls(low, high, start, scale, start.new_zeros(shape), *extremes)


def ordered(values: Tensor) -> Tensor:
    """int64 in the order of these floats. The last two bits go, so no difference overflows."""
    bits = values.view(torch.int64 if values.itemsize == 8 else torch.int32)
    return torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits, bits).long() >> 2
