import numpy as np
import pytest
import scipy.sparse as sp
import torch

from sparseloader import kernels
from sparseloader.kernels.csr import Csr, index_type

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0, 3e38, -3e38]
VALUES = {
    "counts": lambda rng, n: rng.geometric(0.4, n),
    "ties under distinct values": lambda rng, n: np.where(
        rng.random(n) < 0.3, 3 + rng.random(n), rng.choice([-2.0, 0.0, 1.0, 2.0], n)
    ),
    "ties over distinct values": lambda rng, n: np.minimum(3 * rng.random(n), 1),
    "equal": lambda rng, n: np.full(n, 2.5),
    "signed": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-20, 20, n),
    "close": lambda rng, n: 1 + rng.integers(0, 50, n) * 2.0 ** rng.choice([-52, -23], n),
    "close, with outliers": lambda rng, n: np.where(
        rng.random(n) < 0.02, rng.choice([-1e30, 1e30], n), 1 + rng.integers(0, 500, n) * 2.0**-23
    ),
    "special": lambda rng, n: rng.choice(SPECIAL, n),
}


def ragged(lengths, n_columns, kind, dtype):
    rng = np.random.default_rng(0)
    indices = [np.sort(rng.choice(n_columns, n, replace=False)) for n in lengths]
    data = VALUES[kind](rng, sum(lengths)).astype(dtype)
    indptr = np.cumsum([0, *lengths])
    return sp.csr_matrix((data, np.concatenate(indices), indptr), (len(lengths), n_columns))


def run(backend, matrix, width, device):
    types = (torch.int64, index_type(matrix.shape[1]), None)
    arrays = (matrix.indptr, matrix.indices, matrix.data)
    csr = Csr(
        *(torch.tensor(a).to(dtype=t).to(device) for a, t in zip(arrays, types, strict=True)),
        matrix.shape[1],
    )
    out = [
        torch.ones(csr.n_rows, width, dtype=dtype, device=device)
        for dtype in (torch.int64, csr.data.dtype, torch.bool)
    ]
    backend.rank(csr, *out)
    return out


def check(backend, matrix, width, device):
    columns, values, mask = (out.cpu().numpy() for out in run(backend, matrix, width, device))
    for row, (start, stop) in enumerate(zip(matrix.indptr, matrix.indptr[1:], strict=False)):
        data, indices = matrix.data[start:stop], matrix.indices[start:stop]
        order = np.argsort(-data, kind="stable")
        order = order[data[order] != 0][:width]
        padding = (0, width - len(order))
        np.testing.assert_array_equal(columns[row], np.pad(indices[order], padding))
        np.testing.assert_array_equal(values[row], np.pad(data[order], padding))
        np.testing.assert_array_equal(mask[row], np.arange(width) < len(order))


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize(("dtype", "n_columns"), [(np.float32, 65_536), (np.float64, 70_001)])
def test_matches_a_stable_argsort(backend, device, kind, dtype, n_columns):
    matrix = ragged(
        [0, 1, 2, 7, 63, 64, 65, 255, 256, 0, 3001, 40, 9000, *range(30), 0], n_columns, kind, dtype
    )
    for width in (1, 7, 3001):
        check(backend, matrix, width, device)


@pytest.mark.parametrize("length", [17, 64, 128])
def test_tied_rows_that_fill_the_scratch_space(backend, device, length):
    check(backend, ragged([length] * 50, 200, "counts", np.float32), length, device)


def test_rows_without_entries(backend, device):
    check(backend, ragged([0, 0, 0], 5, "counts", np.float32), 9, device)


def test_portable_version_reads_no_value_on_the_host():
    # A meta tensor has no values, so whatever would wait for a GPU raises.
    columns, _, _ = run(kernels.portable, ragged([3, 0, 5], 9, "counts", np.float32), 4, "meta")
    assert columns.shape == (3, 4)
