"""Checking rows from outside and making them canonical. No other path leads to a kernel."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
import torch

from ..errors import FormatError
from ..kernels.csr import Csr, index_type, narrow


def canonical(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_columns: int) -> Csr:
    if indptr[0] != 0 or (np.diff(indptr) < 0).any() or indptr[-1] != len(data):
        raise FormatError("bad indptr")
    if len(indices) and (indices.min() < 0 or indices.max() >= n_columns):
        raise FormatError("bad column")
    wide = np.float64 if data.dtype.kind == "f" else np.int64
    m = sp.csr_matrix(
        (data.astype(wide), indices.copy(), indptr.copy()), (len(indptr) - 1, n_columns)
    )
    m.sum_duplicates()
    m.eliminate_zeros()
    t = torch.from_numpy
    return Csr(
        t(m.indptr).long(), narrow(t(m.indices), index_type(n_columns)), t(m.data), n_columns
    )
