"""Choosing the narrowest type that holds a set of values exactly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import FormatError
from ...kernels.csr import widen

_SMALL_INTEGERS = [np.iinfo(name) for name in ("u1", "i1", "u2", "i2", "i4", "u4")]
# Each float type holds every whole number up to this.
_WHOLE_UP_TO = {torch.float16: 2**11, torch.float32: 2**24, torch.float64: 2**53}
_SAMPLE = 256


@dataclass(frozen=True)
class ValueRange:
    """What some values need of a type. ``a | b`` is what both sets need together.

    `low` and `high` matter only while all values are `whole`. `floats` are the float types that
    hold every value.
    """

    whole: bool = True
    low: int = 0
    high: int = 0
    floats: frozenset[torch.dtype] = frozenset(_WHOLE_UP_TO)

    @classmethod
    def of(cls, values: Tensor) -> ValueRange:
        if not values.numel():
            return cls()
        if len(values) > _SAMPLE and values.dtype in (torch.float32, torch.float64):
            sample = cls.of(values[:_SAMPLE])
            if not sample.whole and min(t.itemsize for t in sample.floats) == values.itemsize:
                return sample  # the type it has is needed already, whatever else it holds
        if values.device.type == "cpu" and not values.is_floating_point():
            low, high = values.numpy().min().item(), values.numpy().max().item()
            if max(-low, high) <= _WHOLE_UP_TO[torch.float16]:
                return cls(True, low, high)
        else:
            low, high = (extreme.item() for extreme in torch.aminmax(_computable(values)))
        whole = -(2**63) <= low <= high < 2**63  # false for NaN and infinities
        if whole and values.is_floating_point():
            whole = torch.equal(values, values.trunc())
        floats = frozenset(
            dtype
            for dtype, limit in _WHOLE_UP_TO.items()
            if (whole and max(-low, high) <= limit) or _survives(values, dtype)
        )
        return cls(True, int(low), int(high), floats) if whole else cls(False, 0, 0, floats)

    @classmethod
    def of_type(cls, dtype: torch.dtype, terms: int = 1) -> ValueRange:
        """What any value of `dtype` needs, or a sum of this many. Sums of floats are rounded."""
        if dtype.is_floating_point:
            size = max(dtype.itemsize, 4 if terms > 1 else 2)
            return cls(False, 0, 0, frozenset(t for t in _WHOLE_UP_TO if t.itemsize >= size))
        low, high = terms * torch.iinfo(dtype).min, terms * torch.iinfo(dtype).max
        floats = frozenset(t for t, limit in _WHOLE_UP_TO.items() if max(-low, high) <= limit)
        return cls(True, low, high, floats)

    def __or__(self, other: ValueRange) -> ValueRange:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ValueRange(self.whole and other.whole, low, high, self.floats & other.floats)

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest exact type. Whole numbers stay integers wherever 32 bits hold them."""
        if self.whole and (small := _small_integer(self.low, self.high)) is not None:
            return getattr(torch, small.name)
        for dtype in (torch.float16, torch.float32, torch.int64, torch.float64):
            if dtype in self.floats or (dtype == torch.int64 and self.whole):
                return dtype
        raise FormatError(
            "no type holds these values exactly: integers over 2**53 are mixed with fractions. "
            "Convert them to float64 yourself if rounding is acceptable."
        )


def check_value_type(dtype: Any) -> None:
    if np.dtype(dtype).kind not in "biuf":
        raise FormatError(f"its values are {np.dtype(dtype)}, and a store holds real numbers")


def narrowed(data: np.ndarray) -> np.ndarray:
    """The same values as the smallest integers that hold them, or else in a type torch has.

    This shrinks a block as it is read. Which float a store gets is for `ValueRange` to say.
    """
    check_value_type(data.dtype)
    if data.dtype == bool or not data.size:
        return (data != 0).view(np.uint8)
    data = data.astype(
        np.float32 if data.dtype.char == "e" else data.dtype.newbyteorder("="), copy=False
    )
    head = data[:64]
    if data.dtype.kind != "f" or (head == np.trunc(head)).all():
        dtype = _small_integer(float(data.min()), float(data.max()))
        if dtype is not None:
            small = data.astype(dtype, copy=False)
            if data.dtype.kind != "f" or (small == data).all():
                return small
    if data.dtype.kind == "i" or (data.dtype.kind == "u" and int(data.max()) < 2**63):
        return data.astype(np.int64, copy=False)
    if data.dtype.char in "fd":
        return data
    with np.errstate(all="ignore"):  # uint64 past int64, or long doubles
        doubles = data.astype(np.float64)
        exact = np.array_equal(doubles.astype(data.dtype), data, equal_nan=True)
    if not exact or (data.dtype.kind == "u" and doubles.max() >= 2.0**64):
        raise FormatError(
            f"no type of a store holds these {data.dtype} values exactly. "
            "Convert them to float64 yourself if rounding is acceptable."
        )
    return doubles


def _small_integer(low: float, high: float) -> np.dtype | None:
    """The narrowest integer type of up to 32 bits with this range."""
    return next((t.dtype for t in _SMALL_INTEGERS if t.min <= low and high <= t.max), None)


def _computable(values: Tensor) -> Tensor:
    if values.dtype in (torch.uint16, torch.uint32):
        return widen(values, torch.int32 if values.dtype == torch.uint16 else torch.int64)
    return values


def _survives(values: Tensor, dtype: torch.dtype) -> bool:
    if values.device.type == "cpu" and not values.is_floating_point() and values.itemsize < 8:
        array = values.numpy()  # only the few large ones are in doubt
        limit = _WHOLE_UP_TO[dtype]
        values = torch.from_numpy(array[(array > limit) | (array < -limit)].astype("int64"))
    values = _computable(values)
    if values.is_floating_point() and (dtype == values.dtype or dtype.itemsize > values.itemsize):
        return True
    converted = values.to(dtype)
    same = (converted.to(values.dtype) == values) | values.isnan()
    if not values.is_floating_point():  # a float past the integer's range may convert back to it
        wide = converted.to(torch.promote_types(dtype, torch.float32))
        same &= wide.isfinite() & (wide < 2.0 ** (8 * values.itemsize - 1))
    return bool(same.all())
