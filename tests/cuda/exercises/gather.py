import numpy as np
import scipy.sparse as sp
import torch

from sparseloader.kernels import cuda
from sparseloader.kernels.csr import Csr, index_type
from sparseloader.kernels.form import Form

INSTANCES = [
    "gather<unsigned short, unsigned char, float, float>",
    "gather<unsigned short, unsigned short, BFloat16, float>",
    "gather<int, unsigned char, Float16, float>",
    "gather<unsigned short, signed char, int, float>",
    "gather<int, short, float, double>",
    "gather<unsigned short, int, double, float>",
    "gather<int, unsigned, double, double>",
    "gather<unsigned short, long long, Float16, double>",
    "gather<unsigned short, Float16, BFloat16, double>",
    "gather<int, float, float, float>",
    "gather<unsigned short, double, float, float>",
]
_GUARD = 32  # elements on either side of the output
_POISON = 0x7B


def exercise(device, dtype=torch.float32):
    for n_columns, shift in ((3, 2), (37, 0), (9001, 1)):
        x = awkward(n_columns)
        for form in (Form(), full_form(*x.shape)):
            check(x, form, [2, 0, 1, -1, 99, 3, 4], dtype=dtype, shift=shift, device=device)


def awkward(n_columns, dtype=np.uint8):
    """Counts in six rows: sparse, empty, full, its ends only, its last third only, and half."""
    rng = np.random.default_rng(n_columns)
    density = np.array([0.05, 0, 1, 0, 1, 0.5])[:, None]
    dense = rng.integers(1, 100, (6, n_columns)) * (rng.random((6, n_columns)) < density)
    dense[3, [0, -1]] = 7
    dense[4, : 2 * n_columns // 3] = 0
    return sp.csr_matrix(dense.astype(dtype))


def full_form(n_rows, n_columns):
    generator = torch.Generator().manual_seed(0)
    r, s = torch.rand(2, n_rows, generator=generator, dtype=torch.float64) + 0.5
    c, a, b, lo, hi = torch.rand(5, n_columns, generator=generator, dtype=torch.float64) + 0.5
    return Form(False, r, c, True, s, a, -b, -lo, 3 * hi)


def as_csr(x, device="cpu", value_type=None):
    arrays = (
        torch.from_numpy(x.indptr).long(),
        torch.from_numpy(x.indices).to(index_type(x.shape[1])),
        torch.from_numpy(x.data).to(value_type),
    )
    return Csr(*(array.to(device) for array in arrays), x.shape[1])


def reference(x, form, rows):
    """The form's formula in numpy, on scipy's dense rows."""
    y = x.toarray()
    if not form.is_identity:
        v = {name: vector.numpy() for name, vector in form.vectors.items()}
        y = (y != 0 if form.binarize else y).astype(np.float64)
        y = y * np.c_[v.get("row_factor", 1)] * v.get("column_factor", 1)
        y = (np.log1p(y) if form.log1p else y) * np.c_[v.get("row_scale", 1)]
        y = np.clip(
            y * v.get("column_scale", 1) + v.get("shift", 0),
            v.get("low", -np.inf),
            v.get("high", np.inf),
        )
    return np.stack([y[row] if -len(y) <= row < len(y) else np.zeros_like(y[0]) for row in rows])


def gather_guarded(csr, form, rows, dtype, real=torch.float32, shift=0, **tuning):
    """Gather into poisoned memory, `shift` elements past a 16-byte boundary."""
    start, size = _GUARD + shift, len(rows) * csr.n_columns
    n_bytes = (start + size + _GUARD) * dtype.itemsize
    memory = torch.full((n_bytes,), _POISON, dtype=torch.uint8, device=csr.device).view(dtype)
    out = memory[start : start + size].view(len(rows), csr.n_columns)
    form = form.moved(lambda vector: vector.to(csr.device))
    cuda.gather(csr, form, dtype, real, **tuning)(torch.tensor(rows, device=csr.device), out)
    guards = torch.cat([memory[:start], memory[start + size :]]).view(torch.uint8)
    assert (guards == _POISON).all(), "the kernel wrote outside its output"
    return out.cpu()


def check(x, form, rows, *, dtype=torch.float32, real=torch.float32, device="cpu", **options):
    out = gather_guarded(as_csr(x, device), form, rows, dtype, real, **options)
    expected = torch.from_numpy(reference(x, form, rows)).to(dtype)
    if form.is_identity:
        rtol = atol = 0
    else:  # the shift cancels digits, so errors in the arithmetic are absolute too
        atol = 32 * torch.finfo(real).eps
        rtol = max(atol, torch.finfo(dtype).eps)
    torch.testing.assert_close(out, expected, rtol=rtol, atol=atol, equal_nan=True)
