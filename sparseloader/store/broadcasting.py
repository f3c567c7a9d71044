"""The vectors that may be multiplied with or added to a store."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.csr import accumulator_type
from .arguments import dense_tensor
from .matrix import Matrix

WAY_OUT = (
    "Take dense rows with store[rows] or a SparseLoader, "
    "or export the matrix with to_scipy() or to_torch()."
)


def operand(value: Any, matrix: Matrix, invert: bool = False) -> tuple[bool, Tensor]:
    """Whether `value` broadcasts along rows, and it (or 1 / it) as a new, full-length vector."""
    (n_rows, n_columns), device = matrix.shape, matrix.device
    try:
        tensor = dense_tensor(
            "a store's operand", float(value) if isinstance(value, int) else value
        )
    except TypeError as error:
        raise TypeError(f"{error}. {WAY_OUT}") from None
    if tensor.device not in (device, torch.device("cpu")):
        raise ValueError(f"the store is on {device} and the operand on {tensor.device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "a lazy view passes on no gradient: detach() the operand, or apply it to the batches"
        )
    shape = tuple(tensor.shape)
    per_row = shape == (n_rows, 1) and n_rows != 1
    if not per_row and shape not in ((), (1,), (1, 1), (n_columns,), (1, n_columns)):
        raise ValueError(
            f"an operand of shape {shape} doesn't broadcast over a store of shape {matrix.shape}: "
            f"give a scalar, one value a column ({n_columns},) or one a row ({n_rows}, 1)."
        )
    vector = tensor.detach().to(device, accumulator_type(device)).reshape(-1)
    used = 1 / vector if invert else vector
    if not bool((vector.isfinite() & used.isfinite()).all()):
        raise ValueError(
            f"factors must be finite, and this one holds {'zero, ' * invert}NaN or infinity"
        )
    return per_row, used.expand(n_rows if per_row else n_columns).clone()
