"""Joins in which names, labels or per-row arrays disagree between the files."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import sparseloader as sl
from tests.io.files import assert_holds, write_h5ad

anndata = pytest.importorskip("anndata")
A = np.arange(1, 13).reshape(3, 4)
SYMBOLS, ORDER = np.array(["CD3E", "CD4", "LYZ", "NKG7"], object), [0, 1, 3, 2]


@pytest.fixture
def folders(tmp_path):
    """A store folder for each matrix and its `var`."""

    def folders(*pairs):
        return [sl.convert(x, tmp_path / f"{at}", var=var) for at, (x, var) in enumerate(pairs)]

    return folders


def var(index, **columns):
    return pd.DataFrame({k: list(v) for k, v in columns.items()}, index=index)


def write(path, **parts):
    obs = pd.DataFrame(index=list("xyz"))
    anndata.AnnData(sp.csr_matrix(A), obs=obs, var=var(SYMBOLS), **parts).write_h5ad(path)
    return path


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["NA"] * 4, None),
        ([""] * 4, None),
        ([np.nan] * 4, None),
        (["NA", "NA-1", "NA-2", "NA-3"], None),
        (list("0123"), None),
        (["V1", "V2", "V3", "V4"], None),
        (pd.RangeIndex(4), None),
        (list("0123"), list("1234")),
        (["0", "2", "5", "7"], None),  # row numbers that a filter left
        (["E1", "E2", "E3", "E4"], ["NA"] * 4),
        (["E1", "E2", "same", "same"], None),
        (["E1", "E2", "same", "same-1"], None),
    ],
    ids=str,
)
def test_an_index_that_names_nothing_gives_way_to_a_column(first, second, folders):
    second = first if second is None else second
    paths = folders(
        (A, var(first, kind=["RNA"] * 4, symbol=SYMBOLS)),
        (A[:, ORDER], var(second, kind=["RNA"] * 4, symbol=SYMBOLS[ORDER])),
    )
    store = sl.load(paths)
    assert_holds(store, np.vstack([A, A]))
    assert list(store.var.index) == list(store.var["symbol"]) == list(SYMBOLS)
    if first[0] == "E1":
        assert list(store.var["index_before"]) == first


def test_10x_folders_whose_ids_are_all_na(tmp_path):
    from scipy.io import mmwrite

    for name, order in (("a", [0, 1, 2, 3]), ("b", ORDER)):
        (folder := tmp_path / name).mkdir()
        mmwrite(folder / "matrix.mtx", sp.coo_matrix(A[:, order].T))
        (folder / "barcodes.tsv").write_text("AAAC-1\nAAAG-1\nAAAT-1\n")
        lines = (f"NA\t{symbol}\tGene Expression\n" for symbol in SYMBOLS[order])
        (folder / "features.tsv").write_text("".join(lines))
    paths = [tmp_path / "a", tmp_path / "b"]
    assert_holds(sl.load(paths), np.vstack([A, A]))
    assert_holds(sl.load(paths, columns=["LYZ"]), np.vstack([A, A])[:, [2]])


def test_a_few_placeholders_among_ids(folders):
    ids, wide = ["E0", "E1", "E2", "NA", "NA"], np.arange(1, 11).reshape(2, 5)
    paths = folders(
        (wide, var(ids, symbol="aacde")), (wide[:, [0, 1, 2, 4, 3]], var(ids, symbol="aaced"))
    )
    store = sl.load(paths)
    assert_holds(store, np.vstack([wide, wide]))
    assert list(store.var.index) == ["E0", "E1", "E2", "d", "e"]


def test_names_may_be_the_index_of_one_file_and_a_column_of_another(folders):
    numbered = var(list("0123"), feature_id="wxyz", feature_name=SYMBOLS[ORDER])
    store = sl.load(folders((A, var(SYMBOLS)), (A[:, ORDER], numbered)))
    assert_holds(store, np.vstack([A, A]))
    assert list(store.var["feature_id"]) == list("wxzy")


def test_what_agrees_is_left_as_it_is(folders):
    frame = var(list("0123"), symbol=SYMBOLS)
    pd.testing.assert_frame_equal(sl.load(folders((A, frame), (A, frame))).var, frame)


def test_a_gene_may_be_called_nan_and_a_symbol_may_change(folders):
    names = np.array(["nan", "Adh", "w", "y"], object)
    paths = folders((A, var(names, id="abcd")), (A[:, ORDER], var(names[ORDER], id="abdX")))
    assert list(sl.load(paths).var.index) == list(names)


def test_integer_names_match_their_text(folders):
    ids = np.array([7157, 920, 4069, 4818])
    paths = folders((A, var(ids)), (A[:, ORDER], var(ids[ORDER].astype(str))))
    assert_holds(sl.load(paths), np.vstack([A, A]))


@pytest.mark.parametrize(
    ("first", "second", "join", "cause"),
    [
        (var(list("abcd"), id=SYMBOLS), var(list("abcd"), id=SYMBOLS[ORDER]), None, "pairs 2 of"),
        (var(range(4), id=SYMBOLS), var(range(4)), None, "joined by position"),
        (var(list("0123")), var(list("1234")), "inner", "not real names"),
        (var(SYMBOLS), var([s.lower() for s in SYMBOLS]), "outer", "0 of 4.*letter case"),
        (var(SYMBOLS), var(["CD3E", *"xyz"]), "inner", "1 of 4.*25.0%.*another kind.*left out"),
        (
            var([f"ENSG0{j}" for j in range(4)]),
            var([f"ENSG0{j}.7" for j in range(4)]),
            "outer",
            "0 of 4.*version number.*kept apart",
        ),
    ],
)
def test_a_doubtful_match_warns_once(first, second, join, cause, folders):
    paths = folders((A, first), (A, second), (A, second))
    with pytest.warns(UserWarning, match=cause) as caught:
        sl.load(paths, join=join)
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_the_remedies_of_a_refused_join_work(tmp_path):
    named, bare = write_h5ad(tmp_path / "a", A, list("abcd")), tmp_path / "b.npz"
    sp.save_npz(bare, sp.csr_matrix(A[:, ORDER]))
    with pytest.raises(sl.FormatError, match=r"convert\(path, folder, var="):
        sl.load([named, bare])
    folder = sl.convert(bare, tmp_path / "b", var=pd.DataFrame(index=list("abdc")))
    assert_holds(sl.load([named, folder]), np.vstack([A, A]))

    repeats = write_h5ad(tmp_path / "c", A, list("abbd"))
    with pytest.raises(sl.FormatError, match="leave them out with columns= and no join="):
        sl.load([named, repeats], join="outer")
    assert_holds(sl.load([named, repeats], columns=["a", "d"]), np.vstack([A, A])[:, [0, 3]])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([0, 1], ["1", "0"], ["0", "1", "1", "0"]),
        ([0.0, 1.0], ["1", "0"], ["0", "1", "1", "0"]),
        ([0, 1], ["1.0", "0.0"], ["0.0", "1.0", "1.0", "0.0"]),
        (["0", "1"], ["1.0", "0.0"], ["0", "1", "1", "0"]),
        ([7, 8], ["07", "other"], ["07", "8", "07", "other"]),
        ([True, False], ["FALSE", "TRUE"], ["TRUE", "FALSE", "FALSE", "TRUE"]),
        (["True", "False"], ["false", "true"], ["True", "False", "False", "True"]),
        (pd.array([1, None]), ["1", "2"], ["1", None, "1", "2"]),
        (pd.Categorical([0, 1]), pd.Categorical(["1", "0"]), ["0", "1", "1", "0"]),
        (pd.Categorical([0.0, 1.0]), ["1", "2"], ["0", "1", "1", "2"]),
        ([2**60 + 1, 1], [str(2**60), "1"], [str(2**60 + 1), "1", str(2**60), "1"]),
        (np.float32([0.1, 2]), ["0.1", "3.5"], [0.1, 2, 0.1, 3.5]),
        (["1", "1.1"], ["1.10", "01"], ["1", "1.1", "1.10", "01"]),
        (["1", "1.0"], [1, 2], ["1", "1.0", "1", "2"]),
    ],
    ids=str,
)
def test_a_label_is_one_class_however_it_is_written(first, second, expected):
    stores = [sl.load(np.eye(2), device="cpu", obs={"y": y}) for y in (first, second)]
    store = sl.load(stores)
    assert [None if pd.isna(y) else y for y in store.obs["y"]] == expected
    if isinstance(expected[0], str):
        assert set(sl.SparseLoader(store, obs="y").categories["y"]) == set(expected) - {None}


@pytest.mark.parametrize("packed", [False, True])
def test_an_atlas_grows_with_its_obsm_and_its_sources(packed, tmp_path):
    files = [write(tmp_path / f"{n}.h5ad", obsm={"pca": A[:, :2] * n}) for n in range(1, 5)]
    atlas = sl.convert(files[:2], tmp_path / "two", obsm="pca", packed=packed)
    atlas = sl.convert([atlas, files[2]], tmp_path / "three")
    for first in (atlas, sl.load(atlas, mmap=True)):
        store = sl.load([first, files[3]])
        expected = np.vstack([A[:, :2] * n for n in range(1, 5)])
        np.testing.assert_array_equal(store.obsm["pca"], expected)
        assert list(store.obs["source_file"]) == [str(f) for f in files for _ in range(3)]
        assert list(store.obs) == ["source_file_before", "source_file"]


@pytest.mark.parametrize("obsm", [{}, {"pca": A}, {"pca": A.astype(str).astype(object)}])
def test_an_array_that_cannot_be_joined_is_named(obsm, tmp_path):
    folder = sl.convert(A, tmp_path / "a", var=var(SYMBOLS), obsm={"pca": A[:, :2]})
    paths = [write(tmp_path / "b.h5ad", obsm=obsm), folder]
    with pytest.warns(UserWarning, match=r"obsm\['pca'\].*left out. obsm="):
        assert not sl.load(paths).obsm
    assert not sl.load(paths, obsm=[]).obsm
    assert list(sl.load(paths, obsm={"pca": np.ones(6)}).obsm) == ["pca"]
    with pytest.raises(sl.FormatError, match="pca"):
        sl.load(paths, obsm="pca")


def test_obsm_frames_are_joined_by_their_column_names(tmp_path):
    frame = pd.DataFrame(A, index=list("xyz"), columns=SYMBOLS)
    frames = frame, frame.iloc[:, ORDER], frame.add_prefix("ADT_")
    paths = [write(tmp_path / f"{n}.h5ad", obsm={"p": f}) for n, f in enumerate(frames)]
    np.testing.assert_array_equal(sl.load(paths[:2], obsm="p").obsm["p"], np.vstack([A, A]))
    with pytest.warns(UserWarning, match=r"obsm\['p'\] is joined by position.*ADT_"):
        sl.load(paths, obsm="p")


def test_rounding_an_obsm_array_is_told():
    parts = {"id": np.array([2**60 + 1, 1]), "x": np.array([0.5, 1])}
    with pytest.warns(UserWarning, match="rounds its integers"):
        sl.load([sl.load(np.eye(2), obsm={"e": part}) for part in parts.values()])
    with pytest.warns(UserWarning, match="rounds its integers"):
        sl.load(np.eye(2), obsm={"e": pd.DataFrame(parts)})
