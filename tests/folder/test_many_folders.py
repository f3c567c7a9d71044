"""Many folders on disk at once: few descriptors, few bytes a row, and still no wrong row."""

import gc
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import sparseloader as sl
from sparseloader.folder import descriptors, files, row_index
from sparseloader.folder.reading import Folder
from tests.folder.damage import without_row_checksums
from tests.matrices import counts

resource = pytest.importorskip("resource")

X = counts(60, 37, 0.4, high=300)


@pytest.fixture(params=["plain", "packed", "old"])
def write(request):
    def write(matrix, out):
        folder = sl.convert(matrix, out, packed=request.param == "packed", overwrite=True)
        return without_row_checksums(folder) if request.param == "old" else folder

    return write


@pytest.fixture
def none_to_spare(monkeypatch):
    monkeypatch.setattr(files, "held_open", lambda path: None)


def n_open():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def test_more_parts_than_the_limit_on_open_files(tmp_path):
    first = sl.convert(X[:4], tmp_path / "atlas" / "0")
    before, limits = n_open(), resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * before + 60
    for part in range(1, limit):
        shutil.copytree(first, first.with_name(str(part)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        store = sl.load(tmp_path / "atlas", device="cpu", mmap=True)
        batches = list(sl.SparseLoader(store, 50, shuffle=True))
        assert before < n_open() <= before + limit // 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(row for b in batches for row in b["index"].tolist()) == list(range(4 * limit))
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], X[batch["index"].numpy() % 4].toarray())
    del store
    assert n_open() <= before
    assert len(descriptors._held) <= before


@pytest.mark.usefixtures("none_to_spare")
def test_a_folder_that_is_not_held_open_is_right_or_an_error(write, tmp_path):
    other = X.copy()
    other.data = other.data[::-1].copy()
    folder, before = write(X, tmp_path / "a"), n_open()
    store = sl.load(folder, device="cpu", mmap=True)
    np.testing.assert_array_equal(store[[5, 50, 7]], X[[5, 50, 7]].toarray())
    assert n_open() <= before
    for change in (lambda: write(other, folder), lambda: shutil.rmtree(folder)):
        change()
        for rows in ([7], [5, 50]):
            with pytest.raises(sl.FormatError, match="load it again"):
                store[rows]
    write(X, folder)  # other files, with the same bytes
    np.testing.assert_array_equal(store[:], X.toarray())


@pytest.mark.usefixtures("none_to_spare")
def test_another_folder_is_noticed_even_if_its_row_checksums_are_the_same(tmp_path):
    # The values are words 2 to 4 of a row, and 5 * 1 + 7 * -2 + 9 * 1 is 0.
    first, second = (np.array([row]) << 16 for row in ([2, 3, 2], [3, 1, 3]))
    folder = sl.convert(first, tmp_path / "a")
    store, sums = sl.load(folder, mmap=True), np.load(folder / "rows.checksums.npy")
    sl.convert(second, folder, overwrite=True)
    assert np.load(folder / "rows.checksums.npy") == sums
    with pytest.raises(sl.FormatError, match="load it again"):
        store[0]


def test_a_lazy_folder_that_is_replaced_before_its_first_read(write, tmp_path):
    folder = write(X, tmp_path / "a")
    used, unused = (Folder.open(folder).on_disk(lazy=True) for _ in range(2))
    used.take(np.array([0]))
    write(X[::-1], folder)
    np.testing.assert_array_equal(used.read(slice(0, 60)).data, X.data)
    with pytest.raises(sl.FormatError, match="load it again"):
        unused.read(slice(0, 60))


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("offset_type", [np.uint32, np.int64])
def test_any_subset_of_rows(write, tmp_path, monkeypatch, offset_type):
    monkeypatch.setattr(row_index, "_offset_type", lambda end: offset_type)
    folder = Folder.open(write(X, tmp_path / "a"))
    for rows in (None, [], [59], range(60), range(0, 60, 7), [40, 3, 3, 59, 15, 16]):
        subset = None if rows is None else np.array(rows, np.int64)
        expected = X if subset is None else X[subset]
        layout = pickle.loads(pickle.dumps(folder.on_disk(subset=subset, lazy=True)))
        loaded = layout.in_memory(layout.device)
        assert (layout.n_rows, layout.nnz) == (expected.shape[0], expected.nnz)
        assert layout.nbytes == loaded.nbytes
        assert layout.offsets.dtype == layout.lengths(np.arange(0)).dtype == np.int64
        np.testing.assert_array_equal(layout.offsets, expected.indptr)
        for csr in (one.read(slice(0, layout.n_rows)) for one in (layout, loaded)):
            np.testing.assert_array_equal(csr.indices, expected.indices)
            np.testing.assert_array_equal(csr.data, expected.data)


def test_offsets_widen_only_past_32_bits():
    assert [row_index._offset_type(n) for n in (2**32 - 1, 2**32)] == [np.uint32, np.int64]


def test_the_memory_for_each_row(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 1 << 14)
    n = 200_000
    matrix = sp.csr_matrix((np.ones(n), np.zeros(n, int), np.arange(n + 1)), (n, 3))
    folder, eighth = Folder.open(sl.convert(matrix, tmp_path / "a")), np.arange(0, n, 8)
    for options, most in (({"lazy": True}, 0.1), ({}, 12.5), ({"subset": eighth}, 3)):
        tracemalloc.start()
        try:
            assert folder.on_disk(**options).nbytes
            assert tracemalloc.get_traced_memory()[1] < most * n
        finally:
            tracemalloc.stop()
