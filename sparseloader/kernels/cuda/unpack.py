"""The grid, shared memory and arguments of `unpack.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, index_type
from ..packed import PackedRows
from . import runtime
from .launchers import C_TYPE, pointers

#: The most columns that one block sorts. At two bits each, that is 32 KB of shared memory.
TILE_COLUMNS = 1 << 17
_WORD_OF_SIZE = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.int64}


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    """Decode `rows`, which are in range, into `out`, whose `indptr` already fits their lengths."""
    device, index, count = packed.device, index_type(packed.n_columns), rows.shape[0]
    given = (rows.dtype, out.indptr.dtype, out.indices.dtype, out.data.dtype, out.n_rows)
    if given != (torch.int64, torch.int64, index, packed.value_type, count):
        raise ValueError(f"unpack needs int64 rows, and {count} rows of the matrix's own types")
    if not out.nnz:
        return
    word = _WORD_OF_SIZE[packed.value_type.itemsize]
    kernel = runtime.load("unpack.cu", f"unpack<{C_TYPE[index]}, {C_TYPE[word]}>", device)

    tiles, tile_columns, columns = 1, 0, None
    if packed.is_renumbered:  # tiles of equal size, in whole words of the bitmap
        tiles, columns = -(-packed.n_columns // TILE_COLUMNS), packed.columns
        tile_columns = 32 * -(-packed.n_columns // (32 * tiles))
    fixed = (*pointers(device, packed.word_offsets, packed.words, columns), tiles, tile_columns)
    max_rows = runtime.MAX_BLOCKS // tiles
    for start in range(0, count, max_rows):
        part = pointers(device, rows[start:], out.indptr[start:], out.indices, out.data)
        kernel(min(max_rows, count - start) * tiles, tile_columns // 4, fixed + part)
