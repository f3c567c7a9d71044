import numpy as np
import torch

from sparseloader.kernels import cuda
from sparseloader.store.layouts.interface import host_offsets

INSTANCES = [f"take<{t}>" for t in ("unsigned char", "unsigned short", "unsigned", "long long")]


def exercise(device, dtype=np.uint16):
    lengths = np.array([3, 0, 255, 256, 257, 1500, 1, 0, 1025])
    offsets, rows = host_offsets(lengths), np.array([8, 1, 5, 5, 0, 2, 3, 4, 7, 6, 8])
    array = np.random.default_rng(0).integers(1, 100, offsets[-1]).astype(dtype)
    expected = np.concatenate([array[offsets[row] : offsets[row + 1]] for row in rows])
    arrays = (offsets, array, rows, host_offsets(lengths[rows]), np.zeros_like(expected))
    *inputs, out = (torch.from_numpy(a).to(device) for a in arrays)
    cuda.take(*inputs, out)
    np.testing.assert_array_equal(out.cpu().numpy(), expected)
