"""The token kernels of every back end against the definition, draw for draw."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from sparseloader.kernels.draws import threshold
from sparseloader.kernels.tokens import (
    BETWEEN,
    FIRST,
    LEFT,
    MAX_BINS,
    RANDOM,
    RIGHT,
    TOP,
    WEIGHTED,
    TokenRules,
)
from sparseloader.store.window import ABSENT
from tests.kernels.token_reference import bin_limits, check

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0, 3e38, -3e38]
VALUES = {
    "counts": lambda rng, n: rng.geometric(0.4, n),
    "ties under distinct values": lambda rng, n: np.where(
        rng.random(n) < 0.3, 3 + rng.random(n), rng.choice([-2.0, 0.0, 1.0, 2.0], n)
    ),
    "ties over distinct values": lambda rng, n: np.minimum(3 * rng.random(n), 1),
    "equal": lambda rng, n: np.full(n, 2.5),
    "signed": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-20, 20, n),
    "close": lambda rng, n: 1 + rng.integers(0, 50, n) * 2.0 ** rng.choice([-52, -23], n),
    "close, with outliers": lambda rng, n: np.where(
        rng.random(n) < 0.02, rng.choice([-1e30, 1e30], n), 1 + rng.integers(0, 500, n) * 2.0**-23
    ),
    "special": lambda rng, n: rng.choice(SPECIAL, n),
}


def ragged(lengths, n_columns, kind, dtype):
    rng = np.random.default_rng(0)
    indices = [np.sort(rng.choice(n_columns, n, replace=False)) for n in lengths]
    data = VALUES[kind](rng, sum(lengths)).astype(dtype)
    indptr = np.cumsum([0, *lengths])
    return sp.csr_matrix((data, np.concatenate(indices), indptr), (len(lengths), n_columns))


def full_rules(length, n_columns, **options):
    """With a vocabulary that has gaps, special tokens and masking."""
    rng = np.random.default_rng(1)
    ids = np.where(rng.random(n_columns) < 0.1, -1, 2**35 + rng.permutation(n_columns))
    special = torch.tensor([5, 6, 7])
    return TokenRules(
        length, torch.from_numpy(ids), special, 2, 1, -9, True, hide=threshold(0.3), **options
    )


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize(("dtype", "n_columns"), [(np.float32, 65_536), (np.float64, 70_001)])
def test_ranking_is_a_stable_argsort(backend, device, kind, dtype, n_columns):
    x = ragged([0, 1, 2, 7, 63, 64, 65, 255, 256, 0, 3001, 9000, 17, 0], n_columns, kind, dtype)
    for length in (1, 7, 4500):
        check(backend, device, x, TokenRules(length))


@pytest.mark.parametrize("kind", ["counts", "ties under distinct values", "signed", "special"])
@pytest.mark.parametrize(
    "options",
    [{"select": TOP}, {"select": TOP, "random_ties": True}, {"select": FIRST}, {"select": RANDOM}],
    ids=["top", "random ties", "first", "random"],
)
def test_selections_with_and_without_bins(backend, device, kind, options):
    x = ragged([0, 1, 2, 36, 37, 38, 45, 64, 300, 5200], 65_536, kind, np.float32)
    for length, bins, rule in ((40, 0, LEFT), (4, 2, LEFT), (40, 51, BETWEEN), (4400, 7, RIGHT)):
        check(
            backend, device, x, full_rules(length, x.shape[1], bins=bins, bin_rule=rule, **options)
        )


@pytest.mark.parametrize("bins", [0, 9])
def test_weighted_draws(backend, device, bins):
    x = ragged([0, 1, 2, 37, 1024, 1025, 3500], 70_001, "ties over distinct values", np.float64)
    for scale, length in ((1e-300, 4), (1, 40), (1e300, 5000)):
        check(
            backend, device, x * scale, full_rules(length, x.shape[1], select=WEIGHTED, bins=bins)
        )


@pytest.mark.parametrize("rule", [LEFT, RIGHT, BETWEEN])
@pytest.mark.parametrize("bins", [2, 3, 4, 51, MAX_BINS])
def test_bins_of_every_short_row(backend, device, bins, rule):
    x = ragged([*range(14), 50, 99, 1500], 70_001, "counts", np.float64)
    check(backend, device, x, TokenRules(1500, select=FIRST, bins=bins, bin_rule=rule))


def test_the_ranks_count_numpys_quantiles():
    rng = np.random.default_rng(0)
    for n in range(1, 120):
        values = rng.geometric(0.3, n).astype(float)
        edges = np.quantile(values, np.linspace(0, 1, 17))  # sixteenths are exact
        left, right = bin_limits(values, 18)
        np.testing.assert_array_equal(left, np.searchsorted(edges, values, "left"))
        np.testing.assert_array_equal(right, np.searchsorted(edges, values, "right"))


@pytest.mark.parametrize("length", [17, 64, 128])
def test_tied_rows_that_fill_the_scratch_space(backend, device, length):
    x = ragged([length] * 20, 200, "counts", np.float32)
    check(backend, device, x, TokenRules(length, random_ties=True, bins=5))


@pytest.mark.parametrize("lengths", [[0, 0], [3, 9]])
def test_absent_and_repeated_rows(backend, device, lengths):
    x = ragged(lengths, 20, "counts", np.float32)
    for hide in (0, 2**32):
        check(backend, device, x, replace(full_rules(8, 20), hide=hide), [ABSENT, 1, 1, 2, 0])
