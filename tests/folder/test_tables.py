"""Annotations are written and read in pieces, and come back as they were."""

import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from pandas.testing import assert_frame_equal

import sparseloader as sl
from sparseloader.bench.suites.annotations import write_h5ad
from sparseloader.folder import table_writing, tables
from sparseloader.folder.reading import Folder
from sparseloader.io.describing import describe
from sparseloader.io.readers import anndata_frames, nodes
from sparseloader.store import pieces

anndata = pytest.importorskip("anndata")

N = 11
NUMBERS = np.arange(N)
PLAIN = pd.DataFrame(
    {
        "labels": pd.Categorical.from_codes(NUMBERS % 4 - 1, list("cbaz"), ordered=True),
        "numbered": pd.Categorical(NUMBERS // 5),
        "text": [f"t{i}" for i in NUMBERS],
        "n": NUMBERS.astype(np.int32),
        "nullable": pd.array([1] * (N - 1) + [None], "Int16"),
        "good": NUMBERS > 8,
    },
    pd.Index([f"c{i}" for i in NUMBERS], name="cell"),
)


def objects(*last):
    return pd.Series(["a"] * (N - len(last)) + list(last), PLAIN.index, object)


#: Which encoding these need shows only in a late piece.
LATE = PLAIN.assign(
    gap=objects(np.nan),
    two_gaps=objects(None, "b", "b", "b", np.nan),
    number=objects(3),
    early_number=objects(3, *"b" * (N - 1)),
    times=pd.date_range("2020", periods=N, tz="UTC"),
)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 4)
    monkeypatch.setattr(table_writing, "_MOST_LISTED", 2)
    monkeypatch.setattr(anndata_frames, "_READ_WHOLE", 1)


def ones(n_rows=N):
    return sp.csr_matrix(np.ones((n_rows, 2), np.float32))


def assert_same(found, expected):
    assert_frame_equal(found, expected, check_index_type=True)
    for name in expected.select_dtypes(object):  # None is not NaN
        assert [*map(repr, found[name])] == [*map(repr, expected[name])]


@pytest.mark.parametrize(
    "index",
    [PLAIN.index, pd.RangeIndex(40, 7, -3), pd.MultiIndex.from_frame(PLAIN[["labels", "n"]])],
    ids=["names", "numbers", "levels"],
)
@pytest.mark.parametrize("written_whole", [False, True])
def test_any_rows_come_back(index, written_whole, tmp_path, request, monkeypatch):
    if not written_whole:  # as the first release did, in one long row group
        request.getfixturevalue("short_pieces")
    folder = sl.convert(ones(), tmp_path / "a", obs=(obs := LATE.set_axis(index)))
    assert pq.ParquetFile(folder / "obs.parquet").num_row_groups == (1 if written_whole else 3)
    monkeypatch.setattr(tables, "PIECE_ROWS", 3)
    store = sl.load(folder, device="cpu")
    for rows in ([10, 2, 2, 5], [1, 9], []):
        assert_same(store.take(np.array(rows, int)).obs, obs.take(rows))
    assert_same(store.obs, obs)


def test_only_the_row_groups_of_the_taken_rows_are_read(tmp_path, short_pieces, monkeypatch):
    store = sl.load(sl.convert(ones(), tmp_path / "a", obs=PLAIN), device="cpu")
    groups, read = [], pq.ParquetFile.iter_batches

    def recorded(file, size, numbers, *others, **options):
        groups.extend(numbers * (file.metadata.num_rows == N))
        return read(file, size, numbers, *others, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", recorded)
    assert store.take([9, 1]).obs["n"].tolist() == [9, 1]
    assert groups == [0, 2]


def test_labels_that_grow_with_the_rows_are_not_repeated_in_each_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 1000)
    sizes = []
    for n_rows in (5000, 50_000):
        labels = np.random.default_rng(0).integers(2**60, size=n_rows).astype(str)
        obs = {"barcode": pd.Categorical(labels)}
        folder = sl.convert(ones(n_rows), tmp_path / str(n_rows), obs=obs)
        sizes.append((folder / "obs.parquet").stat().st_size)
    assert sizes[1] < 11 * sizes[0]


@pytest.mark.parametrize("kind", ["h5ad", "gzip", "zarr"])
@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_an_anndata_file_is_streamed(kind, tmp_path, short_pieces):
    adata, path = anndata.AnnData(ones(), PLAIN.copy()), tmp_path / "a"
    if kind == "zarr":
        adata.write_zarr(path)
    else:
        adata.write_h5ad(path, compression="gzip" if kind == "gzip" else None)
    assert_same(sl.load(sl.convert(path, tmp_path / "b"), device="cpu").obs, PLAIN)
    chosen = sl.convert(path, tmp_path / "c", where="n in [1, 9, 10]")
    assert_same(sl.load(chosen, device="cpu").obs, PLAIN.iloc[[1, 9, 10]])


def test_a_late_missing_value_of_r_types_the_whole_column(tmp_path, short_pieces):
    anndata.AnnData(ones(), PLAIN[["n"]].copy()).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file["obs/n"][N - 1] = -(2**31)
    found = sl.load(sl.convert(path, tmp_path / "b"), device="cpu").obs["n"]
    assert found.array.equals(pd.array([*range(N - 1), None], "Int32"))


def test_info_reads_no_column(tmp_path, monkeypatch):
    write_h5ad(path := tmp_path / "a.h5ad", 20, 16)
    for name in "ab":
        folder = sl.convert(path, tmp_path / "corpus" / name)
    monkeypatch.setattr(nodes, "decoded", None)
    monkeypatch.setattr(pq, "ParquetFile", None)
    for place in (path, folder, folder.parent):
        (matrix,) = describe(place)["matrices"]
        assert (matrix["obs"][9], matrix["var"]) == ("column_9", ["symbol"])


def test_python_objects_do_not_grow_with_the_rows(tmp_path, monkeypatch):
    """All of `obs` takes over 90 bytes a row of the memory that is traced here."""
    monkeypatch.setattr(pieces, "PIECE_ROWS", 4096)
    jobs = {
        "convert": lambda at: sl.convert(at / "a.h5ad", at / "b"),
        "convert a folder": lambda at: sl.convert(at / "b", at / "c"),
        "verify": lambda at: Folder.open(at / "c").verify(),
        "take": lambda at: sl.load(at / "c", mmap=True).take(slice(0, None, 500)).obs,
        "shard": lambda at: sl.load(at / "c", mmap=True, shard=(0, 8)).obs,
    }
    monkeypatch.setattr("sparseloader.io.arrays.BLOCK_NNZ", 1 << 14)
    monkeypatch.setattr("sparseloader.folder.rows._COPY_BYTES", 1 << 14)
    sizes, peaks = (16, 10_000, 40_000), {name: [] for name in jobs}
    for n_rows in sizes:
        (at := tmp_path / str(n_rows)).mkdir()
        write_h5ad(at / "a.h5ad", n_rows, 16)
        for name, job in jobs.items():
            if n_rows > sizes[0]:  # the first round imports and compiles
                tracemalloc.start()
            job(at)
            peaks[name].append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    slopes = {name: (large - small) / 30_000 for name, (_, small, large) in peaks.items()}
    assert max(slopes.values()) <= 40, slopes


def test_joined_files_hold_their_labels_once(tmp_path):
    for name in "ab":
        anndata.AnnData(ones(), PLAIN.copy()).write_h5ad(tmp_path / name)
    paths = [tmp_path / "a", tmp_path / "b", sl.convert(tmp_path / "a", tmp_path / "c")]
    types = [sl.load(path, device="cpu").obs["labels"].dtype.categories for path in paths]
    assert types[0] is types[1] is types[2]
    joined = sl.load(sl.convert(paths, tmp_path / "d"), device="cpu").obs
    assert_same(joined, sl.load(paths, device="cpu").obs)
    assert_same(joined[PLAIN.columns], pd.concat([PLAIN] * 3))


@pytest.fixture
def corpus(tmp_path):
    for name in "ab":
        sl.convert(ones(), tmp_path / "atlas" / name, obs=PLAIN, packed=True)
    return tmp_path / "atlas"


def test_a_corpus_is_saved_without_keeping_its_obs(corpus, tmp_path):
    store = sl.load(corpus, device="cpu")
    store.save(tmp_path / "saved")
    assert not isinstance(store._obs.reader, pieces.InMemory)
    for folder in (tmp_path / "saved", sl.convert(corpus, tmp_path / "converted")):
        assert Folder.open(folder).layout == "packed"
        assert_same(sl.load(folder, device="cpu").obs, store.obs)


def test_a_corpus_in_memory_keeps_its_obs_when_a_part_is_replaced(corpus):
    store = sl.concat({p.name: sl.load(p, device="cpu") for p in sorted(corpus.iterdir())})
    store = store.take([1, 12])
    store.save(corpus / "a", overwrite=True)
    assert store.obs["part"].tolist() == ["a", "b"]


def test_a_corpus_is_not_converted_into_itself(corpus):
    with pytest.raises(FileExistsError, match="a corpus, whose rows it would hold a second time"):
        sl.convert(corpus, corpus / "all")
    sl.convert(corpus / "a", corpus / "c")
    assert sorted(path.name for path in corpus.iterdir()) == ["a", "b", "c"]
