"""What has names is matched by name, or the user is told. Warnings are errors in these tests."""

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl
from sparseloader.store.names import are_names
from tests.matrices import as_numpy, counts

X = counts(40, 30)
DENSE = X.toarray()
CELLS = pd.Index([f"cell{k}" for k in range(40)])
GENES = pd.Index([f"ENSG{k:05}" for k in range(30)])
SHUFFLE = np.random.default_rng(0).permutation(40)


def named(matrix=X, cells=CELLS, genes=GENES, **options):
    return sl.load(matrix, obs=pd.DataFrame(index=cells), var=pd.DataFrame(index=genes), **options)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (["CD3E", "NA", "MS4A1"], True),
        ([7, 2, 40], True),
        (["007", "008"], True),
        (pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]), True),
        ([], False),
        (range(3), False),
        (["1", "2", "3"], False),
        (["V1", "V2"], False),
        (["NA", "NA-1", "NA-2"], False),
        (["", " ", None], False),
        ([np.nan, np.nan], False),
    ],
)
def test_counters_and_placeholders_are_not_names(index, expected):
    assert are_names(index if isinstance(index, pd.Index) else pd.Index(index)) == expected


@pytest.mark.parametrize("output", ["dense", "csr"])
@pytest.mark.parametrize("tier", ["plain", "packed", "disk"])
def test_a_batchs_matrices_are_paired_by_name(tier, output, device, tmp_path):
    protein = named(2 * X[SHUFFLE], CELLS[SHUFFLE], device=device, packed=tier == "packed")
    if tier == "disk":
        protein.save(tmp_path / "protein")
        protein = sl.load(tmp_path / "protein", mmap=True, device=device)
    stores = {"rna": named(device=device), "protein": protein.normalize_total(1)}
    batches = list(sl.SparseLoader(stores, 16, shuffle=True, rows=slice(3, None), output=output))
    assert len(batches) == 3
    for batch in batches:
        rna = DENSE[batch["index"].tolist()]
        np.testing.assert_array_equal(as_numpy(batch["rna"].to_dense()), rna)
        expected = rna / rna.sum(1, keepdims=True).clip(1)
        np.testing.assert_allclose(as_numpy(batch["protein"].to_dense()), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (CELLS, CELLS + "-1"),
        (CELLS, CELLS[[1, *range(1, 40)]]),
        (CELLS[np.arange(40) // 2], CELLS[SHUFFLE // 2]),
        (pd.RangeIndex(40), pd.Index(SHUFFLE.astype(str))),
    ],
    ids=["other names", "one differs", "repeated names", "shuffled row numbers"],
)
def test_rows_that_cannot_be_paired_by_name_keep_their_places_and_warn(ours, theirs):
    first, second = named(cells=ours), named(cells=theirs)
    with pytest.warns(UserWarning, match="paired by position") as caught:
        batch = next(iter(sl.SparseLoader({"a": first, "b": second})))
    assert [warning.filename for warning in caught] == [__file__]
    assert torch.equal(batch["a"], batch["b"])
    second.obs = second.obs.reset_index(drop=True)
    sl.SparseLoader({"a": first, "b": second})


@pytest.mark.parametrize("theirs", [CELLS, pd.RangeIndex(40), ["NA"] * 40], ids=str)
def test_the_same_names_or_none_need_no_word(theirs):
    batch = next(iter(sl.SparseLoader({"a": named(), "b": named(cells=theirs)})))
    assert torch.equal(batch["a"], batch["b"])


BY_GENE = pd.Series(np.arange(1.0, 31), GENES)
BY_CELL = pd.Series(np.arange(1.0, 41), CELLS)
USES = {
    "divide": (BY_GENE, lambda s, v: (s / v)[:]),
    "multiply from the left": (BY_GENE, lambda s, v: (v * s)[:]),
    "subtract a one-row frame": (BY_GENE, lambda s, v: (s - v.to_frame().T)[:]),
    "multiply rows": (BY_CELL, lambda s, v: (s * v.to_frame())[:]),
    "product": (BY_GENE, lambda s, v: s @ v),
    "product from the left": (BY_CELL, lambda s, v: sl.ops.matmul(v.to_frame().T, s)),
    "column mask": (BY_GENE, lambda s, v: s.select_columns(v < 9)[:]),
    "row mask": (BY_CELL, lambda s, v: s[v < 9]),
    "take": (BY_CELL, lambda s, v: s.take(v < 9)[:]),
    "fit_rows": (BY_CELL, lambda s, v: s.scale(fit_rows=v < 9)[:]),
    "rows": (BY_CELL, lambda s, v: next(iter(sl.SparseLoader(s, rows=v < 9)))["X"]),
    "weights": (BY_CELL, lambda s, v: next(iter(sl.SparseLoader(s, weights=v)))["X"]),
    "stratify": (BY_CELL, lambda s, v: sl.split(s, [0.5, 0.5], stratify=v % 3)[0]),
    "aggregate": (BY_CELL, lambda s, v: sl.ops.aggregate(s, v % 3)),
    "a new obs": (BY_CELL, lambda s, v: setattr(s, "obs", v.to_frame()) or s.obs[0].to_numpy()),
    "a new var": (BY_GENE, lambda s, v: setattr(s, "var", {"v": v}) or s.var["v"].to_numpy()),
}


@pytest.mark.parametrize(("values", "use"), USES.values(), ids=USES)
def test_labels_in_another_order_warn_and_both_remedies_work(values, use):
    backwards = values[::-1]
    with pytest.warns(UserWarning, match=r"by position.*reindex.*reset_index"):
        by_position = use(named(), backwards)
    torch.testing.assert_close(use(named(), backwards.reset_index(drop=True)), by_position)
    by_name = use(named(), backwards.reindex(values.index))
    torch.testing.assert_close(by_name, use(named(), values.reset_index(drop=True)))
    use(sl.load(X), backwards)  # the store has no names to disagree with


def test_series_that_disagree_with_each_other_warn():
    with pytest.warns(UserWarning, match=r"obs\['b'\] is used by position"):
        sl.load(X, obs={"a": BY_CELL, "b": BY_CELL[::-1]})


def test_integer_names():
    store = sl.load(np.array([[10, 20, 30]]), var=pd.DataFrame(index=[2, 0, 1]))
    with pytest.warns(UserWarning, match="by='name' or by='number'"):
        assert store.select_columns(store.var.index[:1])[0].tolist() == [30]
    assert store.select_columns(store.var.index[:1], by="name")[0].tolist() == [10]
    assert store.select_columns([2], by="number")[0].tolist() == [30]
    assert store.select_columns([1, 0, 9], by="name", missing="zero")[0].tolist() == [30, 20, 0]
    store.var = pd.DataFrame(index=[700, 800, 900])
    assert store.select_columns([1])[0].tolist() == [20]
    with pytest.raises(IndexError, match="by='name'"):
        store.select_columns([800])
    with pytest.raises(ValueError, match="by must be"):
        store.select_columns([0], by="label")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ([GENES[0], *GENES[1:] + ".7"], r"1 of 30 names match \(3.3%\).*version number"),
        ([*GENES[:25], *GENES[25:].str.lower()], "25 of 30.*letter case"),
        ([GENES[0], *" " + GENES[1:]], "spaces"),
        ([GENES[0], *"GRCh38_" + GENES[1:]], "prefix"),
        ([GENES[0], *CELLS], "1 of 41.*symbols for IDs"),
    ],
)
def test_a_poor_match_warns_with_its_share_and_cause(wanted, cause):
    with pytest.warns(UserWarning, match=cause):
        named().select_columns(wanted, missing="zero")


def test_a_vocabulary_that_is_merely_larger_or_smaller_is_a_good_match():
    assert named().select_columns([*CELLS, *GENES[3:]], missing="zero").shape == (40, 67)
    assert named().select_columns([*GENES[:3], "other"], missing="zero").shape == (40, 4)


@pytest.mark.parametrize(
    ("dtype", "exact"), [(torch.bfloat16, 256), (torch.float16, 2048), (torch.float32, 2**24)]
)
def test_counts_that_a_float_would_round_warn_once(dtype, exact):
    assert sl.load(np.array([[exact, 1]])).gather(0, dtype=dtype).tolist() == [exact, 1]
    store = sl.load(np.array([[exact + 1, 1]]))
    with pytest.warns(UserWarning, match=f"only up to {exact:,}") as caught:
        list(sl.SparseLoader(store, dtype=dtype))
    assert len(caught) == 1
    store.log1p().gather(0, dtype=dtype)
    assert store.gather(0, dtype=torch.float64).tolist() == [exact + 1, 1]


def test_several_labels_a_row():
    labels = pd.Series([(1.0, 2.0), (2.0,), (1.0, 2.0)])
    store = sl.load(np.eye(3), obs={"y": labels, "lists": labels.map(list)})
    with pytest.warns(UserWarning, match="several labels a row") as caught:
        sl.SparseLoader(store, obs=["y"])
    assert len(caught) == 1
    with pytest.raises(TypeError, match="no single label"):
        sl.SparseLoader(store, obs=["lists"])
    store.obs["y"] = store.obs["y"].astype("category")
    assert next(iter(sl.SparseLoader(store, obs=["y"])))["y"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("index", [range(30), ["NA"] * 30], ids=["counter", "placeholder"])
def test_names_in_a_column_are_not_overruled_by_an_index_without_any(index):
    def load(order):
        var = pd.DataFrame({"symbol": GENES[order], "kind": "gene"}, index)
        return sl.load(X[:, order], var=var)

    ours, same, backwards = (load(np.arange(30)[::step]) for step in (1, 1, -1))
    for use in (ours.scale().apply_to, sl.ops.pca(ours, 2).transform):
        use(same)
        with pytest.warns(UserWarning, match=r"set_index\('symbol'\)"):
            use(backwards)
    for store in (ours, backwards):
        store.var = store.var.set_index("symbol")
    assert torch.equal(ours.scale().apply_to(backwards)[:], ours.scale()[:])


def test_barcodes_in_a_column_warn_of_a_wrong_pairing():
    rna, protein = (sl.load(X[r], obs={"barcode": CELLS[r]}) for r in (slice(None), SHUFFLE))
    with pytest.warns(UserWarning, match=r"set_index\('barcode'\)"):
        sl.SparseLoader({"a": rna, "b": protein})
    for store in (rna, protein):
        store.obs = store.obs.set_index("barcode")
    batch = next(iter(sl.SparseLoader({"a": rna, "b": protein})))
    assert torch.equal(batch["a"], batch["b"])


def test_steps_that_were_materialised_are_not_silently_left_out():
    logged, other = named().log1p(), named()
    with pytest.warns(UserWarning, match="no step to apply"):
        assert torch.equal(logged.materialize().apply_to(other)[:], other[:])
    scaled = logged.materialize().scale()
    with pytest.warns(UserWarning, match="only the steps after"):
        scaled.apply_to(other)
    assert torch.equal(scaled.apply_to(logged.apply_to(other).materialize())[:], scaled[:])


@pytest.mark.parametrize("view", [lambda s: s, lambda s: s.normalize_total(20)])
def test_variable_genes_of_counts_that_were_never_logged_warn(view):
    with pytest.warns(UserWarning, match="never logged"):
        sl.ops.highly_variable(view(named()), 3)
    sl.ops.highly_variable(named().normalize_total().log1p().materialize(), 3)


def test_row_numbers_that_take_left_are_never_used_to_pair():
    bare = sl.load(X)
    with pytest.warns(UserWarning, match="paired by position"):
        batch = next(iter(sl.SparseLoader({"a": bare.take([2, 5]), "b": bare.take([5, 2])})))
    np.testing.assert_array_equal(as_numpy(batch["b"]), DENSE[[5, 2]])
    sl.SparseLoader({"a": bare.take([2, 5]), "b": bare.take([7, 9])})
    sl.SparseLoader({"a": bare.take([2, 5]), "b": named().take([2, 5])})
    chosen = bare.select_columns([0, 2, 3, 4]).select_columns([0, 2, 3])
    np.testing.assert_array_equal(as_numpy(chosen[:]), DENSE[:, [0, 3, 4]])


def test_a_sorted_table_warns_even_if_its_labels_only_count():
    store = named(cells=pd.RangeIndex(40).astype(str))
    with pytest.warns(UserWarning, match="the new obs is used by position"):
        store.obs = store.obs.iloc[SHUFFLE]
    sl.load(X, obs=pd.DataFrame({"y": SHUFFLE}).sample(frac=1, random_state=0))


def test_names_in_columns_of_other_titles_or_beside_a_made_up_index():
    rna, protein = sl.load(X, obs={"bc": CELLS}), sl.load(X, obs={"barcode": CELLS[SHUFFLE]})
    with pytest.warns(UserWarning, match="names them in another order"):
        sl.SparseLoader({"a": rna, "b": protein})
    made_up = [f"gene_{j}" for j in range(30)]
    ours, theirs = (sl.load(X, var=pd.DataFrame({"id": g}, made_up)) for g in (GENES, GENES[::-1]))
    with pytest.warns(UserWarning, match="names them in another order"):
        ours.scale().apply_to(theirs)


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "string[python]", "category"])
def test_every_kind_of_text_index(dtype):
    cells = pd.Index([*CELLS[:39], None], dtype=dtype)
    first = named(cells=cells, genes=GENES.astype(dtype))
    batch = next(iter(sl.SparseLoader({"a": first, "b": first.take(SHUFFLE)})))
    assert torch.equal(batch["a"], batch["b"])
    assert first.select_columns([GENES[1], "new"], missing="zero").nnz == X[:, 1].nnz
    with pytest.warns(UserWarning, match="by position"):
        first / BY_GENE[::-1]


def test_a_number_and_its_text():
    store = sl.load(
        np.eye(3),
        var=pd.DataFrame(index=[7157, 672, 1956]),
        obs={"y": np.array([0, "0", 1], object)},
    )
    assert store.select_columns(["672"], missing="zero")[:].tolist() == [[0], [1], [0]]
    with pytest.warns(UserWarning, match="both as a number and as text"):
        sl.SparseLoader(store, obs=["y"])
