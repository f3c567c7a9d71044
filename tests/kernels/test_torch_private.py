"""If torch renames a private name, everything still works."""

import subprocess
import sys

SCRIPT = """
import sys, numpy as np, torch
from torch.utils.data import DataLoader

class Without:
    def __init__(self, real, *gone):
        self._real, self._gone = real, gone
    def __getattr__(self, name):
        if name in self._gone:
            raise AttributeError(name)
        return getattr(self._real, name)
    def __call__(self, *args, **kwargs):
        return self._real(*args, **kwargs)

from sparseloader.kernels import torch_private as private
assert "sparseloader.store" not in sys.modules and "sparseloader.kernels.cpu" not in sys.modules
private.torch = Without(torch, "_C")
private.torch.UntypedStorage = Without(torch.UntypedStorage, "_new_shared")
private.Tensor = Without(torch.Tensor, "unsafe_split_with_sizes")

import sparseloader as sl
torch.set_num_threads(2)
dense = np.arange(300 * 500).reshape(300, 500) % 7
store = sl.load(dense, device="cpu")
assert np.array_equal(torch.cat(list(DataLoader(store, 64))), dense)
first, second, *rest = (batch["X"] for batch in sl.SparseLoader(store, 64))
assert np.array_equal(torch.cat([first, second, *rest]), dense)
loss = (first @ torch.ones(500, requires_grad=True)).sum()
second.zero_()
loss.backward()
assert private.shared_storage(8).is_shared() and private.openmp_team() is None
"""


def test_batches_are_right_without_any_of_them():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)
