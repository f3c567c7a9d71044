"""The hash behind every draw: its pinned bits, and that it behaves as independent uniforms."""

import numpy as np
import pytest
import torch
from scipy import stats

from sparseloader.kernels import draws


def grid(seed=0, epoch=0, purpose=draws.SELECT):
    keys = draws.row_key(draws.epoch_key(seed, epoch), torch.arange(300)[:, None], purpose)
    return draws.draw(keys, torch.arange(400)).numpy()


def test_it_is_splitmix64_and_lowbias32():
    def mix(x):
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            x = (x ^ x >> shift) * factor % 2**32
        return x ^ x >> 16

    # The generator's well-known first output from the state 0.
    assert int(draws.row_key(0, torch.tensor(0), 1)) % 2**64 == 0xE220A8397B1DCDAF
    for row, counter in ((0, 0), (5, 2**31 - 1), (2**50, 77)):
        key = draws.row_key(draws.epoch_key(-3, 9), torch.tensor(row), draws.HIDE)
        high, low = divmod(int(key) % 2**64, 2**32)
        assert draws.draw(key, torch.tensor(counter)) == mix((mix(counter ^ low) + high) % 2**32)


@pytest.mark.parametrize("shift", [0, 28])
def test_neighbouring_draws_are_independent_and_uniform(shift):
    base = grid()
    others = [grid(seed=1), grid(epoch=1), grid(purpose=draws.BIN)]
    for other in (*others, np.roll(base, 1, 0), np.roll(base, 1, 1)):
        pairs = (base >> shift & 15) * 16 + (other >> shift & 15)
        assert stats.chisquare(np.bincount(pairs.ravel(), minlength=256)).pvalue > 1e-4
