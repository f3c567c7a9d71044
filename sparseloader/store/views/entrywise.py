"""Functions of one matrix's values, or of two matrices', worked out into a new, plain matrix.

A function is called on whole arrays, a block of rows at a time and on the matrix's device. Stored
integers reach it as float64, so they can't wrap around, and whole results of them stay exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from ...kernels.csr import Csr, accumulator_type, narrow, offsets_of, signed, widen
from ...kernels.form import Form
from ...kernels.memory import upload
from ..arguments import dense_tensor
from ..layouts.plain import build_plain, drop_zeros
from ..matrix import Matrix

#: Entries in a block. Its temporaries take up to about 100 bytes an entry.
BLOCK_NNZ = {"cpu": 1 << 18}
_DEVICE_BLOCK_NNZ = 1 << 21
_SAMPLE = 64
# Which of two matrices have an entry in a place.
_FIRST, _SECOND = 1, 2


def mapped(matrix: Matrix, fn: Callable[[Tensor], Any], what: str) -> Matrix:
    """`fn` of every value, which must be 0 wherever the matrix has no entry."""
    real = working_type(matrix)
    absent = torch.zeros(2, dtype=real, device=matrix.device)
    absent = absent if matrix.fill is None else matrix.fill.to(real)
    _require_zeros(_call(fn, absent.clone()), absent, what)

    def results() -> Iterator[Csr]:
        is_checked = False
        for csr in value_blocks(matrix, real):
            if csr.nnz and not is_checked:
                is_checked = True
                _require_entrywise(fn, csr.data[:_SAMPLE], absent)
            yield replace(csr, data=_call(fn, csr.data)) if csr.nnz else csr

    return _stored(results(), matrix)


def combined(
    first: Matrix, second: Matrix, rows: np.ndarray | None, fn: Callable[[Tensor, Tensor], Tensor]
) -> Matrix:
    """`fn` of the values of `first` and of ``second[rows]``. ``fn(0, 0)`` is 0."""
    real = torch.promote_types(working_type(first), working_type(second))

    def read(matrix: Matrix, chosen: np.ndarray | slice) -> Csr:
        csr = matrix.layout.read(chosen)
        own = working_type(matrix)
        values = matrix.backend.values(csr, matrix.form_of(chosen), own, matrix.real_type(own))
        return replace(csr, data=values.to(real))

    def results() -> Iterator[Csr]:
        most = _block_nnz(first)
        for outer in first.spans(None, most):
            theirs = np.arange(outer.start, outer.stop) if rows is None else rows[outer]
            for inner in second.spans(theirs, most):
                span = slice(outer.start + inner.start, outer.start + inner.stop)
                a, b = read(first, span), read(second, span if rows is None else theirs[inner])
                if not _have_the_same_places(a, b):
                    a, b = _on_their_union(a, b, first.backend.NAME == "cpu")
                yield replace(a, data=fn(a.data, b.data))

    return _stored(results(), first, second)


def value_blocks(matrix: Matrix, dtype: torch.dtype) -> Iterator[Csr]:
    """Small blocks, whose `data` is a new tensor of the transformed values and may hold zeros."""
    for block in matrix.blocks(max_nnz=_block_nnz(matrix)):
        yield replace(block.csr, data=matrix.values(block, dtype))


def working_type(matrix: Matrix) -> torch.dtype:
    return accumulator_type(matrix.device) if holds_integers(matrix) else matrix.value_type


def holds_integers(matrix: Matrix) -> bool:
    return matrix.form.is_identity and not matrix.layout.value_type.is_floating_point


def _block_nnz(matrix: Matrix) -> int:
    return BLOCK_NNZ.get(matrix.device.type, _DEVICE_BLOCK_NNZ)


def _call(fn: Callable[[Tensor], Any], values: Tensor) -> Tensor:
    try:
        returned = fn(values)
    except Exception as error:
        error.add_note(
            f"The function was given many of the store's values at once, as a 1-D {values.dtype} "
            "tensor. Write it with torch operations, such as torch.where in place of `if`."
        )
        raise
    result = dense_tensor("the function's result", returned)
    if result.shape != values.shape:
        raise ValueError(
            f"the function must give one value for each that it is given, and it made shape "
            f"{tuple(result.shape)} of {tuple(values.shape)}. For a function of whole rows, use "
            "ops.map_slices(fn, store, dims=1)."
        )
    if result.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "a store passes on no gradient: call this under torch.no_grad(), or apply the function "
            "to the batches"
        )
    return result.detach().to(values.device)


def _require_zeros(results: Tensor, absent: Tensor, what: str) -> None:
    if bool((results != 0).any()):
        at = int((results != 0).nonzero()[0])
        given, result = float(absent[at]), float(results[at])
        cause = f"zeros are {given:g} in this view, and " * (given != 0)
        raise ValueError(
            f"{cause}{what} turns {given:g} into {result:g}, not 0, so the result would be dense. "
            "Apply it to dense rows, from store[rows] or a SparseLoader."
        )


def _require_entrywise(fn: Callable[[Tensor], Any], sample: Tensor, absent: Tensor) -> None:
    """Catches the likes of ``x - x.mean()``, whose result would depend on where blocks end."""
    if bool(_call(fn, torch.cat([sample, absent]))[len(sample) :].any()):
        raise ValueError(
            "the function must treat each value on its own, and what it makes of a zero depends on "
            "the values beside it. For a function of whole rows, use "
            "ops.map_slices(fn, store, dims=1)."
        )


def _stored(blocks: Iterable[Csr], *sources: Matrix) -> Matrix:
    """A matrix like the first of `sources`, with values that are rounded to their float type."""
    like, keeps_whole = sources[0], all(map(holds_integers, sources))
    is_wide = any(source.value_type == torch.float64 for source in sources)

    def rounded(y: Tensor) -> Tensor:
        if y.dtype == torch.bool:
            return y.to(torch.uint8).contiguous()
        if y.dtype != torch.float64:
            return (y.float() if y.is_floating_point() else y).contiguous()
        if is_wide:
            return y.contiguous()
        short = y.float().contiguous()
        if not keeps_whole or not len(y) or bool(short.abs().max() < 2**24):
            return short
        return torch.where(y == y.trunc(), y, short).contiguous()

    canonical = (drop_zeros(replace(csr, data=rounded(csr.data))) for csr in blocks)
    return replace(like, layout=build_plain(canonical, like.shape[1], like.device), form=Form())


def _have_the_same_places(a: Csr, b: Csr) -> bool:
    return torch.equal(a.indptr, b.indptr) and torch.equal(signed(a.indices), signed(b.indices))


def _on_their_union(a: Csr, b: Csr, with_scipy: bool) -> tuple[Csr, Csr]:
    """Both blocks, with a zero wherever only the other has an entry."""
    indptr, columns, owners = (_union_by_merging if with_scipy else _union_by_searching)(a, b)
    indices = narrow(columns, a.indices.dtype)

    def spread(values: Tensor, owner: int) -> Csr:
        data = values.new_zeros(len(owners)).masked_scatter_(owners & owner != 0, values)
        return Csr(indptr, indices, data, a.n_columns)

    return spread(a.data, _FIRST), spread(b.data, _SECOND)


def _union_by_merging(a: Csr, b: Csr) -> tuple[Tensor, Tensor, Tensor]:
    """The `indptr` and columns of the places that either has, and which of them has each."""

    def marked(csr: Csr, owner: int) -> sp.csr_array:
        arrays = (csr.indices.numpy().astype(np.int32), csr.indptr.numpy())
        return sp.csr_array((np.full(csr.nnz, owner, np.uint8), *arrays), shape)

    shape = (a.n_rows, a.n_columns)
    union = marked(a, _FIRST) + marked(b, _SECOND)  # canonical rows are merged, and stay sorted
    arrays = (union.indptr.astype(np.int64), union.indices.astype(np.int32), union.data)
    indptr, columns, owners = (upload(array, a.device) for array in arrays)
    return indptr, columns, owners


def _union_by_searching(a: Csr, b: Csr) -> tuple[Tensor, Tensor, Tensor]:
    """The same on any device. An entry's place is the number of either's entries before it."""
    ours, theirs = _cells(a), _cells(b)
    before = torch.searchsorted(ours, theirs)
    is_new = torch.cat([ours, ours.new_full((1,), -1)])[before] != theirs
    new_before = offsets_of(is_new)
    indptr = a.indptr + new_before[b.indptr]
    their_places = before + new_before[:-1]
    our_places = new_before[torch.searchsorted(theirs, ours)] + torch.arange(a.nnz, device=a.device)
    cells = ours.new_empty(int(indptr[-1]))
    cells[our_places], cells[their_places] = ours, theirs
    owners = torch.zeros_like(cells, dtype=torch.uint8).index_fill_(0, our_places, _FIRST)
    owners[their_places] += _SECOND
    return indptr, cells.remainder_(a.n_columns), owners


def _cells(csr: Csr) -> Tensor:
    """Each entry's place in the flattened block. They rise."""
    starts = torch.arange(csr.n_rows, device=csr.device) * csr.n_columns
    cells = starts.repeat_interleave(csr.indptr.diff(), output_size=csr.nnz)
    return cells.add_(widen(csr.indices, torch.int32))
