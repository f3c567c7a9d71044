"""Inputs that many tests share."""

import numpy as np
import scipy.sparse as sp


def counts(n_rows=60, n_columns=37, density=0.2, seed=0, high=9):
    """Random float32 counts. Given room, row 1 is empty, row 2 full, and column 3 has one entry."""
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, high + 1, (n_rows, n_columns)) * (
        rng.random((n_rows, n_columns)) < density
    )
    if n_rows > 3 and n_columns > 3:
        dense[:, 3] = dense[1] = 0
        dense[2] = rng.integers(1, high + 1, n_columns)
    return sp.csr_matrix(dense.astype(np.float32))


def as_numpy(tensor):
    """Any dense tensor as float64 on the host."""
    return tensor.detach().cpu().double().numpy()
