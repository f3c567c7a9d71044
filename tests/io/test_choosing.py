"""`where`, `var_key` and `duplicates`, on every kind of source."""

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from sparseloader.cli import main
from sparseloader.cli.lists import storage_options
from sparseloader.io.opening import Options, open_items

pytest.importorskip("anndata")
from tests.io.studies import assert_same, study, together, write_corpus

WHERE = "tissue == 'lung' and n_genes > 100"
ONE = study(90, "abcdef", 1, high=250, symbols="XYXZYX")
OTHER = study(20, "uvw", 2, symbols="ZWZ")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    ONE.write_h5ad(folder / "one.h5ad")
    OTHER.write_h5ad(folder / "other.h5ad")
    write_corpus(folder / "atlas", {"one": ONE, "other": OTHER}, ["other"])
    sl.convert(ONE, folder / "packed", packed=True, obsm=["X_pca"])
    return folder


SOURCES = {
    "AnnData": lambda files: (ONE, {}),
    "h5ad": lambda files: (files / "one.h5ad", {}),
    "folder": lambda files: (files / "atlas/one", {}),
    "packed": lambda files: (files / "packed", {}),
    "mmap": lambda files: (files / "packed", {"mmap": True}),
    "shard": lambda files: (files / "packed", {"shard": (0, 1)}),
    "list": lambda files: ([files / "one.h5ad"], {}),
    "store": lambda files: (sl.load(files / "packed", device="cpu"), {}),
    "store on disk": lambda files: (sl.load(files / "packed", device="cpu", mmap=True), {}),
    "store, left on disk": lambda files: (
        sl.load(files / "atlas/one", device="cpu", mmap=True),
        {"mmap": True},
    ),
}


@pytest.fixture(params=SOURCES)
def load(request, files):
    source, tier = SOURCES[request.param](files)

    def load(**options):
        store = sl.load(source, device="cpu", obsm=["X_pca"], **tier, **options)
        assert ("read from disk" in repr(store)) == ("mmap" in tier)
        return store

    return load


def by_symbol(adata):
    return adata.to_df().T.groupby(adata.var["symbol"].to_numpy(object), sort=False).sum().T


def assert_frame(store, expected):
    np.testing.assert_array_equal(store[:], expected)
    assert list(store.var.index) == list(expected.columns)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "where", [WHERE, "n_genes > n_genes.mean()", "n_genes >= 0", "n_genes < 0"]
)
def test_where_keeps_the_rows_that_pandas_picks(load, where):
    store, expected = load(where=where), ONE[ONE.obs.query(where).index]
    assert_same(store, expected)
    assert store.nnz == expected.X.nnz


def test_where_sees_the_given_obs(load):
    store = load(obs={"number": np.arange(90)}, where="number >= 80")
    np.testing.assert_array_equal(store[:], ONE.X[80:].toarray())
    assert store.obs["number"].tolist() == [*range(80, 90)]


def test_the_chosen_rows_of_a_file_outlive_it(tmp_path):
    ONE.write_h5ad(tmp_path / "one.h5ad")
    tissues = ["lung", "gut"]
    store = sl.load(tmp_path / "one.h5ad", device="cpu", where="tissue in @tissues")
    (tmp_path / "one.h5ad").unlink()
    assert_same(store, ONE[ONE.obs["tissue"].isin(tissues)])


def test_columns_of_one_name_are_added_up_before_they_are_chosen(load):
    expected = by_symbol(ONE)
    assert expected.max().max() > 255  # which the stored type doesn't hold
    store = load(var_key="symbol", duplicates="sum")
    assert_frame(store, expected)
    assert store.var["index_before"].tolist() == ["a", "b", "d"]
    store = load(var_key="symbol", duplicates="sum", columns=["Z", "X"], where=WHERE)
    assert_frame(store, expected.loc[ONE.obs.query(WHERE).index, ["Z", "X"]])


def test_repeated_names_are_an_error_by_default(load):
    with pytest.raises(sl.FormatError, match=r"same name: 'X', 'Y'\. Say duplicates='sum'"):
        load(var_key="symbol")


@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("kind", ["files", "corpus", "mmap"])
def test_each_file_is_keyed_before_they_are_joined(files, join, kind):
    source = [files / "one.h5ad", files / "other.h5ad"] if kind == "files" else files / "atlas"
    options = {"var_key": "symbol", "duplicates": "sum", "mmap": kind == "mmap"}
    store = sl.load(source, device="cpu", join=join, **options)
    assert_frame(store, pd.concat([by_symbol(ONE), by_symbol(OTHER)], join=join).fillna(0))


def test_where_may_name_the_file_or_a_column_that_only_some_have(files):
    other = sl.load(OTHER, device="cpu", obs={"extra": np.arange(20)}, var=ONE.var[:3])
    paths = [str(files / "one.h5ad"), other]
    store = sl.load(paths, device="cpu", join="inner", where="extra > 16")
    np.testing.assert_array_equal(store[:], OTHER.X[17:].toarray())
    assert len(sl.load(paths, device="cpu", join="inner", where="source_file != 'store 1'")) == 90


def keyed(symbols, index=None, values=None, **options):
    values = 2 ** np.arange(len(symbols))[None] if values is None else np.array([values])
    var = pd.DataFrame({"symbol": symbols}, index=index)
    store = sl.load(values, device="cpu", var=var, **{"var_key": "symbol"} | options)
    return dict(zip(store.var.index, store[0].tolist(), strict=True)), store


@pytest.mark.parametrize("gap", [None, np.nan, "", " ", "NA"])
def test_columns_without_a_name_are_never_added_together(gap):
    symbols = ["T", gap, "T", gap]
    assert keyed(symbols, [*"abcd"], duplicates="sum")[0] == {"T": 5, "b": 2, "d": 8}
    with pytest.raises(sl.FormatError, match="has no name for 2 of its columns"):
        keyed(symbols, duplicates="sum")


def test_names_of_other_kinds():
    assert keyed(["nan", "na", "w"], [*"abc"])[0] == {"nan": 1, "na": 2, "w": 4}
    assert keyed(pd.Categorical([*"ba"], [*"abz"]))[0] == {"b": 1, "a": 2}
    assert keyed([7157, 672, 7157], duplicates="sum")[0] == {7157: 5, 672: 2}
    assert keyed([7157.0, np.nan], [*"ab"])[0] == {"7157": 1, "b": 2}
    assert keyed([*"xy"], pd.Index([*"ab"], name="id"), var_key="id")[0] == {"a": 1, "b": 2}


def test_duplicates_alone_goes_by_the_index():
    assert keyed([*"xyz"], [*"aba"], var_key=None, duplicates="sum")[0] == {"a": 5, "b": 2}
    assert keyed([*"xyz"], [*"aba"], var_key=None)[1].shape == (1, 3)
    with pytest.raises(sl.FormatError, match=r"var\.index gives several columns the same name"):
        keyed([*"xyz"], [*"aba"], var_key=None, duplicates="error")


def test_a_sum_of_zero_is_not_stored():
    found, store = keyed([*"TTU"], values=[-3, 3, 1], duplicates="sum")
    assert (found, store.nnz) == ({"T": 0, "U": 1}, 1)


def test_a_key_is_trusted_over_the_index_when_files_are_matched():
    one, other = (
        sl.load(np.array([[1, 2, 3]]), var=pd.DataFrame({"symbol": [*symbols]}, [*"abc"]))
        for symbols in ("XYZ", "ZXY")
    )
    assert sl.load([one, other], device="cpu", var_key="symbol")[1].tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": np.ones(90, bool)}, TypeError, "where must be text"),
        ({"where": "organ == 'lung'"}, ValueError, "organ"),
        ({"var_key": "name"}, KeyError, "no var column 'name'. Available: 'symbol'"),
        ({"var_key": ["symbol"]}, TypeError, "var_key must be"),
        ({"duplicates": "mean"}, ValueError, "duplicates must be 'error' or 'sum'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sl.load(ONE, **options)


def test_chosen_rows_of_a_shard_keep_their_numbers_in_the_whole(files):
    for mmap in (False, True):
        shard = sl.load(files / "packed", device="cpu", shard=(1, 2), mmap=mmap)
        chosen = sl.load(shard, device="cpu", where=WHERE, mmap=mmap)
        assert chosen.row_ids.tolist() == shard.row_ids[shard.obs.eval(WHERE)].tolist()
        assert_same(chosen, ONE[chosen.row_ids])


@pytest.mark.parametrize("tier", [{"mmap": True}, {"shard": (0, 1)}])
def test_chosen_rows_never_replace_their_folder(tmp_path, tier):
    folder = sl.convert(ONE, tmp_path / "store")
    with pytest.raises(FileExistsError):
        sl.load(folder, device="cpu", where=WHERE, **tier).save(folder, overwrite=True)
    assert_same(sl.load(folder, device="cpu"), ONE)


def test_files_with_the_same_genes_share_one_var(tmp_path):
    extras = {"a": [1.0, np.nan, 3], "b": [4.0, np.nan, 6], "c": [7.0, 8, 9]}
    for name, extra in extras.items():
        adata = OTHER.copy()
        adata.var["mean"] = extra
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    paths = [tmp_path / f"{name}.h5ad" for name in extras]
    a, b, c = (item.whole.var for item in open_items(paths, Options()))
    assert a is b
    assert a is not c  # only the last tells something new
    assert sl.load(paths, device="cpu").var["mean"].tolist() == [1, 8, 3]


def test_the_flags_of_convert(files, tmp_path):
    flags = ["--where", WHERE, "--var-key", "symbol", "--duplicates", "sum", "--columns", "Z,X,W"]
    flags += ["--missing", "zero", "--device", "cpu"]
    with pytest.raises(SystemExit) as stop:
        main(["convert", str(files / "atlas"), str(tmp_path / "out"), *flags])
    assert not stop.value.code
    rows = together({"one": ONE, "other": OTHER}).obs.query(WHERE).index
    expected = pd.concat([by_symbol(ONE), by_symbol(OTHER)]).fillna(0).loc[rows, [*"ZXW"]]
    assert_frame(sl.load(tmp_path / "out", device="cpu"), expected)


def test_storage_options_from_flags():
    flags = ["anon=True", "secret=00=12", 'client_kwargs={"region_name": "x"}', '{"port": 22}']
    expected = {"anon": True, "secret": "00=12", "client_kwargs": {"region_name": "x"}, "port": 22}
    assert storage_options(flags) == expected
    with pytest.raises(ValueError, match="number 2 of them") as raised:
        storage_options(["anon=false", "hunter2"])
    assert "hunter2" not in str(raised.value)
