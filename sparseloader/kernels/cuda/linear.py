"""The launchers of linear.cu."""

from __future__ import annotations

from torch import Tensor

from ..csr import Csr
from . import runtime
from .launchers import C_TYPE, pointers

_WARP = 32
#: In `nn.Linear`'s layout, each weight that an entry needs costs a 32-byte sector. From this many
#: entries a column, a transposed copy of the whole weight moves fewer bytes than that.
_TRANSPOSED_FROM = 0.25


def linear(matrix: Csr, weight: Tensor) -> Tensor:
    out = weight.new_empty(matrix.n_rows, len(weight))
    _launch("linear", matrix, weight.T.contiguous().T if _is_worth_a_copy(matrix) else weight, out)
    return out


def linear_gradient(matrix: Csr, gradient: Tensor, out: Tensor) -> None:
    sums = out.new_zeros(out.shape[::-1]).T if _is_worth_a_copy(matrix) else out.zero_()
    _launch("linear_gradient", matrix, sums, gradient)
    if sums is not out:
        out.copy_(sums)


def _is_worth_a_copy(matrix: Csr) -> bool:
    return matrix.nnz >= _TRANSPOSED_FROM * matrix.n_columns


def _launch(name: str, matrix: Csr, weight: Tensor, by_row: Tensor) -> None:
    device, real, n_rows, n_outputs = matrix.device, matrix.data.dtype, matrix.n_rows, len(weight)
    blocks = n_rows * -(-n_outputs // _WARP)
    if not (
        weight.dtype is by_row.dtype is real
        and weight.device == device
        and (weight.shape[1], by_row.shape) == (matrix.n_columns, (n_rows, n_outputs))
        and 0 < blocks <= runtime.MAX_BLOCKS
    ):
        raise ValueError(f"{name} needs {real} tensors on {device}, in shapes that fit the matrix")
    kernel = runtime.load(
        "linear.cu", f"{name}<{C_TYPE[matrix.indices.dtype]}, {C_TYPE[real]}>", device
    )
    source = pointers(device, matrix.indptr, matrix.indices, matrix.data)
    dense = (*weight.stride(), weight.data_ptr(), *pointers(device, by_row))
    kernel(blocks, 0, (*source, n_rows, n_outputs, *dense))
