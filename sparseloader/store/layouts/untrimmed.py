"""Plain rows on a GPU whose lengths the host hasn't been told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ...kernels.csr import Csr
from .plain import Plain


class Untrimmed(Plain):
    """`arrays` may go on after the last row, which the CUDA kernels don't mind. Asking for `csr`,
    `nnz` or `offsets` waits for the GPU, once."""

    def __init__(self, arrays: Csr) -> None:
        self.arrays, self.device, self.value_type = arrays, arrays.device, arrays.data.dtype
        self.n_rows, self.n_columns, self.nbytes = arrays.n_rows, arrays.n_columns, arrays.nbytes

    @cached_property
    def _host_indptr(self) -> Tensor:
        return self.arrays.indptr.cpu()

    @cached_property
    def nnz(self) -> int:  # type: ignore[override]
        return int(self.offsets[-1])

    @cached_property
    def csr(self) -> Csr:  # type: ignore[override]
        arrays = self.arrays
        return replace(arrays, indices=arrays.indices[: self.nnz], data=arrays.data[: self.nnz])

    def moved(self, move: Callable[[Tensor], Tensor]) -> Plain:  # type: ignore[override]
        return Plain(self.csr, self.offsets).moved(move)
