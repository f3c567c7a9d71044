"""A folder of store folders: its rows on every tier, and which of its entries are parts."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

import sparseloader as sl
from sparseloader.cli.info import verify
from sparseloader.folder import rows
from sparseloader.folder.files import StoredFile
from sparseloader.folder.replacing import staged
from sparseloader.io import placing
from sparseloader.io.describing import describe
from sparseloader.store.shard import Shard

pytest.importorskip("anndata")
from tests.io.studies import assert_same, study, together, write_corpus

STUDIES = {
    "lung": study(40, "ABCDEFGH", 1),
    "gut": study(25, "HGFEDCBA", 2, high=300),
    "skin": study(31, "CAEXY", 3),
}
WHERE = "tissue == 'lung' and n_genes > 100"


@pytest.fixture(
    scope="module", params=[(), ("gut",), tuple(STUDIES)], ids=["plain", "mixed", "packed"]
)
def atlas(request, tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("atlas"), STUDIES, request.param)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_corpus(
        tmp_path_factory.mktemp("pair"), {"a": STUDIES["lung"], "b": STUDIES["gut"]}
    )


@pytest.fixture
def pair(original, tmp_path):
    """A corpus to change: "a" has 40 rows and "b" 25."""
    return shutil.copytree(original, tmp_path / "atlas")


@pytest.fixture
def reads(monkeypatch):
    """The bytes that are read of each file, headers aside, by ``part/name``."""
    counted, read_into = {}, StoredFile.read_into

    def counting(file, position, out):
        if position or not file.path.name.endswith(".npy"):
            name = f"{file.path.parent.name}/{file.path.name}"
            counted[name] = counted.get(name, 0) + len(out)
        read_into(file, position, out)

    monkeypatch.setattr(StoredFile, "read_into", counting)
    return counted


def parts_of(path):
    return list(sl.load(path, device="cpu").obs["part"].cat.categories)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("join", ["outer", "inner"])
def test_a_corpus_is_its_parts_in_order_of_name(atlas, device, mmap, join):
    store = sl.load(atlas, device=device, mmap=mmap, join=join)
    assert_same(store, together(STUDIES, join))
    assert list(store.obsm) == ["X_pca"]
    assert ("read from disk" in repr(store)) == mmap


@pytest.mark.parametrize("mmap", [False, True])
def test_rows_and_columns_are_chosen_together(atlas, mmap):
    wanted, whole = ["Y", "A", "absent", "H", "A"], together(STUDIES)
    where = f"{WHERE} or part == 'skin'"
    store = sl.load(atlas, device="cpu", mmap=mmap, columns=wanted, missing="zero", where=where)
    expected = whole.to_df().reindex(columns=wanted, fill_value=0).loc[whole.obs.query(where).index]
    np.testing.assert_array_equal(store[:], expected)
    assert (list(store.obs.index), list(store.var.index)) == (list(expected.index), wanted)
    batches = sl.SparseLoader(pickle.loads(pickle.dumps(store)), 16, shuffle=True, obsm=["X_pca"])
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], expected.iloc[batch["index"]])
        names = expected.index[batch["index"]]
        np.testing.assert_array_equal(batch["X_pca"], whole[names].obsm["X_pca"])


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("where", [None, WHERE])
def test_shards_share_out_the_chosen_rows_evenly(atlas, mmap, where):
    whole = together(STUDIES)
    whole = whole[whole.obs.eval(where or "n_genes >= 0").to_numpy()]
    options = {"device": "cpu", "mmap": mmap, "join": "outer", "where": where}
    shards = [sl.load(atlas, shard=(rank, 3), **options) for rank in range(3)]
    assert np.ptp([len(shard) for shard in shards]) <= 1
    assert sorted(np.concatenate([shard.row_ids for shard in shards])) == [*range(len(whole))]
    for shard in shards:
        assert_same(shard, whole[shard.row_ids])


@pytest.mark.parametrize("packed", [False, True])
def test_either_layout_can_be_asked_for(atlas, packed):
    store = sl.load(atlas, device="cpu", join="outer", packed=packed)
    assert_same(store, together(STUDIES))
    assert ("packed" in repr(store)) == packed


def test_a_corpus_converts_and_saves_to_one_store(atlas, tmp_path):
    whole = together(STUDIES)
    converted = sl.load(
        sl.convert(atlas, tmp_path / "one", join="outer", where=WHERE), device="cpu"
    )
    assert_same(converted, whole[whole.obs.eval(WHERE).to_numpy()])
    on_disk = sl.load(atlas, device="cpu", join="outer", mmap=True)
    assert ("packed" in repr(converted)) == ("packed" in repr(on_disk))
    on_disk.save(tmp_path / "saved")
    assert_same(sl.load(tmp_path / "saved", device="cpu"), whole)


@pytest.mark.parametrize("tier", [{}, {"mmap": True}, {"shard": (1, 2)}])
def test_empty_parts_and_an_empty_choice(pair, tier):
    sl.convert(pair / "b", pair / "0", where="n_genes < 0")
    store = sl.load(pair, device="cpu", **tier)
    assert list(store.obs["part"].cat.categories) == ["0", "a", "b"]
    whole = together({"a": STUDIES["lung"], "b": STUDIES["gut"]})[store.row_ids, [*"HGFEDCBA"]]
    assert_same(store, whole)
    assert_same(sl.load(pair, device="cpu", where="part == '0'", **tier), whole[:0])


def test_parts_with_other_genes_need_a_join(atlas):
    with pytest.raises(sl.FormatError, match=r"skin: its columns differ.*join='outer'"):
        sl.load(atlas)


@pytest.mark.parametrize("tier", [{"mmap": True}, {"shard": (0, 1)}])
def test_a_list_of_folders_and_corpora_is_the_same_on_every_tier(original, tier):
    paths = [str(original / "b"), str(original)]
    copy, store = sl.load(paths, device="cpu"), sl.load(paths, device="cpu", **tier)
    assert copy.obs["source_file"].tolist() == [paths[0]] * 25 + [paths[1]] * 65
    assert copy.obs["part"].tolist()[25:] == ["a"] * 40 + ["b"] * 25
    np.testing.assert_array_equal(copy[25:65], STUDIES["lung"].X.toarray()[:, ::-1])
    np.testing.assert_array_equal(store[:], copy[:])
    pd.testing.assert_frame_equal(store.obs, copy.obs)
    pd.testing.assert_frame_equal(store.var, copy.var)


def test_only_store_folders_stay_on_disk(original, tmp_path):
    STUDIES["lung"].write_h5ad(tmp_path / "lung.h5ad")
    for other in (tmp_path / "lung.h5ad", sl.load(original / "a", device="cpu")):
        with pytest.raises(ValueError, match="read a store folder, a corpus or a list"):
            sl.load([original / "b", other], mmap=True)


def test_a_large_obsm_stays_on_disk_with_the_chosen_rows(original, monkeypatch, reads):
    monkeypatch.setattr(rows, "RESIDENT_OBSM_BYTES", 500)  # more than each part's, less than both
    store = sl.load(original, device="cpu", mmap=True, where="n_genes > 100")
    assert not [name for name in reads if "obsm" in name]
    whole = together({"a": STUDIES["lung"], "b": STUDIES["gut"]})
    expected = whole.obsm["X_pca"][whole.obs["n_genes"] > 100]
    for batch in sl.SparseLoader(store, 16, shuffle=True, obsm=["X_pca"]):
        np.testing.assert_array_equal(batch["X_pca"], expected[batch["index"]])
    np.testing.assert_array_equal(store.obsm["X_pca"], expected)
    twice = sl.concat([store, store]).take([len(store) + 3, 1])
    np.testing.assert_array_equal(twice.obsm["X_pca"], expected[[3, 1]])


def test_opening_parts_with_the_same_genes_reads_only_their_manifests(pair, reads):
    shutil.rmtree(pair / "b")
    shutil.copytree(pair / "a", pair / "c")
    store = sl.load(pair, device="cpu", mmap=True, obsm=[])
    assert (store.shape, reads) == ((80, 8), {})
    assert list(store.var.index) == list("ABCDEFGH")
    assert list(reads) == ["a/var.parquet"]


def test_a_part_without_a_chosen_row_is_not_read(pair):
    for name in ("indptr.npy", "data.npy"):
        damaged = bytearray((pair / "a" / name).read_bytes())
        damaged[-1] ^= 1
        (pair / "a" / name).write_bytes(damaged)
    assert len(sl.load(pair, device="cpu", where="part == 'b'")) == 25
    with pytest.raises(sl.FormatError, match=r"atlas/a: indptr\.npy is damaged"):
        sl.load(pair, device="cpu")


def test_a_shard_reads_no_row_of_another(pair):
    last = 39
    data = bytearray((pair / "a/data.npy").read_bytes())
    data[-1] ^= 1
    (pair / "a/data.npy").write_bytes(data)
    for rank in range(2):
        if last in Shard.of(65, rank, 2, "").row_ids:
            with pytest.raises(sl.FormatError, match="row 39 is damaged"):
                sl.load(pair, device="cpu", shard=(rank, 2))
        else:
            assert len(sl.load(pair, device="cpu", shard=(rank, 2))) in (32, 33)


def test_a_shards_state_is_tied_to_the_chosen_rows(original):
    def loader(where, rank):
        shard = sl.load(original, device="cpu", where=where, shard=(rank, 2))
        return sl.SparseLoader(shard, 4, shuffle=True)

    first, last = "index != 'cell1_0'", "index != 'cell1_1'"
    loader(first, 1).load_state_dict(loader(first, 0).state_dict())
    with pytest.raises(ValueError, match="fingerprint"):
        loader(last, 0).load_state_dict(loader(first, 0).state_dict())


def test_ranks_that_see_different_parts_are_stopped(pair, monkeypatch):
    sent = []
    monkeypatch.setattr(placing, "process_group", lambda: (0, 2))
    monkeypatch.setattr(Shard, "collect", lambda _, item: [sent.append(item) or item, sent[0]])
    assert len(sl.load(pair, device="cpu", shard=True)) == 33
    earlier = iter([sent[0], (("a", 40), ("b", 25))])
    monkeypatch.setattr(Shard, "collect", lambda _, item: [item, next(earlier)])
    shutil.copytree(pair / "a", pair / "new")
    with pytest.raises(sl.FormatError, match="only some of them see 'new'"):
        sl.load(pair, device="cpu", shard=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
def test_more_parts_than_open_files(pair):
    import resource

    shutil.rmtree(pair / "b")
    for number in range(149):
        shutil.copytree(pair / "a", pair / f"copy{number}", copy_function=os.link)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        found = sl.load(pair, device="cpu", mmap=True)[:]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(found, np.tile(STUDIES["lung"].X.toarray(), (150, 1)))


def test_a_new_part_leaves_a_reader_as_it_was(pair):
    store = sl.load(pair, device="cpu", mmap=True)
    sl.convert(STUDIES["lung"], pair / "0", obsm=["X_pca"])
    assert_same(store, together({"a": STUDIES["lung"], "b": STUDIES["gut"]}))
    assert parts_of(pair) == ["0", "a", "b"]


@pytest.mark.parametrize(("name", "fate"), [("c", "left out"), ("b", "read as it was before")])
def test_a_conversion_under_way_is_named_and_not_disturbed(pair, name, fate):
    with staged(pair / name, True, []) as (folder, _):
        shutil.copytree(pair / "a", folder, dirs_exist_ok=True)
        with pytest.warns(UserWarning, match=f"under way, or was killed: '{name}' is {fate}"):
            assert len(sl.load(pair, device="cpu")) == 65
    assert len(sl.load(pair, device="cpu")) == {"c": 105, "b": 80}[name]


def test_converting_again_clears_what_a_killed_conversion_left(tmp_path):
    (tmp_path / "atlas/.a.partial-0123456789abcdef/store").mkdir(parents=True)
    with pytest.raises(sl.FormatError, match="no whole part: 'a' is being converted"):
        sl.load(tmp_path / "atlas")
    sl.convert(STUDIES["lung"], tmp_path / "atlas/a")
    assert parts_of(tmp_path / "atlas") == ["a"]


def test_a_part_that_was_set_aside_by_a_killed_overwrite_is_still_read(pair):
    shutil.copytree(pair / "b", pair / ".b.previous")
    (pair / "a").rename(pair / ".a.previous")
    assert sl.load(pair, device="cpu").obs["part"].tolist() == ["a"] * 40 + ["b"] * 25


def test_notes_and_litter_are_passed_over(pair):
    for name in (".git", ".ipynb_checkpoints", "lost+found", "__MACOSX"):
        (pair / name).mkdir()
    for name in ("README.md", ".DS_Store", "a.h5ad", "studies.csv"):
        (pair / name).write_text("notes")
    (pair / "manifest.json").write_text(json.dumps({"studies": ["a", "b"]}))
    assert parts_of(pair) == ["a", "b"]


@pytest.mark.parametrize("name", ["new.h5ad", "matrix.mtx.gz"])
def test_a_matrix_file_is_not_left_out_in_silence(pair, name):
    (pair / name).write_text("counts")
    with pytest.warns(UserWarning, match=f"'{name}' is left out, since only store folders"):
        assert parts_of(pair) == ["a", "b"]


def test_nor_is_a_hidden_store(pair):
    (pair / "b").rename(pair / ".b")
    with pytest.warns(UserWarning, match=r"'\.b' is left out"):
        assert parts_of(pair) == ["a"]


def write_tenx(folder, n_cells):
    folder.mkdir(exist_ok=True)
    scipy.io.mmwrite(folder / "matrix.mtx", STUDIES["lung"].X[:n_cells].T)
    (folder / "barcodes.tsv").write_text("".join(f"cell{row}\n" for row in range(n_cells)))
    (folder / "genes.tsv").write_text("".join(f"{gene}\t{gene}\n" for gene in "ABCDEFGH"))
    return folder


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda at: (at / "c").mkdir(), "c: it is in a corpus, but is not a store folder"),
        (lambda at: write_tenx(at / "c", 9), "c: it is in a corpus.*'matrix.mtx'"),
        (lambda at: (at / "b/manifest.json").unlink(), "b: it has no manifest.*being copied"),
        (lambda at: (at / "b/data.npy").unlink(), "b: data.npy is missing.*being copied"),
        (lambda at: os.truncate(at / "b/obs.parquet", 9), "b: obs.parquet is truncated"),
        (lambda at: shutil.copytree(at / "a", at / "c/d"), "c: it is a corpus itself"),
        (lambda at: (at / "c").symlink_to("gone"), "c: it is a link to gone"),
        (lambda at: (at / "latest").symlink_to("b"), "'b' and 'latest' are the same folder"),
        (lambda at: (at / "loop").symlink_to("."), "loop: it is a corpus itself"),
    ],
)
def test_any_other_subfolder_is_an_error(pair, spoil, message):
    spoil(pair)
    with pytest.raises(sl.FormatError, match=message):
        sl.load(pair, mmap=True)


def test_links_to_stores_make_a_corpus(original, tmp_path):
    (tmp_path / "only").symlink_to(original / "b")
    assert_same(sl.load(tmp_path, device="cpu"), together({"only": STUDIES["gut"]}))


def test_a_tenx_folder_with_stores_in_it_stays_a_tenx_folder(pair, tmp_path):
    sample = write_tenx(tmp_path / "sample", 9)
    sl.convert(sample, sample / "store")
    assert "part" not in sl.load(sample, device="cpu").obs
    with pytest.warns(UserWarning, match="read as a 10x folder.*left out: 'a', 'b'"):
        assert len(sl.load(write_tenx(pair, 9), device="cpu")) == 9


def test_a_corpus_is_not_converted_into_itself(pair):
    for out in ("whole", "a"):
        with pytest.raises(FileExistsError):
            sl.convert(pair, pair / out, overwrite=True)
    assert len(sl.load(pair, device="cpu")) == 65


@pytest.fixture
def url(original):
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.put(str(original), "/bucket/atlas", recursive=True)
    yield "memory://bucket/atlas"
    system.rm("/bucket", recursive=True)


def test_a_corpus_at_a_url(url, tmp_path):
    whole = together({"a": STUDIES["lung"], "b": STUDIES["gut"]})
    assert_same(sl.load(url, device="cpu"), whole)
    shard = sl.load(url, device="cpu", shard=(1, 2), where=WHERE)
    assert_same(shard, whole[whole.obs.eval(WHERE).to_numpy()][shard.row_ids])
    assert_same(sl.load(sl.convert(f"{url}/b", tmp_path / "b"), device="cpu"), STUDIES["gut"])


def test_what_a_url_cannot_be(url, original):
    with pytest.raises(ValueError, match="mmap=True reads from a disk"):
        sl.load(url, mmap=True)
    with pytest.raises(sl.FormatError, match=r"it is a file\. Download it first"):
        sl.load(f"{url}/a/data.npy")
    with pytest.raises(FileNotFoundError, match="memory://bucket/atlas/c"):
        sl.load(f"{url}/c")
    with pytest.raises(ValueError, match="is a URL, and a store folder is written to a disk"):
        sl.convert(original / "a", f"{url}/c")
    with pytest.raises(ValueError, match="storage_options= is for URLs"):
        sl.load(original, storage_options={"anon": True})


def test_folders_of_the_first_release_make_a_corpus():
    released = Path(__file__).parents[1] / "folder" / "format1"
    expected = np.tile(sl.load(released / "plain", device="cpu")[:], (2, 1))
    np.testing.assert_array_equal(sl.load(released, device="cpu", mmap=True)[:], expected)
    shard = sl.load(released, device="cpu", shard=(1, 2))
    np.testing.assert_array_equal(shard[:], expected[shard.row_ids])


def test_a_loaded_corpus_is_not_saved_into_itself(tmp_path):
    atlas = write_corpus(tmp_path / "atlas", {"a": study(4, "xy"), "b": study(3, "xy", 1)})
    in_memory, on_disk = sl.load(atlas), sl.load(atlas, mmap=True, where="part == 'a'")
    in_memory.obs, in_memory.var = in_memory.obs.assign(seen=True), in_memory.var
    for store in (in_memory, in_memory.take([0, 1]).log1p(), on_disk):
        for name in ("all", "b"):
            with pytest.raises(FileExistsError, match="second time"):
                store.save(atlas / name, overwrite=True)
    assert sorted(path.name for path in atlas.iterdir()) == ["a", "b"]
    in_memory.save(tmp_path / "all")
    assert len(sl.load(tmp_path / "all")) == len(sl.load(atlas)) == 7
    for name in "ab":
        shutil.rmtree(atlas / name)
    in_memory.save(atlas / "all")


def test_every_call_that_info_suggests_joins_the_parts(tmp_path):
    write_corpus(tmp_path, {"a": study(4, "xy"), "b": study(3, "yz", 1)})
    (matrix,) = describe(tmp_path)["matrices"]
    assert all("join='outer'" in tier["how"] for tier in matrix["tiers"])


def test_verify_names_every_part_that_fails_to_open_too(tmp_path):
    write_corpus(tmp_path, {name: study(4, "xy") for name in "abcd"})
    (tmp_path / "a/data.npy").unlink()
    (tmp_path / "b/data.npy").write_bytes((tmp_path / "b/data.npy").read_bytes()[:-1] + b"\xff")
    (tmp_path / "d/manifest.json").unlink()
    with pytest.raises(sl.FormatError, match="3 of its 4 parts failed: 'a', 'b', 'd'"):
        verify(str(tmp_path))
