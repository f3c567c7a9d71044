"""The order alone: no store, batch or rank is involved."""

from collections import Counter
from itertools import pairwise
from math import factorial

import numpy as np
import pytest
from scipy import stats

from sparseloader.loader.samplers import Order
from sparseloader.loader.samplers.shuffled import MIXED_BLOCKS, derive_key, uniform

RARE = 1e-4  # the least p-value that passes; every draw is seeded


def epoch_of(order, epoch=0):
    return order.sampler().rows(np.arange(order.length), epoch)


@pytest.mark.parametrize("block_size", [1, 2, 7, 64])
@pytest.mark.parametrize("n", [1, 2, 3, 63, 255, 256, 257, 1023, 1024, 4097, 40_001])
def test_an_epoch_is_a_permutation(n, block_size):
    order = Order(n, True, 5, block_size=block_size)
    for epoch in (0, 1):
        np.testing.assert_array_equal(np.sort(epoch_of(order, epoch)), np.arange(n))


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 3}, {"weights": np.arange(5000.0)}], ids=lambda o: "".join(o)
)
def test_a_row_depends_only_on_its_position(options):
    order = Order(5000, True, 1, **options)
    some = np.flatnonzero(np.random.default_rng(0).random(5000) < 0.1)
    np.testing.assert_array_equal(order.sampler().rows(some, 2), epoch_of(order, 2)[some])


# Checkpoints depend on these. Changing one needs a new state version.
@pytest.mark.parametrize(
    ("order", "epoch", "start", "expected"),
    [
        (Order(10, True, 0), 0, 0, [2, 3, 1, 9, 7, 8, 6, 0, 5, 4]),
        (Order(10, True, 0), 1, 0, [5, 0, 2, 4, 1, 8, 6, 9, 3, 7]),
        (Order(100_000, True, 7), 3, 50000, [5559, 59760, 89859, 18911, 59664]),
        (Order(2**33 + 1, True, 0), 0, 4294967296, [5100665755, 8211756391, 5842042277]),
        (Order(100_000, True, 7, block_size=64), 3, 0, [55371, 45597, 7255, 38722, 94248]),
        (Order(100_000, True, 7, block_size=64), 3, 99996, [79850, 25053, 40128, 17956]),
        (Order(8, False, 2, weights=np.arange(8.0)), 1, 0, [5, 6, 7, 3, 5, 5, 7, 5]),
        (Order(10, True, "0/1"), 0, 0, [0, 2, 5, 8, 1, 7, 6, 9, 4, 3]),
    ],
)
def test_pinned_orders(order, epoch, start, expected):
    assert order.sampler().rows(start + np.arange(len(expected)), epoch).tolist() == expected


@pytest.mark.parametrize("n", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["epoch", "seed"])
def test_every_permutation_of_a_few_rows_is_equally_likely(n, varied):
    keys = ((0, k) if varied == "epoch" else (k, 0) for k in range(3000))
    seen = Counter(tuple(epoch_of(Order(n, True, seed), epoch)) for seed, epoch in keys)
    assert len(seen) == factorial(n)
    assert stats.chisquare(list(seen.values())).pvalue > RARE


@pytest.mark.parametrize("n", [17, 256, 300])
def test_rows_and_neighbours_are_uniform(n):
    epochs = np.stack([epoch_of(Order(n, True, 0), epoch) for epoch in range(3000)])
    for position in (0, 1, n // 2, n - 1):
        assert stats.chisquare(np.bincount(epochs[:, position], minlength=n)).pvalue > RARE
    gaps = np.diff(epochs, axis=1).ravel() % n
    assert stats.chisquare(np.bincount(gaps, minlength=n)[1:]).pvalue > RARE


def test_nearby_seeds_and_epochs_are_unrelated():
    keys = [(0, 0), (0, 1), (1, 0), (1, 1), (-1, 2), (2**70, 0)]
    orders = [np.arange(20_000), *(epoch_of(Order(20_000, True, s), e) for s, e in keys)]
    assert np.abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 0.03


def test_billions_of_rows_need_no_table():
    n = 5_000_000_000
    rows = Order(n, True, 0).sampler().rows(np.arange(n - 50_000, n), 0)
    assert len(np.unique(rows)) == len(rows)
    assert stats.kstest(rows / n, "uniform").pvalue > RARE


def test_weights_set_each_rows_frequency():
    weights = np.tile([0, 1, 3, 0, 6, 0], 10_000) * 1e305  # their sum overflows
    seen = np.bincount(epoch_of(Order(60_000, False, 0, weights=weights)) % 6, minlength=6)
    assert not seen[[0, 3, 5]].any()
    assert stats.chisquare(seen[[1, 2, 4]], [6000, 18_000, 36_000]).pvalue > RARE


@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 1000, 65_537])
@pytest.mark.parametrize("kind", ["even", "skewed", "mostly zero", "first", "last"])
def test_a_weighted_draw_is_that_of_a_search_through_all_the_sums(n, kind):
    rng, numbers = np.random.default_rng(n), np.arange(n)
    weights = {
        "even": np.ones(n),
        "skewed": np.exp(rng.normal(0, 12, n)),
        "mostly zero": (rng.random(n) < 0.01) + (numbers == n // 2),
        "first": numbers == 0,
        "last": numbers == n - 1,
    }[kind].astype(np.float64)
    units, sums = np.arange(20_000), np.cumsum(weights / weights.max())
    expected = np.searchsorted(sums, uniform(units, derive_key(3, 1)) * sums[-1], side="right")
    sampler = Order(n, False, 3, weights=weights).sampler()
    np.testing.assert_array_equal(sampler.rows(units, 1), expected)


def test_blocks_are_read_whole_and_mixed_in_each_batch():
    size, n = 16, 40_000
    order = Order(n, True, 0, block_size=size)
    borders = []
    for epoch in range(4):
        rows = epoch_of(order, epoch)
        group = np.sort(rows[: size * MIXED_BLOCKS])
        starts = group[1:][np.diff(group) > 1]
        assert MIXED_BLOCKS // 2 < len(starts) <= MIXED_BLOCKS
        borders.append(stats.mode(starts % size).mode)
        # In a file sorted by 10 labels, a batch of 128 still has nearly all of them.
        labels = rows[: n // 128 * 128].reshape(-1, 128) * 10 // n
        assert min(len(set(batch)) for batch in labels) >= 9
    assert any(a != b for a, b in pairwise(borders))
