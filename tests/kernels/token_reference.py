"""Tokens by their definition, a row at a time in numpy and Python's own integers."""

import numpy as np
import torch

from sparseloader.kernels import draws
from sparseloader.kernels.form import Form
from sparseloader.kernels.tokens import BIN_RULES, SELECTIONS, WEIGHTED, TokenBatch
from tests.kernels.reference import as_csr

KEY = draws.epoch_key(3, 1)


def drawn(key, row, purpose, counters):
    keys = draws.row_key(key, torch.tensor(int(row)), purpose)
    return draws.draw(keys, torch.tensor(np.asarray(counters, np.int64))).numpy()


def bin_limits(values, bins):
    """R and L of each value. NaN is the least."""
    ranks = np.where(np.isnan(values), 0, 1 + np.unique(values, return_inverse=True)[1])
    below, at_most = (np.searchsorted(np.sort(ranks), ranks, side) for side in ("left", "right"))
    places = np.arange(bins - 1) * (len(values) - 1)
    left = (places < below[:, None] * (bins - 2)).sum(1)
    return left, (places <= (at_most[:, None] - 1) * (bins - 2)).sum(1)


def row_tokens(columns, values, rules, key, row):
    """The ids, values and hidden flags of a row's selected entries."""
    ids = columns if rules.ids is None else rules.ids.numpy()[columns]
    kept = (values != 0) & (ids >= 0)
    columns, values, ids = columns[kept], values[kept], ids[kept]
    if not len(values):
        return ids, values, np.zeros(0, bool)
    if rules.bins:
        left, right = bin_limits(values, rules.bins)
        between = left + 1 + drawn(key, row, draws.BIN, columns) * (right - left) // 2**32
        choices = {
            "left": left + 1,
            "right": right,
            "random": np.where(left < right, between, right),
        }
        values = choices[BIN_RULES[rules.bin_rule]].astype(values.dtype)
    select, k = SELECTIONS[rules.select], rules.most
    if select == "top":
        ties = drawn(key, row, draws.TIES, columns) if rules.random_ties else columns
        chosen = np.lexsort((ties, -values))[:k]
    elif select == "first":
        chosen = np.arange(len(values))[:k]
    elif select == "random":
        chosen = np.sort(np.argsort(drawn(key, row, draws.SELECT, columns))[:k])
    else:
        sums = np.cumsum((values / values.max() * 2**30).astype(np.int64))
        targets = [int(u) * int(sums[-1]) >> 32 for u in drawn(key, row, draws.SELECT, range(k))]
        chosen = np.searchsorted(sums, targets, "right")
    counters = range(k) if select == "weighted" else columns[chosen]
    return ids[chosen], values[chosen], drawn(key, row, draws.HIDE, counters) < rules.hide


def expected(x, rows, rules, key=KEY, row_ids=None):
    """The batch of these rows of a scipy matrix. One that is out of range is empty."""
    shape = (len(rows), rules.length)
    ids, values = np.full(shape, rules.pad), np.zeros(shape, x.dtype)
    mask, hidden = np.zeros(shape, bool), np.zeros(shape, bool)
    special = [] if rules.special is None else rules.special.tolist()
    for slot, (row, row_id) in enumerate(
        zip(rows, rows if row_ids is None else row_ids, strict=True)
    ):
        span = slice(*x.indptr[row : row + 2]) if 0 <= row < x.shape[0] else slice(0)
        made = row_tokens(x.indices[span], x.data[span], rules, key, row_id)
        tokens = [*special[: rules.n_start], *made[0], *special[rules.n_start :]]
        entries = slice(rules.n_start, rules.n_start + len(made[0]))
        ids[slot, : len(tokens)], mask[slot, : len(tokens)] = tokens, True
        values[slot, entries], hidden[slot, entries] = made[1:]
    return TokenBatch(ids, values, mask, hidden)


def check(backend, device, x, rules, rows=None):
    """A back end's kernel on float32 or float64 `x`, which may hold zeros."""
    rows = list(range(x.shape[0])) if rows is None else rows
    csr = as_csr(x.indptr.astype(np.int64), x.indices, x.data, x.shape[1], device)
    dtype, row_ids = csr.data.dtype, [2**40 + 7 * slot for slot in range(len(rows))]
    assert dtype == torch.float64 or rules.select != WEIGHTED
    types = (torch.int64, dtype, torch.bool, torch.bool)
    out = tuple(torch.ones(len(rows), rules.length, dtype=t, device=device) for t in types)
    numbers = (torch.tensor(given, device=device) for given in (rows, row_ids))
    backend.tokens(csr, Form(), dtype, dtype)(rules.to(torch.device(device)), KEY, *numbers, out)
    for name, made, right in zip(
        TokenBatch._fields, out, expected(x, rows, rules, KEY, row_ids), strict=True
    ):
        np.testing.assert_array_equal(made.cpu().numpy(), right, f"{name} under {rules}")
