"""Arithmetic, torch functions and numpy functions on a store: a lazy view, or a clear refusal."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...kernels.csr import accumulator_type
from ..annotations import Table
from ..arguments import dense_tensor
from ..matrix import Matrix
from . import algebra, steps

WAY_OUT = (
    "Take dense rows with store[rows] or a SparseLoader, "
    "or export the matrix with to_scipy() or to_torch()."
)

# Each function's method, and the method to use when the store comes second.
_METHODS: dict[str, tuple[str, str | None]] = {
    "log1p": ("log1p", None),
    **dict.fromkeys(["neg", "negative"], ("__neg__", None)),
    **dict.fromkeys(["mul", "multiply"], ("__mul__", "__mul__")),
    **dict.fromkeys(["div", "divide", "true_divide"], ("__truediv__", None)),
    "add": ("__add__", "__add__"),
    **dict.fromkeys(["sub", "subtract"], ("__sub__", "__rsub__")),
    **dict.fromkeys(["matmul", "mm"], ("__matmul__", "__rmatmul__")),
}
# What users of scipy, numpy and torch reach for.
_ARRAY_METHODS = frozenset(
    {"toarray", "todense", "to_dense", "tocsr", "numpy", "astype", "float", "T", "t", "transpose"}
    | {"reshape", "dot", "sum", "mean", "std", "min", "max", "exp", "sqrt", "log", "clip", "clamp"}
)


class Operators(ABC):
    _matrix: Matrix
    _obs: Table
    _var: Table
    __pandas_priority__ = 5000  # above a DataFrame's, so that ``series * store`` comes here

    @abstractmethod
    def _then(self, step: steps.Step, result: Matrix | None = None) -> Self: ...

    def __mul__(self, other: Any) -> Self:
        return self._times(*self._operand(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        return self._times(*self._operand(other, invert=True))

    def __neg__(self) -> Self:
        return self * -1

    def __add__(self, other: Any) -> Self:
        return self._then(steps.Add(self._shift(other)))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        return self._then(steps.Add(-self._shift(other)))

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __rtruediv__(self, other: Any) -> NoReturn:
        raise _unsupported("Dividing by a store")

    def __pow__(self, other: Any) -> NoReturn:
        raise _unsupported("A power of a store")

    __rpow__ = __pow__

    def __floordiv__(self, other: Any) -> NoReturn:
        raise _unsupported("Integer division with a store")

    __rfloordiv__ = __mod__ = __rmod__ = __floordiv__

    def __abs__(self) -> NoReturn:
        raise _unsupported("The absolute value of a store")

    def __gt__(self, other: Any) -> NoReturn:
        raise _unsupported("Comparing a store's values, other than by binarize(),")

    __lt__ = __le__ = __ge__ = __gt__

    def __eq__(self, other: object) -> bool:
        # ``store != 0`` must not pass for a mask that is simply True.
        return self.__gt__(other) if isinstance(other, Number | Tensor) else NotImplemented

    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> Tensor:
        from ...ops import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        from ...ops import matmul

        return matmul(other, self)

    def _operand(self, value: Any, invert: bool = False) -> tuple[bool, Tensor]:
        per_row, vector = _as_vector(value, self._matrix, invert)
        is_one_row = isinstance(value, pd.DataFrame) and not per_row
        table = self._obs if per_row else self._var
        table.check_order(value.T if is_one_row else value, "the operand")
        return per_row, vector

    def _times(self, per_row: bool, factor: Tensor) -> Self:
        if not per_row:
            return self._then(steps.MultiplyColumns(factor))
        form = algebra.multiply_rows(self._matrix.form, factor)
        return self._then(steps.GivenRowFactors(), self._matrix.with_form(form))

    def _shift(self, other: Any) -> Tensor:
        per_row, shift = self._operand(other)
        if per_row:
            raise ValueError(
                "adding a per-row vector doesn't fit the one fused transform, and materialize() "
                "can't hold its dense result. Add it to the dense batches."
            )
        return shift

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear:
            return _linear(*args, **(kwargs or {}))
        name = getattr(function, "__name__", str(function))
        return _dispatch(
            f"torch.{name}", name.strip("_") if name.startswith("__") else name, args, kwargs
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _dispatch(f"numpy.{name}", name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.shape:
            return self._matrix.shape
        raise _unsupported(f"numpy.{function.__name__} on a store")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _unsupported("Making a whole store dense")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _unsupported("Making a whole store dense")

    __dlpack_device__ = __dlpack__

    def __iter__(self) -> NoReturn:
        raise _unsupported("Iterating over a store row by row")

    __reversed__ = __iter__

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in _ARRAY_METHODS:
                raise AttributeError(
                    f"a store has no `{name}`. sparseloader.ops has its products and "
                    f"statistics. {WAY_OUT}"
                )
            return object.__getattribute__(self, name)  # raises the error that led here


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """What lets a `torch.nn.Linear` take a store."""
    if isinstance(weight, Operators) or isinstance(bias, Operators):
        raise _unsupported("A store as a layer's weight or bias")
    product = input @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)


def _dispatch(label: str, name: str, args: Any, kwargs: Any) -> Any:
    first, second = _METHODS.get(name, (None, None))
    if not kwargs and len(args) == (1 if name in ("log1p", "neg", "negative") else 2):
        if first and isinstance(args[0], Operators):
            return getattr(args[0], first)(*args[1:])
        if second and isinstance(args[1], Operators):
            return getattr(args[1], second)(args[0])
    raise _unsupported(f"{label} on a store{', with these arguments,' if first else ''}")


def _unsupported(what: str) -> TypeError:
    return TypeError(
        f"{what} is not supported. Stores take log1p, *, /, +, - and @, which stay lazy "
        f"until materialize(). {WAY_OUT}"
    )


def _as_vector(value: Any, matrix: Matrix, invert: bool = False) -> tuple[bool, Tensor]:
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
    if not per_row:
        matrix.require_columns(80, "A view")
    vector = tensor.detach().to(device, accumulator_type(device)).reshape(-1)
    used = 1 / vector if invert else vector
    if not bool((vector.isfinite() & used.isfinite()).all()):
        raise ValueError(
            f"factors must be finite, and this one holds {'zero, ' * invert}NaN or infinity"
        )
    return per_row, used.expand(n_rows if per_row else n_columns).clone()
