"""The draw follows scipy's binomial, and is the same on every back end."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy import stats

from sparseloader import kernels
from sparseloader.kernels import cpu
from sparseloader.kernels.draws import threshold
from tests.cuda.exercises.thin import check, counts_of_every_size, thinned

SHAPE = (200, 500)


def drawn(count, rate, seed=0):
    x = sp.csr_matrix(np.full(SHAPE, count, np.uint32))
    return thinned(cpu, "cpu", x, None, limits=(rate, rate), seed=seed).toarray().astype(np.int64)


def p_value(sample, distribution):
    """Pearson's test, in up to 60 bins whose outermost hold the far tails."""
    shares = np.concatenate([[2e-4, 2e-3], np.linspace(0.02, 0.98, 55), [1 - 2e-3, 1 - 2e-4]])
    edges = np.unique(distribution.ppf(shares))
    edges = edges[distribution.sf(edges) > 1e-4]
    expected = np.diff(distribution.cdf(edges), prepend=0, append=1) * sample.size
    seen = np.bincount(np.searchsorted(edges, sample.ravel()), minlength=len(expected))
    return stats.chisquare(seen, expected).pvalue


@pytest.mark.parametrize(
    ("count", "rate"),
    [
        *[(n, p) for n in (1, 2, 9, 31) for p in (0.03, 0.5, 0.8)],  # the table
        *[(32, 0.5), (59, 0.5), (100, 0.9), (10**4, 1e-4), (2**32 - 1, 2**-28)],  # inversion
        *[(60, 0.5), (101, 0.7), (5000, 0.2), (10**6, 4e-5), (10**7, 0.5), (2**32 - 1, 0.37)],
    ],
)
def test_a_count_becomes_binomial(count, rate):
    exact = threshold(rate) / 2**32
    assert p_value(drawn(count, rate), stats.binom(count, exact)) > 1e-3


def test_a_rate_that_is_slightly_off_is_noticed():
    assert p_value(drawn(5000, 0.2002), stats.binom(5000, 0.2)) < 1e-6


@pytest.mark.parametrize("count", [1, 40, 1000])
def test_entries_are_independent(count):
    sample, other = (drawn(count, 0.4, seed) - 0.4 * count for seed in (0, 1))
    pairs = [(sample[1:], sample[:-1]), (sample[:, 1:], sample[:, :-1]), (sample, other)]
    for one, another in pairs:
        assert stats.pearsonr(one.ravel(), another.ravel()).pvalue > 1e-3
    for axis, size in enumerate(SHAPE):  # sums vary as much as independent draws make them
        squares = (sample.sum(axis) ** 2).sum() / (size * count * 0.4 * 0.6)
        assert 1e-3 < stats.chi2(SHAPE[1 - axis]).cdf(squares) < 1 - 1e-3


def test_a_range_gives_each_row_a_uniform_rate():
    x = sp.csr_matrix(np.full((5000, 2), 2**32 - 1, np.uint32))
    rates = thinned(cpu, "cpu", x, None, limits=(0.2, 0.9)).toarray() / 2**32
    np.testing.assert_allclose(rates[:, 0], rates[:, 1], atol=1e-4)
    assert stats.kstest(rates[:, 0], stats.uniform(0.2, 0.7).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("n_columns", "dtype"), [(3, np.uint8), (700, np.uint16), (9000, np.int32), (66_000, np.uint32)]
)
def test_back_ends_draw_the_same(device, n_columns, dtype):
    x, backend = counts_of_every_size(n_columns, dtype), kernels.backend_for(device)
    rates = [*map(threshold, (0.5, 0, 1, 0.999, 0.2, 1e-7)), 2**31 + 1]
    check(backend, device, x, [2, 0, 5, 4, 1, 5, 3], rates=rates, absent=[6])
    check(backend, device, x, None, limits=(0, 1), rest=True)


def test_the_rest_adds_up_and_no_zero_is_stored(device, backend):
    x = counts_of_every_size(300, np.uint32)
    kept, rest = (thinned(backend, device, x, None, limits=(0, 1), rest=r) for r in (False, True))
    assert kept.data.all()
    assert rest.data.all()
    np.testing.assert_array_equal(kept.toarray().astype(np.int64) + rest.toarray(), x.toarray())


@pytest.mark.parametrize("rows", [[], [1, 1]])
def test_rows_with_no_entries(device, backend, rows):
    x = counts_of_every_size(5, np.uint8)
    made = thinned(backend, device, x, np.array(rows, np.int64), limits=(0.5, 0.5))
    assert made.indptr.tolist() == [0] * (len(rows) + 1)
