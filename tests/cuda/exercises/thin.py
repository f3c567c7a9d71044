import numpy as np
import scipy.sparse as sp
import torch

from sparseloader.kernels import cuda, portable
from sparseloader.kernels.csr import Csr, signed
from sparseloader.kernels.draws import epoch_key, threshold
from sparseloader.kernels.thinning import CERTAIN, Thinning
from sparseloader.store.layouts.interface import host_offsets
from tests.cuda.exercises.gather import as_csr, awkward

INSTANCES = [
    "thin<unsigned short, unsigned char>",
    "thin<unsigned short, unsigned short>",
    "thin<int, unsigned>",
]


def exercise(device):
    x = counts_of_every_size(301, np.uint32)
    rates = [CERTAIN // 2, 0, CERTAIN, 1, CERTAIN - 9, *map(threshold, (0.01, 0.3, 0.7, 0.99, 0.4))]
    check(cuda, device, x, [2, 0, 5, 2, 2, 5, 4, 2, 1, 3], rates=rates, absent=[1])
    check(cuda, device, x, None, limits=(0.1, 0.9), rest=True)


def counts_of_every_size(n_columns, dtype):
    """`awkward` rows, of which half the counts are small, and the others up to the type's end."""
    x, rng = awkward(n_columns, dtype), np.random.default_rng(1)
    large = np.geomspace(1, np.iinfo(dtype).max, x.nnz).round()
    x.data = np.where(rng.random(x.nnz) < 0.5, x.data % 40 + 1, rng.permutation(large)).astype(
        dtype
    )
    return x


def thinned(backend, device, x, rows, *, limits=(0, 0), rates=None, rest=False, absent=(), seed=0):
    """The kernel's result as a scipy matrix. With `rows` None it works in place."""
    matrix, numbers = as_csr(x.copy(), device), np.arange(x.shape[0]) if rows is None else rows
    lengths = np.diff(x.indptr)[numbers]
    lengths[list(absent)] = 0
    index, offsets = torch.tensor(numbers, device=device), host_offsets(lengths)
    out = matrix
    if rows is not None:
        arrays = (
            index.new_empty(offsets[-1], dtype=a.dtype) for a in (matrix.indices, matrix.data)
        )
        out = Csr(torch.from_numpy(offsets).to(device), *arrays, x.shape[1])
    rates = None if rates is None else torch.tensor(rates, device=device)
    how = Thinning(epoch_key(seed, 0), index + 2**40, *map(threshold, limits), rates, rest)
    made = backend.thin(matrix, None if rows is None else index, how, out)
    indptr = made.indptr.cpu().numpy()
    indices, data = (signed(a).cpu().view(a.dtype).numpy() for a in (made.indices, made.data))
    return sp.csr_matrix(
        (data[: indptr[-1]], indices[: indptr[-1]], indptr), (len(index), x.shape[1])
    )


def check(backend, device, x, rows, **how):
    made, expected = (
        thinned(backend, device, x, rows, **how),
        thinned(portable, "cpu", x, rows, **how),
    )
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(made, name), getattr(expected, name))
