"""What `load` and `convert` are given is kept, or the user is told."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.folder import rows
from sparseloader.store import devices
from tests.io.files import assert_holds, write_h5ad, write_matrix
from tests.matrices import counts

X = counts()
OBS = pd.DataFrame({"n": range(60)}, index=[f"cell{i}" for i in range(60)])
VAR = pd.DataFrame({"m": range(37)}, index=[f"gene{j}" for j in range(37)])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "RESIDENT_OBSM_BYTES", 100)
    return sl.convert(X, tmp_path / "a", obs=OBS, var=VAR, obsm={"e": np.ones((60, 2))})


def on_disk(folder):
    return sl.load(folder, mmap=True, device="cpu")


def annotations_read(store):
    assert (len(store.obs), len(store.var)) == store.shape
    return store


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (on_disk, {"columns": [0]}),
        (on_disk, {"obs": {}}),
        (on_disk, {"obsm": []}),
        (lambda p: on_disk(p).log1p(), {}),
        (lambda p: [on_disk(p), on_disk(p)], {}),
        (lambda p: annotations_read(sl.load(p)), {"obsm": []}),
        (lambda p: sl.load(p, mmap=True, shard=(0, 2)), {}),
        (lambda p: annotations_read(sl.load(p, shard=(0, 2))), {}),
        (lambda p: np.load(p / "obsm.0.npy", mmap_mode="r"), {}),
    ],
)
def test_a_source_never_replaces_a_folder_of_which_it_would_lose_some(source, options, folder):
    given, before = source(folder), (folder / "manifest.json").read_bytes()
    for _ in range(2):
        with pytest.raises(FileExistsError, match=r"holds an input.*another path"):
            sl.convert(given, folder, overwrite=True, **options)
    if isinstance(given, sl.CSRStore) and not options:
        with pytest.raises(FileExistsError, match="holds an input"):
            given.save(folder, overwrite=True)
    assert (folder / "manifest.json").read_bytes() == before
    sl.convert(given, folder.with_name("b"), **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_store_may_be_saved_over_its_folder_if_nothing_is_lost(mmap, folder):
    store = sl.load(folder, mmap=mmap)
    sl.convert(store, folder, overwrite=True, packed=True)
    pd.testing.assert_frame_equal(store.obs, OBS)
    store = sl.load(folder, mmap=mmap)
    store.obs["new"] = 1
    store.save(folder, overwrite=True)
    assert_holds(again := sl.load(folder), X)
    assert (list(again.obs), list(again.obsm)) == (["n", "new"], ["e"])


def test_rows_that_were_loaded_into_memory_may_replace_their_folder(folder):
    some = sl.load(folder).take([2, 0]).select_columns([1])
    some.save(folder, overwrite=True)
    for store in (some, sl.load(folder)):
        assert_holds(store, X[[2, 0]][:, [1]])
        pd.testing.assert_frame_equal(store.obs, OBS.iloc[[2, 0]])


def test_nothing_is_written_inside_a_folder_in_use(folder):
    with pytest.raises(FileExistsError, match="inside the input"):
        on_disk(folder).save(folder / "copy")


@pytest.mark.parametrize("name", ["out.h5ad", "out.zarr", "OUT.NPZ", "out.mtx.gz"])
def test_another_format_s_suffix_warns(name, tmp_path):
    store = sl.load(X)
    with pytest.warns(UserWarning, match=r"store folder.*to_anndata\(\)") as caught:
        store.save(tmp_path / name)
    assert caught[0].filename == __file__
    assert_holds(sl.load(tmp_path / name), X)
    pytest.importorskip("anndata")
    store.to_anndata().write_h5ad(tmp_path / "real.h5ad")
    assert_holds(sl.load(tmp_path / "real.h5ad"), X)


@pytest.mark.parametrize("kind", ["scipy", "torch", "file"])
def test_a_sparse_obsm_that_grows_warns_and_can_stay_sparse(kind, tmp_path):
    wide = sp.eye(60, 5000, format="csr", dtype="f4")
    source, obsm = X, {"peaks": wide}
    if kind == "torch":
        obsm = {"peaks": torch.eye(60, 5000).to_sparse()}
    elif kind == "file":
        source, obsm = write_h5ad(tmp_path / "a.h5ad", X), "peaks"
        with h5py.File(source, "r+") as file:
            write_matrix(file, "obsm/peaks", wide)
    with pytest.warns(UserWarning, match=r"720 B become 1.2 MB.*SparseLoader\(\{'x': store"):
        store = sl.load(source, obsm=obsm, device="cpu")
    np.testing.assert_array_equal(store.obsm["peaks"], wide.toarray())
    batch = next(iter(sl.SparseLoader({"x": store, "peaks": sl.load(wide, device="cpu")}, 60)))
    np.testing.assert_array_equal(batch["peaks"], wide.toarray())


def test_a_loaded_view_has_lost_its_steps_and_says_so():
    store = sl.load(X)
    with pytest.warns(UserWarning, match="only the steps after"):
        (sl.load(store.log1p()) * 2).apply_to(store)
    (sl.load(store) * 2).apply_to(store)


def test_masked_obsm_values_are_missing():
    store = sl.load(np.eye(2), obsm={"e": np.ma.array([1, 2], mask=[False, True])})
    np.testing.assert_array_equal(store.obsm["e"], [1, np.nan])


@pytest.mark.parametrize("shard", [None, (1, 2)])
@pytest.mark.parametrize("mmap", [False, True])
def test_new_annotations_leave_a_store_on_disk_and_a_shard(mmap, shard, folder):
    old = sl.load(folder, mmap=mmap, shard=shard, device="cpu")
    for given in ({"obsm": {"f": np.ones(len(old))}}, {"obs": {"y": range(len(old))}}):
        new = sl.load(old, device="cpu", **given)
        assert ("read from disk" in repr(new)) == mmap
        np.testing.assert_array_equal(new.row_ids, old.row_ids)
        assert_holds(new, X[old.row_ids])
        assert [*new.obs, *new.obsm] == (["y", "e"] if "obs" in given else ["n", "e", "f"])
    assert [*old.obs, *old.obsm] == ["n", "e"]
    assert "read from disk" not in repr(sl.load(old))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        lambda order: {"obs": OBS[::order]},
        lambda order: {"obs": {"y": OBS["n"][::order]}},
        lambda order: {"var": VAR[::order]},
        lambda order: {"obsm": {"f": OBS[::order]}},
        lambda order: {"obsm": {"f": OBS["n"][::order]}, "obs": {"y": range(60)}},
    ],
)
def test_annotations_in_another_order_warn(given, mmap, folder):
    with pytest.warns(UserWarning, match="in another order.*reindex"):
        sl.load(folder, mmap=mmap, **given(-1))
    sl.load(folder, mmap=mmap, **given(1))


@pytest.mark.parametrize("options", [{"columns": [0]}, {"join": "outer"}])
def test_a_claim_of_too_many_columns_is_refused_at_once(options, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1 << 30)
    paths = [tmp_path / "wide.npz", tmp_path / "narrow.npz"]
    for path, width in zip(paths, (2_000_000_000, 3), strict=True):
        sp.save_npz(path, sp.csr_matrix(([1], [2], [0, 1]), (1, width)))
    assert sl.load([paths[0], paths[0]]).shape == (2, 2_000_000_000)
    with pytest.raises(MemoryError, match=r"wide\.npz: it claims 2,000,000,000 columns"):
        sl.load(paths if "join" in options else paths[0], **options)
