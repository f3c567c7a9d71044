"""What the token kernels are asked to do, and where they write it.

A row's *entries* are its transformed values that are not zero and whose column has an id. The
kernels bin them, select some, and write ``start, selected, end, padding``. Values are ordered as
numbers are, with NaN below all others.

Bins come from ranks. Of `n` entries, `a` are below `x` and `b` at most `x`. Let ``K = bins - 2``.
Over ``q = 0 .. K``, ``R = #{q (n-1) < a K}`` and ``L = #{q (n-1) <= (b-1) K}`` count the evenly
spaced quantiles that are below `x`, and at most `x`. That is exact in integers.

A weighted draw is exact in integers too. An entry weighs ``int(x / largest * WEIGHT_SCALE)``, and
the draw `u` takes the first entry at which the running sum exceeds ``u * total >> 32``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Kernels get these as their positions, which cuda/tokens.cu repeats.
SELECTIONS = ("top", "first", "random", "weighted")
TOP, FIRST, RANDOM, WEIGHTED = range(4)
BIN_RULES = ("left", "right", "random")
LEFT, RIGHT, BETWEEN = range(3)
#: A GPU keeps two tables of a row's quantiles in shared memory.
MAX_BINS = 1024
WEIGHT_SCALE = 2**30


class TokenBatch(NamedTuple):
    """Rows of tokens, as `Tokens` describes them. All four are `[rows, length]`.

    Attributes
    ----------
    ids : int64
    values : the loader's dtype
        Each entry's value or bin; 0 on special tokens and padding.
    mask : bool
        True on all but padding.
    hidden : bool
        True on the entries that a masked model should predict.
    """

    ids: Tensor
    values: Tensor
    mask: Tensor
    hidden: Tensor


#: The tensors of a `TokenBatch`, of which `hidden` may be left out.
TokenArrays = tuple[Tensor, Tensor, Tensor, Tensor | None]


@dataclass(frozen=True, eq=False)
class TokenRules:
    length: int
    #: int64, for each column: its id or -1. None stands for the columns' own numbers.
    ids: Tensor | None = None
    #: int64: the `n_start` ids that start a row, then the `n_end` that end it.
    special: Tensor | None = None
    n_start: int = 0
    n_end: int = 0
    pad: int = 0
    #: Whether any of `ids` is -1.
    has_gaps: bool = False
    #: WEIGHTED needs the working type float64, and entries that are positive and finite.
    select: int = TOP
    random_ties: bool = False
    #: 0 for none.
    bins: int = 0
    bin_rule: int = BETWEEN
    #: An entry is hidden if its draw is below this.
    hide: int = 0

    @property
    def most(self) -> int:
        """How many entries a row has room for; at least one."""
        return self.length - self.n_start - self.n_end

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """As the compiled kernels take them."""
        shape = (self.length, self.n_start, self.n_end, self.pad)
        return (*shape, self.select, int(self.random_ties), self.bins, self.bin_rule, self.hide)

    def to(self, device: torch.device) -> TokenRules:
        ids, special = (None if x is None else x.to(device) for x in (self.ids, self.special))
        return replace(self, ids=ids, special=special)
