"""Binomial thinning: what a kernel is told, and the draw that every back end makes, bit for bit.

A rate is a whole number of ``2**-32``. Above one half, the part that is taken away is drawn
instead, so below ``p <= 1/2``. A count `n` in column `j` takes one of three ways:

1. Under `TABULATED`, which nearly all are, it is the number of `k` with ``u < above[n, k]``. `u` is
   the top 31 bits of the row's draw `j`, and ``above[n, k] = 2**31 P(X > k)`` is Pascal's triangle
   in integers::

       above[n, k] = above[n - 1, k] + round(p (above[n - 1, k - 1] - above[n - 1, k]))

2. Where ``n p < INVERTED_MEAN``, the probabilities of 0, 1, 2... are taken off a uniform number.
3. Otherwise it is the transformed rejection, BTRS, of W. Hörmann, "The generation of binomial
   random variates" (1993), whose time doesn't depend on `n`.

The last two have a key for each entry, and use its draws two at a time. They are worked out in
float64, with only the operations that IEEE 754 rounds exactly: ``+ - * /`` and the square root.
So each back end has the same logarithm of its own, keeps the same order of operations, and never
fuses a product with a sum.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

# All are repeated in cuda/thin.cu.
TABULATED = 32
INVERTED_MEAN = 30.0
#: With such a mean, only rounding can lead further than this. The draw then starts again.
INVERTED_MOST = 128.0
#: A rate of 1.
CERTAIN = 1 << 32
#: The largest count. Rounding changes a probability by about ``n * 2**-53`` of itself.
MAX_COUNT = (1 << 32) - 1

#: ``log(m) = t * polynomial(t * t)`` for ``t = (m - 1) / (m + 1)``, highest power first.
LOG_SERIES = tuple(2 / (2 * n + 1) for n in range(10, -1, -1))
LOG_OF_TWO = 0.6931471805599453
ROOT_HALF_BITS = 0x3FE6_A09E_667F_3BCD


@dataclass(frozen=True, eq=False)
class Thinning:
    """How to thin some rows. Each tensor is int64, with one value for each of them."""

    #: The `epoch_key`.
    key: int
    #: The rows' numbers in the whole matrix.
    ids: Tensor
    #: Each row's rate is drawn from between these, unless `rates` gives it.
    low: int
    high: int
    rates: Tensor | None
    #: Keep what the draw takes away.
    rest: bool
