"""Rows of a ragged array."""

from __future__ import annotations

from torch import Tensor

from ..csr import signed
from .entries import runs


def take(offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor) -> None:
    signed(out).copy_(signed(array)[runs(offsets[rows], out_offsets, len(out))])
