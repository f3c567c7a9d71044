"""Random draws as a pure function of seed, epoch, row, purpose and a counter.

    key      = epoch_key(seed, epoch)                 on the host, once a pass
    row_key  = splitmix64(key, 16 * row + purpose)    once a row
    draw     = mix(mix(counter ^ low half of row_key) + its high half)

The counter is a column or a draw number. `mix` is Chris Wellons's lowbias32, a bijection of 32-bit
words, so the draws of one row never tie, and they vectorise. This is the reference, in torch's
int64; cpu/draws.py and cuda/draws.cuh give the same bits.
"""

from __future__ import annotations

import hashlib

from torch import Tensor

# Purposes, below 16, repeated in cuda/draws.cuh.
SELECT, TIES, BIN, HIDE, THIN, THIN_RATE = range(6)

GOLDEN, SPLIT_FIRST, SPLIT_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B
_WORD = 0xFFFF_FFFF


def epoch_key(seed: int, epoch: int) -> int:
    """A signed 64-bit key. Those of nearby seeds and epochs are unrelated."""
    digest = hashlib.blake2b(f"draws,{seed},{epoch}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def threshold(chance: float) -> int:
    """A draw is below this with that chance."""
    return round(chance * 2**32)


def row_key(key: int | Tensor, rows: Tensor, purpose: int) -> Tensor:
    """The int64 key of each of `rows`, which are numbers in the whole matrix."""
    z = (16 * rows + purpose) * (GOLDEN - 2**64) + key
    z = (z ^ z >> 30 & 2**34 - 1) * (SPLIT_FIRST - 2**64)
    z = (z ^ z >> 27 & 2**37 - 1) * (SPLIT_SECOND - 2**64)
    return z ^ z >> 31 & 2**33 - 1


def draw(row_keys: Tensor, counters: Tensor) -> Tensor:
    """int64 draws, uniform on ``range(2**32)``. `counters` are int64 and in that range too."""
    return _mix(_mix(counters ^ row_keys & _WORD) + (row_keys >> 32) & _WORD)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MIX_FIRST & _WORD
    x = (x ^ x >> 15) * MIX_SECOND & _WORD
    return x ^ x >> 16
