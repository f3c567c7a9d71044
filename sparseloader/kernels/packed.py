"""The arrays of the packed layout. docs/packed.md defines the format.

A row is a run of 32-bit words. Its entries are sorted by rank, the place of their column in
`columns`, and cut into blocks of 32:

    widths of block 0, 1, ...  |  gaps 0 | values 0  |  gaps 1 | values 1  |  ...
    two bytes a block             each padded to a whole word, as the widths are

A gap is ``rank - previous rank - 1`` and a value is stored as its bits minus one. Both are fields
of their block's width, lowest bit first. A width is at most 32, or is 64, so that a field never
touches more than two words.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .csr import HoldsUnsigned

#: Entries in a block: one for each lane of a warp. A full block of width `w` takes `w` words.
BLOCK = 32

#: The type under which kernels handle values of each size. They never look past the bits.
BITS_OF_SIZE = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


@dataclass(frozen=True, eq=False)
class PackedRows(HoldsUnsigned):
    """A packed matrix in contiguous tensors on one device.

    Decoders trust it, so it comes from the packer or has passed `cpu.check_packed.first_fault`.
    """

    indptr: Tensor
    #: Row `i` is ``words[word_offsets[i]:word_offsets[i + 1]]``.
    word_offsets: Tensor
    words: Tensor
    #: The column of each rank. Empty where ranks are column numbers.
    columns: Tensor
    n_columns: int
    value_type: torch.dtype

    @property
    def n_rows(self) -> int:
        return self.indptr.shape[0] - 1

    @property
    def is_renumbered(self) -> bool:
        return self.columns.shape[0] > 0

    @property
    def device(self) -> torch.device:
        return self.indptr.device
