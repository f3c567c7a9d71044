"""Store folders: what goes in comes out, and damage is noticed."""

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from sparseloader.folder.reading import Folder
from tests.folder.damage import reseal
from tests.io.files import assert_holds
from tests.matrices import counts

X = counts(high=300)
OBS = {"kind": pd.Categorical(["a", "b", None] * 20), "n": np.arange(60)}


@pytest.fixture
def folder(small_pieces, tmp_path):
    return sl.convert(X, tmp_path / "a.store", obs=OBS, obsm={"e": np.ones((60, 2))})


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_layouts(written, asked, folder, device, tmp_path):
    out = sl.convert(folder, tmp_path / "b", packed=written)
    store = sl.load(out, device=device, packed=asked)
    assert_holds(store, X)
    assert hasattr(store, "indices") != (written if asked is None else asked)
    store.save(tmp_path / "c")
    saved = Folder.open(tmp_path / "c")
    saved.verify()
    assert saved.layout == ("plain" if hasattr(store, "indices") else "packed")
    assert (saved.digest, saved.nbytes) == (Folder.open(folder).digest, store.nbytes)
    assert sl.load(saved.path).obsm["e"].sum() == 120


def test_arrays_are_plain_npy_files(folder):
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(np.load(folder / f"{name}.npy"), getattr(X, name))


def test_options_apply_to_a_folder(folder, device):
    store = sl.load(folder, device=device, columns=[5, 2], obs={"y": np.ones(60)}, obsm=[])
    assert_holds(store, X[:, [5, 2]])
    assert (list(store.obs), list(store.obsm)) == (["y"], [])
    with pytest.raises(KeyError, match="Available: 'X'"):
        sl.load(folder, matrix="raw")


def test_a_view_is_saved_as_its_values(device, tmp_path):
    view = sl.load(X, device=device).log1p()
    view.save(tmp_path / "a")
    saved = sl.load(tmp_path / "a", device=device)
    assert_holds(saved, view.to_scipy())
    np.testing.assert_allclose(saved.to_scipy().data, np.log1p(X.data), rtol=1e-6)
    with pytest.raises(ValueError, match="turns zeros"):
        view.scale().save(tmp_path / "b")


def test_annotations_are_read_late_and_never_from_another_store(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    first, second = sl.load(folder.name), sl.load(folder.name)
    monkeypatch.chdir(folder.parent.parent)
    assert list(first.obs["n"]) == list(range(60))
    sl.convert(X, folder, overwrite=True, obs=OBS | {"n": np.arange(60)[::-1]})
    with pytest.raises(sl.FormatError, match="load it again"):
        second.obs  # noqa: B018


@pytest.mark.parametrize("packed", [False, True])
def test_any_cut_missing_or_changed_file_is_noticed(packed, folder, tmp_path):
    folder = sl.convert(folder, tmp_path / "b", packed=packed)
    for path in sorted(folder.iterdir()):
        whole = path.read_bytes()
        for at in np.linspace(0, len(whole) - 1, 12).astype(int):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(sl.FormatError, match=str(folder)):
                Folder.open(folder).verify()
            if path.suffix != ".parquet":
                with pytest.raises(sl.FormatError):
                    sl.load(folder)._obsm["e"][:]
        path.write_bytes(whole[:-3])
        with pytest.raises(sl.FormatError, match=f"{path.name} is truncated"):
            sl.load(folder)
        path.unlink()
        with pytest.raises(sl.FormatError, match=path.name):
            sl.load(folder)
        path.write_bytes(whole)
    Folder.open(folder).verify()


def test_columns_out_of_order_are_noticed_anywhere(folder):
    whole = (folder / "indices.npy").read_bytes()
    for at in sorted(set(range(7, X.nnz, 7)) - set(X.indptr)):
        indices = X.indices.astype(np.uint16)
        indices[at] = indices[at - 1]
        (folder / "indices.npy").write_bytes(whole[: -indices.nbytes] + indices.tobytes())
        reseal(folder)
        with pytest.raises(sl.FormatError, match="don't rise"):
            sl.load(folder)


@pytest.mark.parametrize(
    ("name", "at", "value", "cause"),
    [
        ("indptr", 3, 10**9, "falls"),
        ("indptr", -1, 10**9, "ends at"),
        ("indices", -1, 37, "out of range"),
        ("data", 5, 0, "zero"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"columns": [0]}])
def test_bad_structure_under_good_checksums(name, at, value, cause, options, folder):
    array = np.load(folder / f"{name}.npy")
    array[at] = value
    np.save(folder / f"{name}.npy", array)
    reseal(folder)
    with pytest.raises(sl.FormatError, match=cause):
        sl.load(folder, **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "newer.*Upgrade"),
        ({"layout": "tiled"}, "layout"),
        ({"shape": [60, 5]}, "out of range"),
        ({"shape": [10**15, 37]}, "doesn't fit"),
        ({"nnz": 10**15}, "doesn't fit"),
        ({"arrays": None}, "malformed"),
        ({"files": {"../x.npy": {"bytes": 0, "crc32": []}}}, "malformed entry"),
    ],
)
def test_bad_manifests(changes, cause, folder):
    reseal(folder, **changes)
    with pytest.raises(sl.FormatError, match=cause):
        sl.load(folder)


def test_an_edited_manifest(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"name": "kind"', '"name": "type"'))
    with pytest.raises(sl.FormatError, match="edited"):
        sl.load(folder)
