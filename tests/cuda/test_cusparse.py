"""What the portable products hand to torch, which on a GPU hands it to cuSPARSE as it is."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparseloader.kernels import portable
from sparseloader.kernels.csr import Csr
from tests.matrices import counts


class SparseProducts(TorchDispatchMode):
    """Notes the address of each array in a product with a CSR matrix."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
        if "mm" in function.__name__ and any(tensor.is_sparse_csr for tensor in tensors):
            for tensor in tensors:
                arrays = [tensor]
                if tensor.is_sparse_csr:
                    arrays = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
                self.addresses += [array.data_ptr() for array in arrays]
        return function(*args, **kwargs or {})


def off_boundary(array):
    """A copy that starts one element into its memory, as a later block of a matrix may."""
    tensor = torch.tensor(array)
    return torch.cat([tensor.new_zeros(1), tensor.reshape(-1)])[1:].view(tensor.shape)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", ["matmul", "matmul_transposed", "gram"])
def test_every_array_starts_at_a_multiple_of_16_bytes(name, k):
    x = counts(9, 7).astype(np.float64)
    csr = Csr(torch.tensor(x.indptr).long(), off_boundary(x.indices), off_boundary(x.data), 7)
    left = x if name == "matmul" else x.T
    right = x.toarray() if name == "gram" else np.arange(left.shape[1] * k * 1.0).reshape(-1, k)
    out = off_boundary(np.ones((left.shape[0], right.shape[1])))
    with SparseProducts() as seen:
        getattr(portable, name)(csr, *([] if name == "gram" else [off_boundary(right)]), out)
    np.testing.assert_array_equal(out, left @ right + 1)
    assert seen.addresses
    assert not any(address % 16 for address in seen.addresses)
