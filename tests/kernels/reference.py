"""Random matrices and forms, and what they mean in dense numpy."""

import numpy as np
import scipy.sparse as sp
import torch

from sparseloader.kernels.csr import Csr, index_type
from sparseloader.kernels.form import Form

TOLERANCE = {
    torch.float64: 1e-13,
    torch.float32: 2e-6,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


def random_rows(rng, n_rows, n_columns, value_type, signed=True):
    """Empty, short, long and full rows of values that span `value_type`, as far as float16 does."""
    lengths = rng.choice([0, 1, 3, n_columns // 7, n_columns // 2, n_columns], n_rows).clip(
        0, n_columns
    )
    columns = [np.sort(rng.choice(n_columns, length, replace=False)) for length in lengths]
    dtype = torch.empty(0, dtype=value_type).numpy().dtype
    if dtype.kind == "f":
        values = rng.uniform(0.01, 50, lengths.sum()).astype(dtype)
    else:
        values = rng.integers(
            1, min(np.iinfo(dtype).max, 60_000), lengths.sum(), dtype, endpoint=True
        )
    if signed and dtype.kind != "u":
        values *= rng.choice([-1, 1], len(values)).astype(dtype)
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    return indptr, np.concatenate([np.zeros(0, np.int64), *columns]), values


def as_csr(indptr, indices, values, n_columns, device):
    index = np.uint16 if index_type(n_columns) == torch.uint16 else np.int32
    arrays = (torch.from_numpy(a).to(device) for a in (indptr, indices.astype(index), values))
    return Csr(*arrays, n_columns)


def as_scipy(indptr, indices, values, n_columns):
    return sp.csr_matrix((values.astype(np.float64), indices, indptr), (len(indptr) - 1, n_columns))


def random_form(rng, n_rows, n_columns, device):
    """Any mix of the form's parts. The factors inside the logarithm are positive."""
    draws = {
        "row_factor": rng.uniform(0.01, 0.5, n_rows),
        "column_factor": rng.uniform(0.01, 0.5, n_columns),
        "row_scale": rng.uniform(-1, 1, n_rows),
        "column_scale": rng.uniform(-1, 1, n_columns),
        "shift": rng.uniform(-2, 2, n_columns),
    }
    parts = {name: vector for name, vector in draws.items() if rng.random() < 0.5}
    if rng.random() < 0.5:
        parts |= {"low": rng.uniform(-3, 0.5, n_columns), "high": rng.uniform(0.5, 3, n_columns)}
    vectors = {name: torch.from_numpy(vector).to(device) for name, vector in parts.items()}
    return Form(binarize=bool(rng.random() < 0.3), log1p=bool(rng.random() < 0.6), **vectors)


def apply_form(form, dense):
    v = {name: vector.cpu().numpy() for name, vector in form.vectors.items()}
    r, s = (v[name][:, None] if name in v else 1 for name in ("row_factor", "row_scale"))
    y = (
        ((dense != 0).astype(np.float64) if form.binarize else dense)
        * r
        * v.get("column_factor", 1)
    )
    y = (np.log1p(y) if form.log1p else y) * s * v.get("column_scale", 1) + v.get("shift", 0)
    return np.clip(y, v.get("low", -np.inf), v.get("high", np.inf))
