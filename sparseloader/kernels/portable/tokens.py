"""Tokens, by the definitions in kernels/tokens.py. Rows are padded to the longest, so that every
step is one operation along the last axis."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import draws
from ..csr import Csr, signed, widen
from ..form import Form
from ..interface import Tokenize
from ..tokens import FIRST, LEFT, RANDOM, RIGHT, WEIGHT_SCALE, WEIGHTED, TokenArrays, TokenRules
from .rows import in_working_type, longest_row, transform

_CELLS = 1 << 21
_LAST = torch.iinfo(torch.int64).max


def tokens(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tokenize:
    form, real = in_working_type(form, real, matrix.device)
    longest = longest_row(matrix)
    steps = torch.arange(longest, device=matrix.device)

    def read(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's columns and values, with zeros after its end."""
        if not longest:
            return rows.new_zeros(len(rows), 1), rows.new_zeros(len(rows), 1, dtype=real)
        row = rows.clamp(max=matrix.n_rows - 1)[:, None]
        entry = matrix.indptr[row] + steps
        is_stored = (entry < matrix.indptr[row + 1]) & (row == rows[:, None])
        entry = entry * is_stored
        columns = widen(signed(matrix.indices)[entry], torch.int64, matrix.indices.dtype)
        y = transform(signed(matrix.data)[entry], matrix.data.dtype, row, columns, form, real, real)
        return columns, y.masked_fill(~is_stored, 0)

    def run(rules: TokenRules, key: int, rows: Tensor, row_ids: Tensor, out: TokenArrays) -> None:
        step = max(1, _CELLS // max(longest, rules.length))
        for start in range(0, len(rows), step):
            span = slice(start, start + step)
            made = _tokens(rules, key, row_ids[span, None], *read(rows[span]))
            for whole, part in zip(out, made, strict=True):
                if whole is not None:
                    whole[span] = part

    return run


def _tokens(
    rules: TokenRules, key: int, row_ids: Tensor, columns: Tensor, y: Tensor
) -> tuple[Tensor, ...]:
    def draw(purpose: int, counters: Tensor) -> Tensor:
        return draws.draw(draws.row_key(key, row_ids, purpose), counters)

    if rules.ids is not None and len(rules.ids):
        y = y.masked_fill(rules.ids[columns] < 0, 0)
    is_entry = y != 0
    n = is_entry.sum(1, keepdim=True)
    if rules.bins:
        y = (_bins(rules, y, n, draw(draws.BIN, columns)) * is_entry).to(y.dtype)

    place = torch.arange(rules.length, device=y.device) - rules.n_start
    number = place.clamp(min=0).expand(len(y), -1)
    count = n.clamp(max=rules.most)
    if rules.select == WEIGHTED:
        chosen, count = _weighted(y, draw(draws.SELECT, number)), (n > 0) * rules.most
    else:
        if rules.select == RANDOM:
            drawn = draw(draws.SELECT, columns).masked_fill(~is_entry, _LAST)
            is_entry = is_entry & (drawn.argsort(1).argsort(1) < rules.most)
        if rules.select in (FIRST, RANDOM):
            order = (~is_entry).byte().argsort(dim=1, stable=True)
        elif rules.random_ties:
            order = draw(draws.TIES, columns).argsort(1)
            order = order.gather(1, _keys(y).gather(1, order).argsort(dim=1, stable=True))
        else:
            order = _keys(y).argsort(dim=1, stable=True)
        chosen = order.gather(1, number.clamp(max=y.shape[1] - 1))

    columns, is_chosen = columns.gather(1, chosen), (place >= 0) & (place < count)
    mask = place < count + rules.n_end
    ids = rules.ids[columns] if rules.ids is not None and len(rules.ids) else columns
    if rules.special is not None:
        which = torch.where(place < 0, place, place - count) + rules.n_start
        ids = torch.where(is_chosen, ids, rules.special[which.clamp(0, len(rules.special) - 1)])
    is_hidden = draw(draws.HIDE, number if rules.select == WEIGHTED else columns) < rules.hide
    values = y.gather(1, chosen).masked_fill(~is_chosen, 0)
    return ids.masked_fill(~mask, rules.pad), values, mask, is_hidden & is_chosen


def _keys(y: Tensor) -> Tensor:
    """int64 that rise as the values fall. Then come NaNs, and last zeros."""
    size = y.abs().view(torch.int64 if y.dtype == torch.float64 else torch.int32).long()
    keys = torch.where(y < 0, size, -size)
    return keys.masked_fill(y.isnan(), _LAST - 1).masked_fill(y == 0, _LAST)


def _bins(rules: TokenRules, y: Tensor, n: Tensor, drawn: Tensor) -> Tensor:
    keys, gaps = _keys(y), rules.bins - 2
    ordered, spacing = keys.sort(1).values, (n - 1).clamp(min=1)
    below = n - torch.searchsorted(ordered, keys, right=True)
    at_most = n - torch.searchsorted(ordered, keys)
    left = (below * gaps + spacing - 1) // spacing
    right = torch.where(n > 1, (at_most - 1) * gaps // spacing, gaps) + 1
    if rules.bin_rule in (LEFT, RIGHT):
        return left + 1 if rules.bin_rule == LEFT else right
    return torch.minimum(left + 1 + (drawn * (right - left) >> 32), right)


def _weighted(y: Tensor, drawn: Tensor) -> Tensor:
    sums = (y / y.amax(1, keepdim=True) * WEIGHT_SCALE).nan_to_num(0).long().cumsum(1)
    total, word = sums[:, -1:], 2**32 - 1
    target = drawn * (total >> 32) + (drawn * (total & word) >> 32 & word)
    return torch.searchsorted(sums, target, right=True).clamp(max=y.shape[1] - 1)
