"""Host time for a batch on the CUDA path: ``python -m tests.cuda.driver.host_time``.

The loader, the launcher and CuPy are real, and a launch returns at once. A GPU adds the driver's
time for each launch and for each window's upload. Output memory is one untouched buffer, so
torch's CUDA allocator is left out too. Copying row numbers and looking up labels are counted,
though a GPU would do them.
"""

import statistics
import time
from functools import cache
from unittest import mock

import numpy as np
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.kernels.memory import Recycler
from tests.cuda.driver import install

N_ROWS = 200_000
#: Columns and batch size. With launches that do nothing, the entries don't matter.
SHAPES = [(20_000, 1024), (20_000, 128), (2_000, 1024), (2_000, 128)]
EPOCHS = 15


def main():
    driver = install()
    driver.stop_running_kernels()
    torch.set_num_threads(1)
    buffers = cache(lambda _, shape, dtype: torch.empty(shape, dtype=dtype))
    print("columns  batch  labels  launches a batch  µs a batch")
    with mock.patch.object(Recycler, "empty", buffers):
        for n_columns, batch_size in SHAPES:
            x = sp.eye(N_ROWS, n_columns, format="csr")
            store = sl.load(x, device="cpu", obs={"y": np.arange(N_ROWS)})
            for obs in ([], ["y"]):
                loader = sl.SparseLoader(store, batch_size, shuffle=True, obs=obs)
                driver.count.value = 0
                seconds = statistics.median(_epoch(loader) for _ in range(EPOCHS))
                launches, each = driver.count.value / EPOCHS / len(loader), seconds / len(loader)
                print(
                    f"{n_columns:7} {batch_size:6} {len(obs):7} {launches:17.3f} {each * 1e6:11.1f}"
                )


def _epoch(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
