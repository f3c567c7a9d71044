"""A linear layer on sparse rows, by way of torch's sparse tensors."""

from __future__ import annotations

from torch import Tensor

from ..csr import Csr
from .blocks import matmul, matmul_transposed


def linear(matrix: Csr, weight: Tensor) -> Tensor:
    out = weight.new_zeros(matrix.n_rows, len(weight))
    matmul(matrix, weight.T.contiguous(), out)
    return out


def linear_gradient(matrix: Csr, gradient: Tensor, out: Tensor) -> None:
    by_column = out.new_zeros(matrix.n_columns, len(out))
    matmul_transposed(matrix, gradient, by_column)
    out.copy_(by_column.T)
