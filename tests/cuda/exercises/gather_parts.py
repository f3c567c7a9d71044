from unittest import mock

import torch

from sparseloader.kernels import cuda
from sparseloader.kernels.form import Form
from tests.cuda.exercises.gather import full_form
from tests.kernels.parts_reference import check_gather, corpus

INSTANCES = [
    "gather_parts<unsigned short, unsigned short, float, float>",
    "gather_parts<int, Float16, BFloat16, float>",
    "gather_parts<int, double, double, double>",
]


def exercise(device):
    kinds = [("u2", True, 900, "drops"), ("u1", False, 700, "moves"), ("u1", True, 1001, "none")]
    parts, _, x = corpus(kinds, 1001, [0, 1, 600], device, chosen=[8, 0, 1, 2, 4, 5, 5])
    # Two bands of two tiles, and rows that are too long to be held.
    sizes = {"BAND_BYTES": 2048, "TILE_BYTES": 1024, "HELD_BYTES": 300 * 6}
    with mock.patch.multiple(cuda.parts, **sizes):
        check_gather(cuda, parts, x, Form(), torch.float32, shift=1)
        check_gather(cuda, parts, x, full_form(*x.shape), torch.float32)
