import torch

from sparseloader.kernels import cuda
from tests.kernels.packed_reference import check_unpack

INSTANCES = [
    "unpack<unsigned short, unsigned char>",
    "unpack<unsigned short, unsigned short>",
    "unpack<int, unsigned short>",
    "unpack<int, unsigned>",
    "unpack<unsigned short, long long>",
]


def exercise(device):
    lengths = [0, 1, 33, 64, 256, 257, 800]
    # First with no table, where a race gives wrong ranks but no wild read to hide it.
    check_unpack(cuda, device, 2**31, torch.uint16, False, lengths)
    check_unpack(cuda, device, 150_001, torch.uint16, True, lengths)  # two tiles
