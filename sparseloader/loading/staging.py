"""Bringing a window's rows of one matrix to where a kernel can read them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels.csr import Csr
from ..kernels.form import Form
from ..kernels.interface import Backend, Gather
from ..kernels.memory import Recycler
from ..store.layout import host_offsets
from ..store.matrix import Matrix


@dataclass(frozen=True, eq=False)
class Staged:
    """The rows `rows` of `matrix`. `index` holds the same numbers on the training device."""

    matrix: Matrix
    rows: np.ndarray
    index: Tensor
    memory: Recycler

    @property
    def backend(self) -> Backend:
        return kernels.backend_for(self.index.device)

    @property
    def offsets(self) -> np.ndarray:
        """The `indptr` of what `read` returns, on the host."""
        return host_offsets(self.matrix.layout.lengths(self.rows))

    def read(self) -> tuple[Csr, Form]:
        """Just these rows, in order, on the training device."""
        return self.matrix.layout.read(self.rows, self.memory.empty), self.matrix.form_of(self.rows)

    def gather(self, dtype: torch.dtype) -> tuple[Gather, Tensor]:
        """A gather, and the numbers under which it finds these rows."""
        return self.matrix.gather(dtype), self.index
