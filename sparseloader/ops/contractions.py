"""`torch.bmm` and `torch.einsum` with a store, where they come down to one `matmul`."""

from __future__ import annotations

import re
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from ..store.store import CSRStore
from ..store.views.operators import WAY_OUT
from .products import matmul, tensor_beside

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_EQUATION = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")


def bmm(a: Any, b: Any) -> Tensor:
    """The one store goes with every matrix of the batch."""
    dense = b if isinstance(a, CSRStore) else a
    if isinstance(dense, Tensor) and dense.ndim != 3:
        raise ValueError(
            f"torch.bmm takes a store and a 3-D batch of matrices, and this tensor has shape "
            f"{tuple(dense.shape)}. Use @ for any other."
        )
    return matmul(a, b)


def einsum(equation: str, *operands: Any) -> Tensor:
    """One of the store's axes is summed against the dense side, and the other is kept."""
    refusal = TypeError(
        f"torch.einsum({equation!r}) is not supported on a store. It takes one store and one dense "
        "tensor, and must be their product: one of the store's axes is summed against the "
        f"tensor's, and the other is only in the result, as in 'bkn,nm->bkm'. {WAY_OUT}"
    )
    is_store = [isinstance(operand, CSRStore) for operand in operands]
    if sorted(is_store) != [False, True]:
        raise refusal
    at = is_store.index(True)
    store = operands[at]
    dense = tensor_beside("the dense operand", operands[1 - at], "the store", store.device)
    *terms, result = _letters(equation, [2, dense.ndim] if at == 0 else [dense.ndim, 2])
    ours, theirs = terms[at], terms[1 - at]
    summed = [axis for axis in ours if axis in theirs and axis not in result]
    kept = [axis for axis in ours if axis in result and axis not in theirs]
    if len(summed) != 1 or len(kept) != 1:
        raise refusal
    others = result.replace(kept[0], "")
    if summed[0] == ours[0]:
        product = matmul(torch.einsum(f"{theirs}->{others}{summed[0]}", dense), store)
    else:
        vectors = torch.einsum(f"{theirs}->{others}{summed[0]}", dense)
        product = matmul(store, vectors.unsqueeze(-1)).squeeze(-1)
    return product.movedim(-1, result.index(kept[0]))


def _letters(equation: str, n_axes: list[int]) -> list[str]:
    """One letter for each axis of the two operands and of the result."""
    found = _EQUATION.fullmatch(text := equation.replace(" ", ""))
    if found is None:
        raise ValueError(f"{equation!r} is no einsum equation for two operands")
    *terms, result = found.groups()
    spare, widths = "".join(c for c in ascii_letters if c not in text), []
    for term, count in zip(terms, n_axes, strict=True):
        widths.append(width := count - len(term.replace("...", "")))
        if width < 0 or (width and "..." not in term):
            raise ValueError(f"{term!r}, in {equation!r}, doesn't fit an operand of {count} axes")
    if result is None:
        result = "..." + "".join(sorted(c for c in ascii_letters if text.count(c) == 1))
    # The axes of an ellipsis line up from the right.
    pairs = zip([*terms, result], [*widths, max(widths)], strict=True)
    letters = [term.replace("...", spare[:width][::-1]) for term, width in pairs]
    if len(set(letters[2])) < len(letters[2]) or set(letters[2]) - set(letters[0] + letters[1]):
        raise ValueError(f"the result of {equation!r} must name axes of the operands, each once")
    return letters
