"""Layouts joined, with their rows and columns chosen lazily, against dense numpy."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.store.layouts.column_map import ColumnMap


def random_map(rng, n_stored, kind):
    """A map, and the matrix that does the same."""
    n_columns = int(rng.integers(1, 12))
    if kind == "adding":
        targets = rng.integers(-1, n_columns, n_stored)
        return ColumnMap.adding(targets, n_columns), targets[:, None] == np.arange(n_columns)
    columns = rng.integers(-1, n_stored, n_columns)
    return ColumnMap.selecting(columns, n_stored), np.arange(n_stored)[:, None] == columns


def dense_of(matrix):
    out = torch.empty(matrix.shape, dtype=torch.float32, device=matrix.device)
    matrix.write_dense(np.arange(matrix.shape[0]), out)
    return out.cpu().numpy()


@pytest.mark.parametrize("tier", ["plain", "packed", "disk"])
def test_any_chain_of_maps_and_row_choices(tier, device, tmp_path):
    rng = np.random.default_rng(0)
    whole = rng.integers(0, 250, (30, 9)) * (rng.random((30, 9)) < 0.5)
    source = sl.convert(whole, tmp_path / "s", packed=True) if tier == "disk" else whole
    store = sl.load(source, device=device, packed=tier != "plain", mmap=tier == "disk")
    for _ in range(25):
        matrix, expected = store._matrix, whole
        for kind in rng.choice(["adding", "selecting", "rows"], 3):
            if kind == "rows":
                rows = rng.integers(0, len(expected), 20)
                matrix, expected = matrix.choose_rows(rows), expected[rows]
            else:
                columns, same = random_map(rng, expected.shape[1], kind)
                matrix, expected = matrix.map_columns(columns), expected @ same
        np.testing.assert_array_equal(dense_of(matrix), expected)
        assert matrix.nnz == np.count_nonzero(expected)
        np.testing.assert_array_equal(dense_of(matrix.materialize()), expected)
