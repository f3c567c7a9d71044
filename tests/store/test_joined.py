"""Layouts joined, with their rows and columns chosen lazily, against dense numpy."""

import os
import pickle
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import sparseloader as sl
from sparseloader.store import exports
from sparseloader.store.layouts.column_map import ColumnMap
from sparseloader.store.layouts.combining import join
from sparseloader.store.matrix import Matrix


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


def matrix_of(matrix):
    return exports.to_scipy(matrix.to(torch.device("cpu"))).toarray()


@pytest.mark.parametrize("tier", ["plain", "packed", "disk"])
def test_any_chain_of_maps_and_row_choices(tier, device, tmp_path):
    rng = np.random.default_rng(0)
    whole = rng.random((30, 9), np.float32) * (rng.random((30, 9)) < 0.5)  # sums keep this type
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
        np.testing.assert_allclose(dense_of(matrix), expected, 1e-6)
        assert matrix.nnz == np.count_nonzero(expected)
        np.testing.assert_allclose(matrix_of(matrix), expected, 1e-6)


def test_chosen_rows_of_several_layouts_are_joined(device):
    whole = np.random.default_rng(0).random((12, 5), np.float32)
    matrix = sl.load(whole, device=device)._matrix
    choices = [np.array([7, 2, 2]), None, np.zeros(0, np.int64), np.array([11])]
    layouts = [(matrix if rows is None else matrix.choose_rows(rows)).layout for rows in choices]
    joined = Matrix(join(layouts))
    assert list(joined.layout.leaves) == [matrix.layout] * 4
    np.testing.assert_array_equal(dense_of(joined), whole[[7, 2, 2, *range(12), 11]])


def test_sums_of_counts_get_a_type_that_holds_them(device):
    matrix = sl.load(np.array([[200, 200, 1]]), device=device)._matrix
    summed = matrix.map_columns(ColumnMap.adding(np.array([1, 1, 0]), 2))
    assert matrix_of(summed).tolist() == [[1, 400]]


def test_sums_that_may_pass_64_bits_are_refused():
    columns = ColumnMap.adding(np.array([0, 0]), 1)
    sl.load(np.array([[2**62 - 1, 1]]), device="cpu")._matrix.map_columns(columns)
    with pytest.raises(sl.FormatError, match="64 bits"):
        sl.load(np.array([[2**62 + 1] * 2]), device="cpu")._matrix.map_columns(columns)


@pytest.mark.filterwarnings("error")
def test_small_sums_on_disk_raise_no_warning_of_rounding(tmp_path):
    path = sl.convert(np.array([[1, 2, 3]]), tmp_path / "s", var={"symbol": [*"aab"]})
    summed = sl.load(path, device="cpu", mmap=True, var_key="symbol", duplicates="sum")
    summed._matrix.check_output(torch.bfloat16)
    large = sl.load(sl.convert(np.array([[257, 1]]), tmp_path / "l"), device="cpu", mmap=True)
    with pytest.warns(UserWarning, match="only up to 256"):
        sl.concat([large, large])._matrix.check_output(torch.bfloat16)


def test_a_corpus_on_disk_keeps_a_byte_a_row(tmp_path):
    part = sl.load(sl.convert(np.ones((50_000, 2)), tmp_path / "part"), device="cpu", mmap=True)
    sl.concat([part] * 2).take([0, 99_999])
    tracemalloc.start()
    try:
        atlas = sl.concat([part] * 40)
        opened = tracemalloc.get_traced_memory()[1]
        assert sum(1 for _ in atlas._matrix.spans(None, 100_000)) == 40
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert opened < 0.1 * len(atlas)
    assert kept < 1.1 * len(atlas)
    assert peak < 3 * len(atlas)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="it counts open files")
def test_hundreds_of_parts_go_to_another_process_in_a_few_files_and_are_kept_once():
    whole = np.random.default_rng(0).random((40_000, 4), np.float32)
    stores = [sl.load(whole, device="cpu", packed=packed) for packed in (False, True)]
    choices = [np.arange(40_000), *(np.arange(n, n + n % 4) for n in range(300))]
    parts = [stores[n % 2]._matrix.layout.take(rows) for n, rows in enumerate(choices)]
    atlas, expected = Matrix(join(parts)), whole[np.concatenate(choices)]
    views = [atlas, atlas.select_columns(np.array([2, 0]), copy=False)]
    np.testing.assert_array_equal(dense_of(atlas), expected)

    n_files, old = len(os.listdir("/dev/fd")), StorageWeakRef(parts[0].csr.data.untyped_storage())
    sent = ForkingPickler.dumps(views)
    assert len(os.listdir("/dev/fd")) < n_files + 64
    assert old.expired()
    received, chosen = pickle.loads(sent)
    np.testing.assert_array_equal(dense_of(chosen), expected[:, [2, 0]])
    for matrix in (received, atlas, pickle.loads(pickle.dumps(atlas))):
        np.testing.assert_array_equal(dense_of(matrix), expected)
