"""Binomial thinning, as kernels/thinning.py defines it.

Large counts are drawn by numpy, on the host: some devices have no float64, and torch doesn't
promise how it rounds. So this waits for the device.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..csr import Csr, narrow, offsets_of, signed, widen
from ..draws import THIN, THIN_RATE, draw, row_key
from ..thinning import (
    CERTAIN,
    INVERTED_MEAN,
    INVERTED_MOST,
    LOG_OF_TWO,
    LOG_SERIES,
    ROOT_HALF_BITS,
    TABULATED,
    Thinning,
)
from .rows import pieces


def thin(matrix: Csr, rows: Tensor | None, how: Thinning, out: Csr) -> Csr:
    keys, rates = row_key(how.key, how.ids, THIN), how.rates
    if rates is None:
        spread = draw(row_key(how.key, how.ids, THIN_RATE), torch.zeros_like(keys)) >> 1
        rates = how.low + ((how.high - how.low) * spread >> 31)
    is_rest = (2 * rates > CERTAIN) != how.rest
    rates = torch.minimum(rates, CERTAIN - rates)
    starts = matrix.indptr[:-1] if rows is None else matrix.indptr[rows]
    lengths, end = torch.zeros_like(keys), 0
    for _, slot, place in pieces(out.indptr, int(out.indptr[-1])):
        entry = starts[slot] + place - out.indptr[slot]
        indices = signed(matrix.indices)[entry]
        columns = widen(indices, torch.int64, matrix.indices.dtype)
        counts = widen(signed(matrix.data)[entry], torch.int64, matrix.data.dtype)
        drawn = _binomial(counts, rates[slot], keys[slot], columns)
        drawn = torch.where(is_rest[slot], counts - drawn, drawn)
        kept = drawn.nonzero()[:, 0]
        span, end = slice(end, end + len(kept)), end + len(kept)
        signed(out.indices)[span] = indices[kept]
        signed(out.data)[span] = signed(narrow(drawn[kept], out.data.dtype))
        lengths.index_add_(0, slot, (drawn != 0).long())
    return replace(out, indptr=offsets_of(lengths))


def _binomial(counts: Tensor, rates: Tensor, keys: Tensor, columns: Tensor) -> Tensor:
    drawn, uniform = torch.zeros_like(counts), draw(keys, columns) >> 1
    distinct, which = rates.unique(return_inverse=True)
    above = distinct.new_zeros(len(distinct), 0)
    for n in range(1, min(TABULATED, int(counts.max()) + 1)):
        padded = torch.nn.functional.pad(above, (1, 1))
        padded[:, 0] = 1 << 31
        above = padded[:, 1:] + ((1 << 31) - padded.diff() * distinct[:, None] >> 32)
        at = (counts == n).nonzero()[:, 0]
        drawn[at] = (uniform[at, None] < above[which[at]]).sum(1)
    at = (counts >= TABULATED).nonzero()[:, 0]
    own_keys = row_key(keys[at], columns[at], THIN).cpu()
    trials, p = counts[at].cpu().numpy().astype(np.float64), rates[at].cpu().numpy() / CERTAIN
    drawn[at] = torch.from_numpy(_large(trials, p, own_keys)).to(counts.device)
    return drawn


def _large(n: np.ndarray, p: np.ndarray, keys: Tensor) -> np.ndarray:
    drawn, counter = np.full(len(n), -1, np.int64), 0
    while len(left := np.flatnonzero(drawn < 0)):
        is_inverted = n[left] * p[left] < INVERTED_MEAN
        for at, attempt in ((left[is_inverted], _invert), (left[~is_inverted], _reject)):
            words = draw(keys[at], torch.tensor([[counter], [counter + 1]], device="cpu")).numpy()
            drawn[at] = attempt(n[at], p[at], *((words + 0.5) / CERTAIN))
        counter += 2
    return drawn


# Each of the two attempts gives -1 where it must be made again.


def _invert(n: np.ndarray, p: np.ndarray, u: np.ndarray, _: np.ndarray) -> np.ndarray:
    chance, square, bits, odds = np.ones(len(n)), 1 - p, n.astype(np.int64), p / (1 - p)
    with np.errstate(under="ignore"):
        while bits.any():
            chance = np.where(bits & 1, chance * square, chance)
            square, bits = square * square, bits >> 1
    drawn, at, k = np.full(len(n), -1.0), np.arange(len(n)), 0.0
    while len(at):
        drawn[at[u < chance]] = k
        goes_on = (u >= chance) & (k < np.minimum(n[at], INVERTED_MOST))
        at, u, chance = at[goes_on], (u - chance)[goes_on], chance[goes_on]
        chance = chance * (odds[at] * (n[at] - k) / (k + 1))
        k += 1
    return drawn


def _reject(n: np.ndarray, p: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    deviation, odds, u = np.sqrt(n * p * (1 - p)), p / (1 - p), u - 0.5
    b = 1.15 + 2.53 * deviation
    a, edge = 0.0248 * b + 0.01 * p - 0.0873, 0.5 - np.abs(u)
    k = np.floor((2 * a / edge + b) * u + (n * p + 0.5))
    is_possible, k, mode = (k >= 0) & (k <= n), k.clip(0, n), np.floor((n + 1) * p)
    height = _log(v * ((2.83 + 5.1 / b) * deviation) / (a / (edge * edge) + b))
    log_ratio = (
        (mode + 0.5) * _log((mode + 1) / (odds * (n - mode + 1)))
        + (n + 1) * _log((n - mode + 1) / (n - k + 1))
        + (k + 0.5) * _log(odds * (n - k + 1) / (k + 1))
        + (_stirling(mode) + _stirling(n - mode) - _stirling(k) - _stirling(n - k))
    )
    is_squeezed = (edge >= 0.07) & (v <= 0.92 - 4.2 / b)
    return np.where(is_possible & (is_squeezed | (height <= log_ratio)), k, -1)


def _log(x: np.ndarray) -> np.ndarray:
    exponent = x.view(np.int64) - ROOT_HALF_BITS >> 52
    mantissa = (x.view(np.int64) - (exponent << 52)).view(np.float64)
    t, series = (mantissa - 1) / (mantissa + 1), np.zeros(len(x))
    for coefficient in LOG_SERIES:
        series = series * (t * t) + coefficient
    return exponent * LOG_OF_TWO + t * series


def _stirling(k: np.ndarray) -> np.ndarray:
    """What ``log(k!)`` has over Stirling's formula at ``k + 1``. The series is poor only for the
    first few `k`, whose probability is under 1e-10 with such a mean."""
    x = 1 / (k + 1)
    return (1 / 12 - (1 / 360 - 1 / 1260 * (x * x)) * (x * x)) * x
