"""The arrays that every kernel reads."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: Types that `Csr.data` may have.
VALUE_TYPES = (
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
)
#: Types that a gather writes.
OUTPUT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32)

# torch implements few operations on these, so they are handled as their signed twins.
_SIGNED_TWIN = {torch.uint16: torch.int16, torch.uint32: torch.int32}


class HoldsUnsigned:
    """Lets an object with uint16 or uint32 tensors be unpickled, which torch alone can't do."""

    def __getstate__(self) -> dict[str, tuple[Any, torch.dtype | None]]:
        return {
            name: (signed(value), value.dtype) if isinstance(value, Tensor) else (value, None)
            for name, value in vars(self).items()
        }

    def __setstate__(self, state: dict[str, tuple[Any, torch.dtype | None]]) -> None:
        for name, (value, dtype) in state.items():
            vars(self)[name] = value if dtype is None else value.view(dtype)


@dataclass(frozen=True, eq=False)
class Csr(HoldsUnsigned):
    """A canonical CSR matrix in contiguous tensors on one device.

    Whoever builds one guarantees what kernels then trust: `indptr` is int64, starts at 0, never
    falls and ends at `len(data)`; `indices` is uint16 or int32, below `n_columns` and strictly
    rising within a row; `data` has one of `VALUE_TYPES` and holds no zero.
    """

    indptr: Tensor
    indices: Tensor
    data: Tensor
    n_columns: int

    @property
    def n_rows(self) -> int:
        return self.indptr.shape[0] - 1

    @property
    def nnz(self) -> int:
        return self.data.shape[0]

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.data.nbytes

    @property
    def device(self) -> torch.device:
        return self.indptr.device


def index_type(n_columns: int) -> torch.dtype:
    """The type of `Csr.indices` for a matrix this wide."""
    return torch.uint16 if n_columns <= 1 << 16 else torch.int32


def signed(array: Tensor) -> Tensor:
    """The same bits under a type that torch can index on every device."""
    twin = _SIGNED_TWIN.get(array.dtype)
    return array if twin is None else array.view(twin)


def widen(array: Tensor, dtype: torch.dtype, stored: torch.dtype | None = None) -> Tensor:
    """Convert to `dtype`. `stored` is the true type of an array that went through `signed`."""
    stored = stored or array.dtype
    if stored == torch.uint16:
        array = signed(array).to(torch.int32).bitwise_and_(0xFFFF)
    elif stored == torch.uint32:
        array = signed(array).to(torch.int64).bitwise_and_(0xFFFF_FFFF)
    return array.to(dtype)


def narrow(array: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert values that `dtype` holds exactly; the inverse of `widen`."""
    twin = _SIGNED_TWIN.get(dtype)
    if twin is None:
        return array.to(dtype)
    return widen(array, torch.int64).to(twin).view(dtype)


def offsets_of(lengths: Tensor) -> Tensor:
    """The `indptr` of rows with these lengths."""
    indptr = lengths.new_zeros(lengths.shape[0] + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, out=indptr[1:])
    return indptr


def accumulator_type(device: torch.device) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def csr_tensor(indptr: Tensor, indices: Tensor, data: Tensor, shape: tuple[int, int]) -> Tensor:
    """A torch CSR tensor over canonical arrays, whose two index arrays share a type."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(
            indptr, indices, data, shape, device=data.device, check_invariants=False
        )
