"""Other ways to make dense batches from a matrix that is already on the GPU.

Each shuffles on the device. The libraries and the hand-written kernel hold the float32 matrix
with any normalising already done, as their users would, so that it costs them nothing a batch.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels import portable
from ..kernels.cuda import runtime
from ..kernels.cuda.launchers import C_TYPE, pointers
from ..store.store import CSRStore
from .contenders import Contender, Job

SCATTER_FILE = str(Path(__file__).with_name("scatter.cu"))

#: From row numbers on the device to their dense batch.
Densify = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Arrays:
    """A job's matrix on its device, in the usual types: int64, int32 and float32."""

    indptr: Tensor
    indices: Tensor
    data: Tensor

    @classmethod
    def of(cls, job: Job) -> Arrays:
        matrix, device = job.matrix, job.device
        indptr = torch.tensor(matrix.indptr, dtype=torch.int64, device=device)
        data = torch.tensor(matrix.data, dtype=torch.float32, device=device)
        if job.normalised:
            factors = torch.from_numpy(job.factors).to(device)
            data.mul_(factors.repeat_interleave(indptr.diff())).log1p_()
        return cls(indptr, torch.tensor(matrix.indices, dtype=torch.int32, device=device), data)


def gpu_contenders(job: Job, store: CSRStore) -> dict[str, Contender]:
    """The rivals that can run here. Two need CuPy, and all need more memory than the store."""
    arrays = cache(partial(Arrays.of, job))
    ways: dict[str, Callable[[], Densify]] = {
        "portable back end": lambda: _portable(job, store),
        "torch COO": lambda: _torch_coo(job, arrays()),
    }
    if kernels.backend_for(job.device).NAME == "cuda":
        ways["zero, then scatter"] = lambda: _zero_then_scatter(job, arrays())
        if job.device.type == "cuda" and job.matrix.nnz <= np.iinfo(np.int32).max:
            ways["cupyx"] = lambda: _cupyx(job, arrays())
    contenders = {}
    for name, prepare in ways.items():
        try:
            contender = shuffled_epochs(job, prepare())
            next(iter(contender()))
        except Exception as error:  # another library's failure shouldn't cost all the figures
            message = f"{name} is left out: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            contenders[name] = contender
    return contenders


def torch_coo(job: Job) -> Contender:
    """torch's own way, on any device: ``index_select().to_dense()`` on a COO tensor."""
    return shuffled_epochs(job, _torch_coo(job, Arrays.of(job)))


def shuffled_epochs(job: Job, densify: Densify) -> Contender:
    def epoch() -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(job.matrix.shape[0], device=job.device).split(job.batch_size):
            yield rows, densify(rows)

    return epoch


def _portable(job: Job, store: CSRStore) -> Densify:
    matrix = job.view_of(store)._matrix
    assert matrix.layout.csr is not None
    gather = portable.gather(matrix.layout.csr, matrix.form, job.dtype, matrix.real_type(job.dtype))

    def densify(rows: Tensor) -> Tensor:
        out = torch.empty(len(rows), matrix.shape[1], dtype=job.dtype, device=job.device)
        gather(rows, out)
        return out

    return densify


def _torch_coo(job: Job, arrays: Arrays) -> Densify:
    places = torch.stack([torch.repeat_interleave(arrays.indptr.diff()), arrays.indices.long()])
    with torch.sparse.check_sparse_tensor_invariants(False):
        coo = torch.sparse_coo_tensor(places, arrays.data, job.matrix.shape, is_coalesced=True)
    return lambda rows: coo.index_select(0, rows).to_dense().to(job.dtype)


def _cupyx(job: Job, arrays: Arrays) -> Densify:
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    device = cupy.cuda.Device(job.device.index)
    with device:
        parts = map(cupy.from_dlpack, (arrays.data, arrays.indices, arrays.indptr.int()))
        matrix = csr_matrix(tuple(parts), shape=job.matrix.shape)

    def densify(rows: Tensor) -> Tensor:
        with device:
            return torch.from_dlpack(matrix[cupy.from_dlpack(rows)].toarray()).to(job.dtype)

    return densify


def _zero_then_scatter(job: Job, arrays: Arrays) -> Densify:
    (n_rows, n_columns), device, dtype = job.matrix.shape, job.device, job.dtype
    kernel = runtime.load(SCATTER_FILE, f"scatter<{C_TYPE[dtype]}>", device)
    blocks_a_row = job.matrix.nnz // (n_rows * runtime.THREADS) + 1
    addresses = pointers(device, arrays.indptr, arrays.indices, arrays.data)
    fixed = runtime.prepared((*addresses, n_columns, blocks_a_row))

    def densify(rows: Tensor, _owner: Arrays = arrays) -> Tensor:
        count = rows.numel()
        out = torch.zeros((count, n_columns), dtype=dtype, device=device)
        kernel(count * blocks_a_row, 0, (*fixed, rows.data_ptr(), out.data_ptr()))
        return out

    return densify
