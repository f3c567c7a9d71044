"""Arithmetic, torch functions and numpy functions on a store: another store, or a refusal."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Number, Real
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
from .functions import FUNCTIONS, SYNONYMS, Function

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
    **dict.fromkeys(["matmul", "mm", "mv"], ("__matmul__", "__rmatmul__")),
    "maximum": ("maximum", "maximum"),
    "minimum": ("minimum", "minimum"),
    "positive": ("__pos__", None),
}
_OF_ONE = ("log1p", "neg", "negative", "positive")
# numpy's functions that are no ufuncs, and torch's names for the arguments that follow the array.
_NUMPY_ARGUMENTS = {
    "clip": ("min", "max"),
    **dict.fromkeys(["round", "around"], ("decimals",)),
    **dict.fromkeys(["fix", "nan_to_num"], ()),
}
_NUMPY_KEYWORDS = {"min", "max", "decimals", "nan", "posinf", "neginf", "out"}
# What users of scipy, numpy and torch reach for.
_ARRAY_METHODS = frozenset(
    {"toarray", "todense", "to_dense", "tocsr", "numpy", "astype", "float", "T", "t", "transpose"}
    | {"reshape", "dot", "sum", "mean", "std", "min", "max", "exp", "log"}
)


class Operators(ABC):
    _matrix: Matrix
    _obs: Table
    _var: Table
    _chain: steps.Chain
    __pandas_priority__ = 5000  # above a DataFrame's, so that ``series * store`` comes here

    @abstractmethod
    def _then(self, step: steps.Step, result: Matrix | None = None) -> Self: ...

    @abstractmethod
    def _combined(self, other: Operators, fn: Callable[[Tensor, Tensor], Tensor]) -> Self: ...

    def __mul__(self, other: Any) -> Self:
        if isinstance(other, Operators):
            return self._combined(other, torch.mul)
        return self._times(*self._operand(other))

    __rmul__ = mul = multiply = __mul__

    def __truediv__(self, other: Any) -> Self:
        if isinstance(other, Operators):
            raise _unsupported("Dividing by a store")
        return self._times(*self._operand(other, invert=True))

    def __neg__(self) -> Self:
        return self * -1

    def __pos__(self) -> Self:
        return self

    def __add__(self, other: Any) -> Self:
        if isinstance(other, Operators):
            return self._combined(other, torch.add)
        return self._then(steps.Add(self._shift(other)))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        if isinstance(other, Operators):
            return self._combined(other, torch.sub)
        return self._then(steps.Add(-self._shift(other)))

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __rtruediv__(self, other: Any) -> NoReturn:
        raise _unsupported("Dividing by a store")

    def __pow__(self, other: Any) -> Self:
        return self._function("pow", other)

    def __rpow__(self, other: Any) -> NoReturn:
        raise _unsupported("A store as an exponent")

    def __floordiv__(self, other: Any) -> NoReturn:
        raise _unsupported("Integer division with a store")

    __rfloordiv__ = __mod__ = __rmod__ = __floordiv__

    def __abs__(self) -> Self:
        return self._function("abs")

    def maximum(self, other: Any) -> Self:
        """A new store of the larger of each value and that of another store, or a number."""
        if isinstance(other, Operators):
            return self._combined(other, torch.maximum)
        return self._function("clamp_min", other)

    def minimum(self, other: Any) -> Self:
        """A new store of the smaller of each value and that of another store, or a number."""
        if isinstance(other, Operators):
            return self._combined(other, torch.minimum)
        return self._function("clamp_max", other)

    # The tensor methods among `FUNCTIONS` are added below this class. These are the usual ones.
    abs: Callable[[], Self]
    sqrt: Callable[[], Self]
    square: Callable[[], Self]
    expm1: Callable[[], Self]
    pow: Callable[[float], Self]
    round: Callable[..., Self]
    clamp: Callable[..., Self]

    def _function(self, name: str, /, *args: Any, **kwargs: Any) -> Self:
        if kwargs.pop("inplace", False) or kwargs.pop("out", None) is not None:
            raise _unsupported(f"{name} in place, since a store's values never change,")
        named = {key: _scalar(name, value) for key, value in kwargs.items()}
        return self._then(Function(name, tuple(_scalar(name, value) for value in args), named))

    def __gt__(self, other: Any) -> NoReturn:
        raise _unsupported("Comparing a store's values, other than by binarize(threshold=),")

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
        if function in (torch.bmm, Tensor.bmm, torch.einsum) and not kwargs:
            from ...ops import contractions

            return (contractions.einsum if function is torch.einsum else contractions.bmm)(*args)
        name = getattr(function, "__name__", str(function))
        plain = name.strip("_") if name.startswith("_") else name.removeprefix("special_")
        return _dispatch(f"torch.{name}", plain, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _dispatch(f"numpy.{name}", name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, shape = function.__name__, self._matrix.shape
        if function is np.shape or function is np.ndim:
            return shape if function is np.shape else len(shape)
        if function is np.size:
            axis = kwargs.get("axis", args[1] if len(args) > 1 else None)
            return math.prod(shape) if axis is None else shape[axis]
        if name in _NUMPY_ARGUMENTS and args and args[0] is self:
            named = dict(zip((*_NUMPY_ARGUMENTS[name], "out"), args[1:], strict=False))
            named |= {key.removeprefix("a_"): value for key, value in kwargs.items()}
            return _dispatch(f"numpy.{name}", name, [self], named)
        raise _unsupported(f"numpy.{name} on a store")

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


def _method(name: str) -> Callable[..., Any]:
    def method(self: Operators, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(SYNONYMS.get(name, name), *args, **kwargs)

    method.__name__, method.__doc__ = name, f"A new store of `torch.{name}` of each value."
    return method


for _name in (*FUNCTIONS, *SYNONYMS):
    if hasattr(Tensor, _name):
        setattr(Operators, _name, _method(_name))


def _scalar(function: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        is_learned = getattr(value, "requires_grad", False) and torch.is_grad_enabled()
        value = value if is_learned else value.item()
    if not isinstance(value, Real | str | None):
        raise _unsupported(f"{function} of a store, with anything but fixed numbers beside it,")
    return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """What lets a `torch.nn.Linear` take a store."""
    if isinstance(weight, Operators) or isinstance(bias, Operators):
        raise _unsupported("A store as a layer's weight or bias")
    product = input @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)


def _dispatch(label: str, name: str, args: Any, kwargs: Any) -> Any:
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
    if (name := SYNONYMS.get(name, name)) in FUNCTIONS and args and isinstance(args[0], Operators):
        if label.startswith("torch") or kwargs.keys() <= _NUMPY_KEYWORDS:
            return args[0]._function(name, *args[1:], **kwargs)
        raise _unsupported(f"{label} on a store, with these arguments,")
    first, second = _METHODS.get(name, (None, None))
    if not kwargs and len(args) == (1 if name in _OF_ONE else 2):
        if first and isinstance(args[0], Operators):
            return getattr(args[0], first)(*args[1:])
        if second and isinstance(args[1], Operators):
            return getattr(args[1], second)(args[0])
    raise _unsupported(f"{label} on a store{', with these arguments,' if first else ''}")


def _unsupported(what: str) -> TypeError:
    return TypeError(
        f"{what} is not supported. Stores take *, /, +, -, ** and @, and elementwise functions "
        f"that keep zero, such as log1p, sqrt or map(fn). {WAY_OUT}"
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
