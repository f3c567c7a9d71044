"""Packing blocks of rows on the host, in two passes: one to rank the columns, one to write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ...errors import FormatError
from ...kernels.csr import Csr, index_type, narrow, offsets_of, signed, widen
from ...kernels.memory import empty
from ...kernels.packed import PackedRows
from ..devices import require, require_values
from .packed import Packed
from .plain import convert_values
from .value_types import ValueRange

# Decoders sort a renumbered row in time that grows with the matrix's width, and the table takes
# space. So columns keep their numbers in a matrix that is too wide, too sparse or too small.
_MAX_RENUMBERED_COLUMNS = 1 << 20
_MAX_CELLS_AN_ENTRY = 1024
_MIN_ENTRIES_A_TABLE_BYTE = 4
#: The most that one entry adds to its column's total, so that an outlier doesn't set a rank.
_MAX_WEIGHT = 255

#: Entries to pack before judging from them whether the rest will fit.
_SAMPLE_NNZ = 1 << 24

_ADVICE = "Keep fewer columns with `columns=`, or convert it and load it with `mmap=True`."


class Survey:
    """What the packer must know of all rows before it writes the first."""

    def __init__(self, n_columns: int) -> None:
        self.n_rows, self.n_columns, self.nnz, self.values = 0, n_columns, 0, ValueRange()
        # Whole numbers, so that the sums are exact however the rows are split into blocks.
        self.totals = np.zeros(n_columns if n_columns <= _MAX_RENUMBERED_COLUMNS else 0)

    def add(self, block: Csr) -> None:
        self.n_rows += block.n_rows
        self.nnz += block.nnz
        self.values |= ValueRange.of(block.data)
        if len(self.totals) and block.nnz:
            weights = np.fmin(np.fmax(block.data.cpu().numpy(), 1), np.uint8(_MAX_WEIGHT))
            indices = block.indices.cpu().numpy()
            self.totals += np.bincount(indices, weights.astype(np.uint8), self.n_columns)

    def ranked_columns(self) -> Tensor:
        """The columns by falling total, or none if they are better left as they are.

        Popular columns then lie close together, as do large counts, so most blocks are narrow.
        """
        dtype = index_type(self.n_columns)
        too_sparse = self.nnz * _MAX_CELLS_AN_ENTRY < self.n_rows * self.n_columns
        too_small = self.nnz < _MIN_ENTRIES_A_TABLE_BYTE * self.n_columns * dtype.itemsize
        if too_sparse or too_small or not len(self.totals):
            return torch.empty(0, dtype=dtype, device="cpu")
        return narrow(torch.from_numpy(np.argsort(-self.totals, kind="stable")), dtype)


class Packer:
    """Packs blocks of the rows that `survey` has seen."""

    def __init__(self, survey: Survey) -> None:
        self.n_columns, self.value_type = survey.n_columns, survey.values.dtype
        self.columns, self._values = survey.ranked_columns(), survey.values

    def pack(self, block: Csr) -> Packed:
        """The block as a layout of its own, on the host."""
        from ...kernels import cpu
        from ...kernels.cpu.pack import pack as pack_rows

        data = block.data.cpu()
        if data.dtype != self.value_type:
            if (self._values | ValueRange.of(data)).dtype != self.value_type:
                raise FormatError("the matrix's values changed between the two passes of packing")
            data = convert_values(data, self.value_type)
        block = Csr(block.indptr.cpu(), block.indices.cpu(), data, self.n_columns)
        if len(self.columns):
            block = cpu.select_columns(block, widen(self.columns, torch.int64))
        arrays = (block.indptr, *pack_rows(block), self.columns)
        return Packed(PackedRows(*arrays, self.n_columns, self.value_type))


def pack(blocks: Callable[[], Iterable[Csr]], n_columns: int, device: torch.device) -> Packed:
    """The rows of canonical blocks, packed and on `device`. `blocks` is called for each pass."""
    survey = Survey(n_columns)
    for block in blocks():
        survey.add(block)
    packer = Packer(survey)
    require_values(device, packer.value_type)
    pieces = list(_pieces(packer, blocks(), survey.nnz, device))

    none = torch.zeros(0, dtype=torch.int64, device="cpu")
    indptr = offsets_of(torch.cat([none, *(piece.indptr.diff() for piece in pieces)]))
    word_offsets = offsets_of(torch.cat([none, *(piece.word_offsets.diff() for piece in pieces)]))
    if indptr[-1] != survey.nnz:
        raise FormatError("the matrix's entries changed between the two passes of packing")
    end = int(word_offsets[-1])
    if device.type != "cpu":  # on the host, the pieces give way to the whole as it is filled
        n_bytes = 4 * end + 2 * indptr.nbytes + packer.columns.nbytes
        require(n_bytes, device, f"A packed matrix of {survey.nnz:,} non-zeros", _ADVICE)
    words = empty((end,), torch.uint32, device)
    while pieces:
        piece = pieces.pop().words
        signed(words)[end - len(piece) : end] = signed(piece)
        end -= len(piece)
    arrays = (indptr.to(device), word_offsets.to(device), words, packer.columns.to(device))
    return Packed(PackedRows(*arrays, n_columns, packer.value_type), (indptr, word_offsets))


def _pieces(
    packer: Packer, blocks: Iterable[Csr], nnz: int, device: torch.device
) -> Iterator[PackedRows]:
    """Each block, packed. The size isn't known in advance, so it is estimated along the way."""
    done = n_bytes = 0
    for block in blocks:
        piece = packer.pack(block).packed
        is_sample = done < _SAMPLE_NNZ <= done + block.nnz
        done, n_bytes = done + block.nnz, n_bytes + piece.words.nbytes
        if is_sample:
            at_least = n_bytes * nnz // done * 3 // 4  # later rows may pack better
            what = f"By a low estimate, a packed matrix of {nnz:,} non-zeros"
            require(at_least, device, what, _ADVICE)
            require(at_least - n_bytes, piece.device, what, _ADVICE)
        yield piece
