"""`sl.concat` and `select_columns(copy=False)`, against pandas and a store that was copied."""

import pickle
import sys
from collections import deque
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl
from sparseloader.store import corpus
from tests.matrices import as_numpy, counts

GENES = np.array([f"g{n}" for n in range(40)], object)
TIERS = {
    "plain": {},
    "packed": {"packed": True},
    "host": {"device": "cpu"},
    "host, packed": {"device": "cpu", "packed": True},
    "disk": {"mmap": True},
    "disk, packed": {"mmap": True, "packed": True},
}
MIXES = {
    "memory": ["plain", "packed", "plain", "packed"],
    "host": ["host", "host, packed", "host", "host, packed"],
    "disk": ["disk", "disk", "disk, packed", "disk, packed"],
    "all": ["plain", "disk, packed", "host", "packed"],
}


def study(seed, n_rows=14, n_genes=30, high=9):
    """A table of counts with genes of its own, in an order of its own."""
    genes = np.random.default_rng(seed).permutation(GENES)[:n_genes]
    values = counts(n_rows, n_genes, 0.3, seed, high).toarray()
    return pd.DataFrame(values, [f"cell{seed}-{n}" for n in range(n_rows)], genes)


def store_of(table, device="cpu", tier="plain", folder=None):
    options, obs = {"device": device} | TIERS[tier], pd.DataFrame(index=table.index)
    obs["kind"] = pd.Categorical.from_codes([int(n[-1]) % 2 for n in table.index], ["T", "B"])
    given = {"obs": obs, "var": pd.DataFrame(index=table.columns)}
    given["obsm"] = {"first": table.to_numpy()[:, :2]}
    if "mmap" not in options:
        return sl.load(table.to_numpy(), **given, **options)
    path = sl.convert(table.to_numpy(), folder, packed=options.pop("packed", False), **given)
    return sl.load(path, **options)


def joined(mix, device, folder, join="outer"):
    """A corpus whose second part needs a wider type, and the table that it stands for."""
    tables = [study(0), study(1, high=300), study(2, 5, 35), study(3)]
    stores = [
        store_of(table, device, tier, folder / str(n))
        for n, (table, tier) in enumerate(zip(tables, MIXES[mix], strict=True))
    ]
    return sl.concat(stores, join=join), pd.concat(tables, join=join).fillna(0)


def assert_same_batches(ours, theirs, device, **options):
    loaders = (
        sl.SparseLoader(s, 8, shuffle=True, device=device, **options) for s in (ours, theirs)
    )
    for found, expected in zip(*loaders, strict=True):
        for batch in (found, expected):
            batch["X"] = batch["X"][:] if options.get("output") == "store" else batch["X"]
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("join", ["outer", "inner"])
@pytest.mark.parametrize("mix", MIXES)
def test_a_corpus_is_the_store_of_its_table(mix, join, device, tmp_path):
    atlas, table = joined(mix, device, tmp_path, join)
    assert sorted(atlas.var.index) == sorted(table.columns)
    table = table[atlas.var.index]
    np.testing.assert_array_equal(as_numpy(atlas[:]), table)
    np.testing.assert_array_equal(as_numpy(atlas[[46, 0, -1, 15]]), table.iloc[[46, 0, -1, 15]])
    np.testing.assert_array_equal(atlas.to_scipy().toarray(), table)
    assert atlas.nnz == np.count_nonzero(table)
    assert atlas.obs.index.equals(table.index)
    assert atlas.obs["part"].tolist() == list(np.repeat([*"0123"], [14, 14, 5, 14]))
    rows = [30, 2, 30, 14]
    np.testing.assert_array_equal(atlas.take(rows).to_scipy().toarray(), table.iloc[rows])
    for other in (atlas.to("cpu"), atlas.to(device), pickle.loads(pickle.dumps(atlas.to("cpu")))):
        np.testing.assert_array_equal(as_numpy(other[:]), table)

    copy = store_of(table, device)
    views = [store.normalize_total(100).log1p() for store in (atlas, copy)]
    tokens = sl.Tokens(12, range(atlas.shape[1]), select="random", bins=4, start=[50], hide=0.2)
    for output in ("dense", "csr", "store", tokens):
        assert_same_batches(*views, device, output=output, obs=["kind"])
    assert_same_batches(*(view.scale() for view in views), device)
    assert_same_batches(*views, device, sampler=sl.Sets("kind", 5, short="pad"))
    weight = torch.rand(atlas.shape[1], 3)
    torch.testing.assert_close(*((view @ weight.to(view.device)).cpu() for view in views))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_parts_with_the_same_columns_are_fetched_as_plain_rows(tier, device, tmp_path):
    tables = [study(0), study(1).set_axis(study(0).columns, axis=1)]
    atlas = sl.concat([store_of(t, device, tier, tmp_path / str(n)) for n, t in enumerate(tables)])
    fetched = atlas._matrix.layout.fetch(np.array([3, 20]), device, None)
    assert fetched.csr is not None
    assert_same_batches(atlas, store_of(pd.concat(tables), device), device)
    np.testing.assert_array_equal(atlas.take([20, 3])[:], pd.concat(tables).iloc[[20, 3]])


def test_the_portable_back_end(backend, device, tmp_path):
    atlas, table = joined("all", device, tmp_path, "inner")
    assert_same_batches(atlas, store_of(table[atlas.var.index], device), device)


@pytest.mark.parametrize("tier", TIERS)
def test_a_view_of_columns_is_the_copy(tier, device, tmp_path):
    logged = store_of(study(0, high=300), device, tier, tmp_path / "s").normalize_total(9).log1p()
    names = [*logged.var.index[20:3:-1], "absent"]
    for wanted in (names, [*names, *names[:3], names[0]], logged.var.index[::-1]):
        view, copy = (logged.select_columns(wanted, missing="zero", copy=c) for c in (False, True))
        assert view._matrix.layout.leaves == [logged._matrix.layout]
        assert view.var.equals(copy.var)
        assert view.nnz == copy.nnz
        assert_same_batches(view, copy, device)
        assert_same_batches(view, copy, device, output="csr")
        assert_same_batches(view.scale(), copy.scale(), device)
    assert logged.select_columns([], copy=False)[:].shape == (14, 0)
    other = store_of(study(0), device, tier, tmp_path / "other")
    assert view.apply_to(other)._matrix.layout.leaves == [other._matrix.layout]


def test_repeated_columns_of_thinned_packed_counts(backend, device):
    thinned = store_of(study(0), device, "packed").thin(0.5)
    repeated = thinned.select_columns([3, 0, 3, 3], copy=False)
    torch.testing.assert_close(repeated[:], thinned[:][:, [3, 0, 3, 3]])


def test_nothing_is_copied_and_parts_with_the_same_genes_share_a_map():
    first, second = store_of(study(0)), store_of(study(1))
    layout = sl.concat([first, second] * 50, join="outer")._matrix.layout
    assert layout.leaves == [first._matrix.layout, second._matrix.layout] * 50
    assert len(layout._maps.host) == 60


def test_corpora_views_and_empty_stores_as_parts():
    tables = [study(0), study(1), study(2), study(3).iloc[:0]]
    a, b, c, empty = map(store_of, tables)
    inner = sl.concat({"a": a, "none": empty, "b": b}, join="outer")
    some = c.select_columns(c.var.index[::-2], copy=False)
    atlas = sl.concat({"none": empty, "ab": inner, "c": some}, join="outer")
    table = pd.concat([*tables[:2], tables[2][some.var.index], tables[3]]).fillna(0)
    np.testing.assert_array_equal(atlas[:], table[atlas.var.index])
    assert atlas.obs["part"].tolist() == ["ab"] * 28 + ["c"] * 14
    assert atlas.obs["part_before"][:28].tolist() == ["a"] * 14 + ["b"] * 14
    assert sl.concat([empty, empty])[:].shape == (0, 30)
    assert "3 parts" in repr(atlas)


def test_views_that_differ_only_by_row_are_joined():
    a, b = store_of(study(0)), store_of(study(1))
    for views in (
        [a.normalize_total(50).log1p(), b.log1p()],
        [a.log1p().scale(), a.log1p().scale().select_columns(a.var.index[::-1])],
    ):
        atlas = sl.concat(views, join="outer")
        expected = [v.select_columns(atlas.var.index, missing="zero")[:] for v in views]
        torch.testing.assert_close(atlas[:], torch.cat(expected))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda a, b: [a.log1p(), b], r"'1' differs from '0' in whether it has log1p.*materialize"),
        (lambda a, b: [a.tfidf(), b.tfidf()], "'1' scales or shifts its columns otherwise"),
        (lambda a, b: [a.scale(), a.scale().select_columns([0, 1])], "'1' lacks columns"),
        (lambda a, b: [a, b.thin(0.5)], "'1' is thinned"),
    ],
)
def test_other_views_are_refused(views, message):
    with pytest.raises(ValueError, match=message):
        sl.concat(views(store_of(study(0)), store_of(study(1))), join="outer")


def test_shards_of_one_rank_are_its_shard_of_the_whole(tmp_path):
    tables = [study(0), study(1, 9)]
    paths = [sl.convert(store_of(table), tmp_path / str(n)) for n, table in enumerate(tables)]
    whole, seen = pd.concat(tables).fillna(0), []
    for rank in range(2):
        shards = [sl.load(path, device="cpu", shard=(rank, 2)) for path in paths]
        atlas = sl.concat(shards, join="outer")
        np.testing.assert_array_equal(atlas[:], whole[atlas.var.index].iloc[atlas.row_ids])
        seen += atlas.row_ids.tolist()
    assert sorted(seen) == list(range(23))
    with pytest.raises(ValueError, match="shard 1 of 2, and '1' is no shard"):
        sl.concat([shards[0], store_of(tables[0])])
    with pytest.raises(ValueError, match="some rows of a shard"):
        sl.concat([shards[0], shards[0].take([0])])


@pytest.mark.parametrize(
    ("one", "other"),
    [(255, -128), (65_535, -1), (2**32 - 1, -1), (2**24 + 1, 0.5), (2**40 + 1, 0.1), (2049, 0.5)],
)
def test_value_types_are_joined_without_loss(one, other, monkeypatch):
    monkeypatch.setattr(sl.kernels, "backend_for", lambda device: sl.kernels.portable)
    atlas = sl.concat([sl.load(np.array([[x]]), device="cpu") for x in (one, other)])
    assert atlas.to_scipy().data.tolist() == [one, other]


def test_values_that_no_type_holds_are_refused():
    with pytest.raises(sl.FormatError, match="no type holds"):
        sl.concat([sl.load(np.array([[x]]), device="cpu") for x in (2**60 + 1, 0.5)])


@pytest.mark.parametrize("copied_bytes", [0, 1 << 20])
def test_obsm_and_saving(copied_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_COPIED_BYTES", copied_bytes)
    atlas, table = joined("all", "cpu", tmp_path)
    first = np.concatenate([study(0), study(1, high=300), study(3)])[:, :2]
    first = np.insert(first, 28, study(2, 5, 35).to_numpy()[:, :2], axis=0)
    for batch in sl.SparseLoader(atlas, 16, shuffle=True, obsm=["first"]):
        np.testing.assert_array_equal(batch["first"], first[batch["index"]])
    atlas.save(tmp_path / "whole")
    for store in (atlas, sl.load(tmp_path / "whole", device="cpu")):
        np.testing.assert_array_equal(store[:], table[atlas.var.index])
        np.testing.assert_array_equal(store.obsm["first"], first)
        np.testing.assert_array_equal(store.take([40, 3]).obsm["first"], first[[40, 3]])
        assert store.obs["part"].cat.categories.tolist() == [*"0123"]
    with pytest.raises((ValueError, OSError)):
        atlas.select_columns([0], copy=False).save(tmp_path / "1", overwrite=True)
    assert sl.load(tmp_path / "1", device="cpu").shape == (14, 30)


def test_a_run_resumes_and_workers_give_the_same(tmp_path):
    atlas, _ = joined("all", "cpu", tmp_path)
    whole, stopped, resumed = (sl.SparseLoader(atlas, 8, shuffle=True) for _ in range(3))
    expected = list(whole)
    deque(islice(stopped, 2), 0)
    resumed.load_state_dict(stopped.state_dict())
    torch.testing.assert_close(list(resumed), expected[2:])
    loader = sl.SparseLoader(atlas, 8, shuffle=True)
    found = list(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=1))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("tier", ["plain", "packed", "disk", "disk, packed"])
def test_the_python_of_an_epoch_does_not_grow_with_the_parts(tier, tmp_path):
    stores = [store_of(study(n, 4), "cpu", tier, tmp_path / str(n)) for n in range(2)]
    halves = [store_of(study(n, 200), "cpu", tier, tmp_path / f"half{n}") for n in range(2)]

    def calls(parts):
        matrix, events = sl.concat(parts, join="outer")._matrix, []
        rows, out = np.arange(400)[::-1].copy(), torch.empty(400, matrix.shape[1])
        matrix.write_dense(rows, out)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            matrix.write_dense(rows, out)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(stores * 50) <= calls(halves) + 20


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda a: ([],), ValueError, "at least one"),
        (lambda a: (a,), TypeError, "list of stores or a mapping"),
        (lambda a: ([a, "lung.h5ad"],), TypeError, "the part '1' is str"),
        (lambda a: ({1: a, "1": a},), ValueError, "names that tell them apart"),
        (lambda a: ({"lung": a, "gut": store_of(study(1))},), sl.FormatError, "'gut'.*'outer'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sl.concat(*arguments(store_of(study(0))))
    with pytest.raises(ValueError, match="join must be"):
        sl.concat([store_of(study(0))], join="left")


def test_messages_speak_of_no_files_and_no_argument_of_load():
    one = sl.load(np.ones((2, 1)), var=pd.DataFrame(index=["A"]), obsm={"xy": np.ones((2, 2))})
    with pytest.warns(UserWarning, match=r"obsm\['xy'\].*so it is left out\.$"):
        sl.concat([one, sl.load(np.ones((2, 1)), var=one.var)])
    other = sl.load(np.ones((2, 1)), var=pd.DataFrame(index=["B"]))
    for join in (None, "inner"):
        with pytest.raises(sl.FormatError) as caught:
            sl.concat([one, other], join=join)
        assert "file" not in str(caught.value)
