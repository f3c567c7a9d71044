from dataclasses import replace

import numpy as np
import torch

from sparseloader.kernels import cuda
from tests.cuda.exercises.gather import as_csr
from tests.matrices import as_numpy, counts

INSTANCES = [
    f"{kernel}<{types}>"
    for kernel in ("linear", "linear_gradient")
    for types in ("unsigned short, float", "int, double")
]


def exercise(device):
    check(cuda, device, counts(5, 150), 37)  # a row that outlasts the warps; a transposed copy
    check(cuda, device, counts(3, 400, 0.03), 5)  # so few entries that the weight stays as it is


def check(backend, device, x, n_outputs, dtype=torch.float32):
    """Both products against scipy's, with a row on either side of the gradient that must stay."""
    csr, rng = as_csr(x, device), np.random.default_rng(1)
    csr = replace(csr, data=csr.data.to(dtype))
    weight, gradient, guarded = (
        torch.tensor(rng.normal(size=shape), dtype=dtype, device=device)
        for shape in ((n_outputs, x.shape[1]), (x.shape[0], n_outputs), (n_outputs + 2, x.shape[1]))
    )
    guards, out = as_numpy(guarded)[[0, -1]].copy(), backend.linear(csr, weight)
    backend.linear_gradient(csr, gradient, guarded[1:-1])
    assert out.is_contiguous()
    np.testing.assert_array_equal(as_numpy(guarded)[[0, -1]], guards)
    for got, right in ((out, x @ as_numpy(weight).T), (guarded[1:-1], as_numpy(gradient).T @ x)):
        tolerance = 50 * torch.finfo(dtype).eps * abs(right).max()
        np.testing.assert_allclose(as_numpy(got), right, 0, tolerance)
