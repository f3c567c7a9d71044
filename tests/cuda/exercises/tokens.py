import numpy as np

from sparseloader.kernels import cuda
from sparseloader.kernels.tokens import RANDOM, TOP, WEIGHTED
from tests.kernels.test_tokens import full_rules, ragged
from tests.kernels.token_reference import check

INSTANCES = [
    "tokens<unsigned short, unsigned char, float, float>",
    "tokens<int, Float16, BFloat16, float>",
    "tokens<unsigned short, unsigned, long long, double>",
]


def exercise(device):
    """In float64 a buffer holds fewer keys, so short rows reach every branch."""
    x = ragged([1400, 0, 3], 2000, "ties under distinct values", np.float64)
    for options in ({"select": WEIGHTED}, {"select": RANDOM, "bins": 5}, {"select": TOP}):
        check(
            cuda, device, abs(x), full_rules(600, 2000, random_ties=True, **options), [0, 1, 2, 3]
        )
