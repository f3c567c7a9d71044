"""A store as a layer's input: its rows after dropout, and their two products with dense tensors.

A view is a sparse matrix plus one fill value a column, ``Y = S + 1 fill'``, so that

    Y W' = S W' + 1 (W fill)'        G' Y = G' S + (G' 1) fill'
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.csr import Csr, widen
from ..kernels.form import Form
from ..kernels.memory import Recycler
from ..store.devices import require
from ..store.layouts.untrimmed import Untrimmed
from ..store.matrix import Block, Matrix
from .routes import is_sparse_quicker

#: The most rows, entries and dense cells that are worked out at a time. A usual batch is one block.
BLOCK_ROWS, BLOCK_NNZ = 1 << 16, 1 << 24
BLOCK_CELLS = {"cpu": 1 << 26, "cuda": 1 << 28}

Rows = tuple[slice, Csr | Tensor]


@dataclass(eq=False)
class Inputs:
    """One call's rows. They are made when a product first needs them."""

    matrix: Matrix
    is_sparse: bool
    #: The type of the rows and of both products.
    dtype: torch.dtype
    dropout: float
    #: For what is large and made in every step: the rows, and the weight's gradient.
    memory: Recycler
    #: Whether a second product will follow, which must see the same inputs dropped.
    is_used_again: bool
    _kept: list[Rows] | None = None

    @classmethod
    def of(
        cls, matrix: Matrix, n_outputs: int, dtype: torch.dtype, route: str, dropout: float,
        memory: Recycler, is_used_again: bool,
    ) -> Inputs:  # fmt: skip
        """`dtype` is that of the layer's result."""
        device, layout, is_sparse = matrix.device, matrix.layout, route == "sparse"
        if route == "auto":
            nnz = layout.arrays.nnz if isinstance(layout, Untrimmed) else layout.nnz
            is_sparse = is_sparse_quicker(matrix.shape, nnz, n_outputs, dtype, device)
        if dropout and matrix.fill is not None:  # every cell is an input, and has its own draw
            is_sparse = False
        if is_sparse and dtype != torch.float64:
            # With a large fill the two terms cancel, and need the type that the form needs.
            dtype = torch.float32 if matrix.fill is None else matrix.real_type(torch.float32)
        return cls(matrix, is_sparse, dtype, dropout, memory, is_used_again)

    def times(self, weight: Tensor) -> Tensor:
        """``Y @ weight.T``: `[outputs, columns]` to `[rows, outputs]`."""
        matrix, weight = self.matrix, _readable(weight, self.dtype)
        shape, out = (matrix.shape[0], weight.shape[0]), None
        n_bytes = shape[0] * shape[1] * weight.itemsize
        require(n_bytes, matrix.device, "The layer's result", "Give it a loader's batches.")
        for span, rows in self._rows() if weight.numel() else ():
            if isinstance(rows, Tensor):
                part = rows @ weight.T
            elif rows.nnz:
                part = matrix.backend.linear(rows, weight)
            else:
                continue
            if part.shape == shape:
                out = part
            else:
                out = weight.new_zeros(shape) if out is None else out
                out[span] = part
        out = weight.new_zeros(shape) if out is None else out
        return out if (fill := self._fill()) is None else out.add_(weight @ fill)

    def transposed_times(self, gradient: Tensor) -> Tensor:
        """``gradient.T @ Y``: `[rows, outputs]` to `[outputs, columns]`."""
        matrix, gradient = self.matrix, _readable(gradient, self.dtype)
        shape, out = (gradient.shape[1], matrix.shape[1]), None
        for span, rows in self._rows() if all(shape) else ():
            part = self.memory.empty(shape, self.dtype)
            factors = gradient if span.stop - span.start == matrix.shape[0] else gradient[span]
            if isinstance(rows, Tensor):
                torch.mm(factors.T, rows, out=part)
            elif rows.nnz:
                matrix.backend.linear_gradient(rows, factors, part)
            else:
                continue
            out = part if out is None else out.add_(part)
        out = gradient.new_zeros(shape) if out is None else out
        return out if (fill := self._fill()) is None else out.addr_(gradient.sum(0), fill)

    def looked_up(self, embedding: Tensor) -> Tensor:
        """``Y @ embedding`` by torch's lookups, which give `embedding` a sparse gradient."""
        if not self.matrix.shape[0]:  # DDP still waits for a gradient
            no_columns = embedding.new_zeros(0, dtype=torch.int64)
            return functional.embedding(no_columns, embedding, sparse=True).to(self.dtype)
        parts = []
        for _, rows in self._made(trimmed=True):
            if isinstance(rows, Tensor):
                parts.append(rows @ every_row(embedding).to(self.dtype))
                continue
            table, indices = embedding, widen(rows.indices, torch.int64)
            # Each column's row once, or else the gradient has one for every entry. Finding them
            # would wait for a GPU.
            if is_narrowed := embedding.device.type == "cpu" or embedding.dtype != self.dtype:
                columns, indices = indices.unique(return_inverse=True)
                table = functional.embedding(columns, embedding, sparse=True).to(self.dtype)
            parts.append(
                functional.embedding_bag(
                    indices, table, rows.indptr[:-1], mode="sum", sparse=not is_narrowed,
                    per_sample_weights=rows.data,
                )
            )  # fmt: skip
        out, fill = torch.cat(parts), self._fill()
        return out if fill is None else out + fill @ every_row(embedding).to(self.dtype)

    def _fill(self) -> Tensor | None:
        """What the sparse rows leave out."""
        fill = self.matrix.fill if self.is_sparse else None
        return None if fill is None else fill.to(self.dtype)

    def _rows(self) -> Iterable[Rows]:
        return self._keeping() if self._kept is None else self._kept

    def _keeping(self) -> Iterator[Rows]:
        """Rows are kept if they are one block, or can't be made again."""
        kept = []
        for span, rows in self._made():
            is_whole = span.stop - span.start == self.matrix.shape[0]
            if is_whole or (self.dropout and self.is_used_again):
                kept.append((span, rows))
            yield span, rows
        self._kept = kept or None

    def _made(self, trimmed: bool = False) -> Iterator[Rows]:
        matrix, dtype = self.matrix, self.dtype
        backend, real = matrix.backend, matrix.real_type(dtype)
        for block in self._blocks(trimmed):
            span, csr, form = block.span, block.csr, block.form
            if not self.is_sparse:
                dense = self.memory.empty((csr.n_rows, csr.n_columns), dtype)
                if csr.n_columns:
                    numbers = torch.arange(csr.n_rows, device=csr.device)
                    backend.gather(csr, form, dtype, real)(numbers, dense)
                yield span, self._dropped(dense)
                continue
            values = csr.data
            if not form.is_identity or values.dtype != dtype:
                values = backend.values(csr, _without_fill(form, matrix.fill), dtype, real)
            yield span, Csr(csr.indptr, csr.indices, self._dropped(values), csr.n_columns)

    def _dropped(self, values: Tensor) -> Tensor:
        return functional.dropout(values, self.dropout) if self.dropout else values

    def _blocks(self, trimmed: bool) -> Iterable[Block]:
        matrix, layout = self.matrix, self.matrix.layout
        most_rows = BLOCK_ROWS
        if not self.is_sparse:
            most_cells = BLOCK_CELLS.get(matrix.device.type, BLOCK_CELLS["cpu"])
            most_rows = min(most_rows, max(1, most_cells // max(1, layout.n_columns)))
        csr = layout.arrays if isinstance(layout, Untrimmed) and not trimmed else layout.csr
        if csr is not None and 0 < csr.n_rows <= most_rows and csr.nnz <= BLOCK_NNZ:
            return [Block(slice(0, csr.n_rows), csr, matrix.form)]
        return matrix.blocks(max_nnz=BLOCK_NNZ, max_rows=most_rows)


def every_row(embedding: Tensor) -> Tensor:
    """`embedding`, such that its gradient is a sparse tensor all the same."""
    if not (embedding.requires_grad and torch.is_grad_enabled()):
        return embedding
    numbers = torch.arange(len(embedding), device=embedding.device)
    return functional.embedding(numbers, embedding, sparse=True)


def _readable(dense: Tensor, dtype: torch.dtype) -> Tensor:
    """`dense` with its values in memory, in order. Autograd may hand over a tensor whose sign is
    only a flag, or zeros that have no memory at all."""
    dense = dense.to(dtype).resolve_neg().contiguous()
    if dense.data_ptr() != dense.storage_offset() * dense.itemsize:
        return dense
    return torch.empty(dense.shape, dtype=dtype, device=dense.device).copy_(dense)


def _without_fill(form: Form, fill: Tensor | None) -> Form:
    if fill is None:
        return form
    form = replace(form, shift=-fill if form.shift is None else form.shift - fill)
    if form.low is None or form.high is None:
        return form
    return replace(form, low=form.low - fill, high=form.high - fill)
