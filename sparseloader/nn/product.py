"""A layer's two products for autograd. Each is the other's derivative, to any order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..kernels.torch_private import may_be_transformed, may_keep_graph
from ..ops.products import without_autocast
from .inputs import Inputs


def product(dense: Tensor, inputs: Inputs, transposed: bool = False) -> Tensor:
    """``Y @ dense.T``, or ``dense.T @ Y``."""
    return (_Transformable if may_be_transformed() else _Product).apply(dense, inputs, transposed)


def is_followed(dense: Tensor) -> bool:
    """Whether a derivative with respect to `dense` may be asked for, in either mode."""
    return (
        (dense.requires_grad and torch.is_grad_enabled())
        or may_be_transformed()
        or unpack_dual(dense).tangent is not None
    )


def _multiplied(dense: Tensor, inputs: Inputs, transposed: bool) -> Tensor:
    with without_autocast(dense.device):
        out = inputs.transposed_times(dense) if transposed else inputs.times(dense)
    return out.detach()  # autograd forbids changing in place an output that is a view


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, inputs: Inputs, transposed: bool) -> Tensor:
        ctx.inputs, ctx.transposed = inputs, transposed
        return _multiplied(dense, inputs, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs = ctx.inputs
        if inputs is None:
            raise RuntimeError(
                "Trying to backward through SparseLinear a second time, after its batch was "
                "freed. Pass retain_graph=True to the first backward()."
            )
        if not may_keep_graph():  # or else a list of losses would hold every batch
            ctx.inputs = None
        multiply = product if is_followed(gradient) else _multiplied
        return multiply(gradient, inputs, not ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return product(tangent, ctx.inputs, ctx.transposed)


class _Transformable(_Product):
    """The same as `torch.func` needs it. torch inspects the signature of such a function at every
    call, which takes longer than a small batch's sums."""

    forward = staticmethod(_multiplied)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.inputs, ctx.transposed = arguments

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], dense: Tensor, inputs: Inputs, transposed: bool
    ) -> tuple[Tensor, int]:
        """Several layers are one layer with all their outputs."""
        axis = int(transposed)
        stacked = dense.movedim(axes[0], axis)
        out = product(stacked.flatten(axis, axis + 1), inputs, transposed)
        return out.unflatten(1 - axis, stacked.shape[axis : axis + 2]), 1 - axis
