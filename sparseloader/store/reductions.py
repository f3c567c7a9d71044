"""Sums, means, variances and counts of a matrix's rows or columns, and a median over all shards.

Beside its result, each takes only a few bytes a row: rows are worked on a block at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import accumulator_type, index_type
from ..kernels.form import Form
from ..kernels.memory import upload
from .matrix import Block, Matrix
from .views.magnitudes import piece_length

# A variance under this share of the squared mean has lost too many digits to cancellation.
_ILL_CONDITIONED = {torch.float64: 1e-8, torch.float32: 1e-2}
#: What a block's entries may take: this much, or `_SCRATCH_A_ROW` for each of the matrix's rows.
_SCRATCH_BYTES, _SCRATCH_A_ROW = 8 << 20, 3
#: What an entry takes in the portable kernels, by whether they read it in place.
_PORTABLE_ENTRY_BYTES = {True: 64, False: 128}
#: Entries in a block that costs no memory. Ctrl-C waits for one block.
_IN_PLACE_NNZ = 1 << 26
_DIGIT_BITS = 16


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of each row or each column, zeros included, as tensors on the store's device.

    On Apple's GPUs, which have no float64, they are worked out in float32.

    Attributes
    ----------
    sum, mean : float64
    var : float64
        The variance with ``ddof=1``; 0 where there are fewer than two values.
    nnz : int64
        How many values are not zero.
    """

    sum: Tensor
    mean: Tensor
    var: Tensor
    nnz: Tensor


def column_stats(matrix: Matrix, rows: np.ndarray | None = None) -> Stats:
    """Statistics of the columns over all shards: over all their rows, or only `rows`."""
    return _stats(partial(column_sums, matrix, rows))


def row_stats(matrix: Matrix) -> Stats:
    real = accumulator_type(matrix.device)
    types = (real, real, real, torch.int64)
    whole = Stats(*(torch.empty(matrix.shape[0], dtype=t, device=matrix.device) for t in types))
    for block in _blocks(matrix):
        for name, part in vars(_stats(partial(_row_sums, matrix, block))).items():
            getattr(whole, name)[block.span] = part
    return whole


def _stats(sums: Callable[[Tensor | None], tuple[int, Tensor]]) -> Stats:
    count, (total, squares, nonzero) = sums(None)
    mean = total / max(count, 1)
    spread = squares - total * mean
    if bool((spread < _ILL_CONDITIONED[squares.dtype] * squares).any()):
        # About the mean, nothing large is left to cancel.
        _, (residue, squares, _) = sums(mean)
        spread = squares - residue * residue / count
        mean = mean + residue.nan_to_num(0, 0, 0) / count
    return Stats(total, mean, spread.clamp(min=0) / max(count - 1, 1), nonzero.round().long())


def column_sums(
    matrix: Matrix, rows: np.ndarray | None = None, center: Tensor | None = None
) -> tuple[int, Tensor]:
    """The number of rows in all shards, and `[3, columns]`: the sums of ``y - center``, of its
    square and of ``y != 0``."""
    matrix.require_columns(160, "Adding up each")
    real = accumulator_type(matrix.device)
    stored = torch.zeros(4, matrix.shape[1], dtype=real, device=matrix.device)
    for block in _blocks(matrix, rows):
        stored += matrix.backend.moments(block.csr, block.form, 0, center)
    count = sum(matrix.from_all_ranks(matrix.shape[0] if rows is None else len(rows)))
    return count, _with_absent(matrix.across_ranks(stored), count, matrix.fill, center)


def row_totals(matrix: Matrix, power: int = 1) -> Tensor:
    """Each row's sum of ``y``, or of its square, where zeros stay zeros."""
    real = accumulator_type(matrix.device)
    totals = torch.empty(matrix.shape[0], dtype=real, device=matrix.device)
    for block in _blocks(matrix):
        totals[block.span] = matrix.backend.moments(block.csr, block.form, 1, None)[power - 1]
    return totals


def _row_sums(matrix: Matrix, block: Block, center: Tensor | None) -> tuple[int, Tensor]:
    """As `column_sums`, for the rows of one block."""
    count, fill = matrix.shape[1], matrix.fill
    stored = matrix.backend.moments(block.csr, block.form, 1, center)
    if fill is None:
        return count, _with_absent(stored, count, None, center)
    # A row of nothing but fill values, less those at the places where this row has entries.
    spread = ((fill - fill.mean()) ** 2).sum()
    offset = fill.mean() - (torch.zeros_like(stored[0]) if center is None else center)
    nonzero = (fill != 0).sum().expand_as(offset)
    whole = torch.stack([count * offset, spread + count * offset**2, nonzero])
    replaced = matrix.backend.moments(block.csr, Form(binarize=True, column_factor=fill), 1, center)
    return count, stored[:3] + (whole - replaced[:3])


def _with_absent(stored: Tensor, count: int, fill: Tensor | None, center: Tensor | None) -> Tensor:
    """Sums of `count` terms from those over stored entries, where each absent one is `fill`."""
    if fill is None and center is None:
        return stored[:3].contiguous()
    value = torch.zeros_like(stored[0]) if fill is None else fill
    shifted = value if center is None else value - center
    return stored[:3] + torch.stack([shifted, shifted**2, value != 0]) * (count - stored[3])


def _blocks(matrix: Matrix, rows: np.ndarray | None = None) -> Iterator[Block]:
    layout, (n_rows, n_columns) = matrix.layout, matrix.shape
    scratch = max(_SCRATCH_BYTES, _SCRATCH_A_ROW * n_rows)
    in_place = rows is None and layout.csr is not None
    if matrix.backend.NAME == "portable":
        max_nnz = scratch // _PORTABLE_ENTRY_BYTES[in_place]
    elif in_place:
        max_nnz = _IN_PLACE_NNZ
    else:  # a block is still held while the next is read
        max_nnz = scratch // (2 * (index_type(n_columns).itemsize + layout.value_type.itemsize))
    # A block costs as much as its columns, however few its entries.
    return matrix.blocks(rows, max_nnz=max(max_nnz, n_columns), max_rows=piece_length(n_rows))


def positive_median(matrix: Matrix, values: Tensor, rows: np.ndarray | None) -> float | None:
    """The median of every shard's positive `values`, or ``values[rows]``; None if there are none.

    Positive floats are in the order of their bits. So the bits of the one in the middle are found
    16 at a time, by counting. Nothing is copied or sorted, and ranks exchange only counts.
    """
    width, length = 8 * values.itemsize, len(values if rows is None else rows)

    @cache
    def running_counts(known: int, shift: int) -> np.ndarray:
        """Of the values whose bits start with `known`, how many have each next digit or less."""
        counts, step = np.zeros(1 << _DIGIT_BITS, np.int64), piece_length(len(values))
        for span in (slice(start, start + step) for start in range(0, length, step)):
            chosen = span if rows is None else upload(rows[span].astype(np.int64), values.device)
            piece = values[chosen].cpu().numpy()
            leading = piece[piece > 0].view(f"i{values.itemsize}") >> shift
            digits = leading[leading >> _DIGIT_BITS == known] & len(counts) - 1
            counts += np.bincount(digits, minlength=len(counts))
        return matrix.across_ranks(torch.from_numpy(counts)).numpy().cumsum()

    def in_order(place: int) -> int:
        known = 0
        for shift in range(width - _DIGIT_BITS, -1, -_DIGIT_BITS):
            running = running_counts(known, shift)
            digit = int(np.searchsorted(running, place, side="right"))
            place -= int(running[digit - 1]) if digit else 0
            known = known << _DIGIT_BITS | digit
        return known

    count = int(running_counts(0, width - _DIGIT_BITS)[-1])
    if not count:
        return None
    middle = [in_order(place) for place in range((count - 1) // 2, count // 2 + 1)]
    return float(np.array(middle, f"i{values.itemsize}").view(f"f{values.itemsize}").mean())
