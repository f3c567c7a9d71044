from itertools import cycle

import numpy as np
import scipy.sparse as sp
import torch

from sparseloader.kernels import cuda
from sparseloader.kernels.form import Form
from tests.cuda.exercises import gather
from tests.cuda.exercises.gather import as_csr, awkward, full_form, reference

_TYPES = [", ".join(name[7:].split(", ")[:2]) for name in gather.INSTANCES]
_KERNELS = cycle(["row_moments", "column_moments", "scatter_moments"])
INSTANCES = [f"{next(_KERNELS)}<{types}>" for types in _TYPES]


def exercise(device):
    tall = sp.vstack([awkward(600)] * 13, "csr")  # three tiles, the last one short, and two parts
    for x in (tall, thin()):
        for axis in (0, 1):
            check(cuda, device, x, Form(), axis, centered=False)
            check(cuda, device, x, full_form(*x.shape), axis, centered=True)


def thin():
    """So few entries for its width that columns are added by atomics. One row outlasts a warp."""
    dense = np.zeros((20, 30_000), np.uint8)
    dense[::2, [0, 777, -1]], dense[3, 760:800] = 5, 9
    return sp.csr_matrix(dense)


def check(backend, device, x, form, axis, centered):
    y, stored = reference(x, form, range(x.shape[0])), x.toarray() != 0
    center = np.linspace(-1, 2, x.shape[1 - axis]) * centered
    shifted = y - np.expand_dims(center, axis)
    terms = (shifted, shifted**2, y != 0, np.ones_like(y))
    actual = backend.moments(
        as_csr(x, device),
        form.moved(lambda vector: vector.to(device)),
        axis,
        torch.from_numpy(center).to(device) if centered else None,
    ).cpu()
    np.testing.assert_allclose(actual, [t.sum(axis, where=stored) for t in terms], 1e-12, 1e-11)
    return actual
