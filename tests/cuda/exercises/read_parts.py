from unittest import mock

from sparseloader.kernels import cuda
from tests.kernels.parts_reference import check_read, corpus

INSTANCES = [
    "read_parts<unsigned short, unsigned short, int, long long>",
    "read_parts<int, unsigned short, Float16, double>",
    "read_parts<int, int, int, long long>",
]


def exercise(device):
    first = [("i4", False, 700, "repeats"), ("u1", True, 900, "drops"), ("u1", False, 1001, "none")]
    second = [("i2", False, 1500, "adds"), ("u1", True, 700, "repeats")]
    # First with no map, where a race gives wrong ranks but no wild read to hide it.
    check_read(cuda, *corpus([("i4", True, 2**31 - 1, "none")] * 2, 2**31 - 1, [600], device))
    with mock.patch.object(cuda.parts, "TILE_COLUMNS", 512):
        check_read(cuda, *corpus(first, 1001, [0, 1, 600], device))
        check_read(cuda, *corpus(second, 1001, [0, 1200], device))
