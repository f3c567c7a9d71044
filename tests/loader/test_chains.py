"""Random chains of tier, layout, view, sampler and output, against numpy on the dense matrix."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from tests import views
from tests.matrices import as_numpy, counts


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_store(rng, device, folder):
    shape = pick(rng, 6, 37, 150), pick(rng, 2, 17, 700)
    x = counts(*shape, pick(rng, 0.05, 0.6), int(rng.integers(99)), pick(rng, 3, 200))
    packed, tier = pick(rng, False, True), pick(rng, "device", "host", "disk", "shard")
    if tier in ("device", "host"):
        return sl.load(x, packed=packed, device="cpu" if tier == "host" else device), x.toarray()
    options = (
        {"mmap": True} if tier == "disk" else {"shard": (0, 1), "mmap": pick(rng, True, False)}
    )
    return sl.load(sl.convert(x, folder, packed=packed), device=device, **options), x.toarray()


def random_view(rng, store, x):
    """Steps that keep zeros, in any order that fuses, and then perhaps some that don't."""
    logged = False
    for _ in range(rng.integers(6)):
        (n_rows, n_columns), step = x.shape, rng.integers(9)
        rows, columns = rng.integers(n_rows, size=n_rows + 3), rng.integers(n_columns, size=9)
        by_row, by_column = (rng.choice([0, 0.3, 1, 2.5], n) for n in ((n_rows, 1), n_columns))
        if step == 0:
            store, x = store.take(rows), x[rows]
        elif step == 1:
            store, x = store.select_columns(columns, by="number"), x[:, columns]
        elif step == 2:
            store, x = store.normalize_total(fit_rows=rows), views.normalize_total(x, None, rows)
        elif step == 3:
            store = store.materialize() if logged else store
            store, x, logged = store.log1p(), np.log1p(x), True
        elif step == 4:
            store, x, logged = store.binarize(), 1.0 * (x != 0), False
        elif step == 5:
            store, x = store.tfidf(), views.tfidf(x)
        elif step == 6:
            store, x = store * by_row, x * by_row
        elif step == 7:
            store, x = store * by_column, x * by_column
        else:
            store, x, logged = store.materialize(), x, False
    if rng.random() < 0.25:
        shift = rng.normal(size=x.shape[1])
        return (store - shift) * -2, (x - shift) * -2, False
    return store, x, True


def assert_ranked(batch, expected, length):
    columns, values, mask = (as_numpy(part) for part in batch)
    for k, row in enumerate(expected):
        count = min(length, np.count_nonzero(row))
        assert mask[k].tolist() == [1] * count + [0] * (length - count)
        chosen = columns[k, :count].astype(int)
        assert len(set(chosen)) == count
        for ours in (values[k, :count], row[chosen]):
            np.testing.assert_allclose(ours, -np.sort(-row)[:count], rtol=1e-5)
        assert not np.r_[columns[k, count:], values[k, count:]].any()


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_gives_numpys_rows(seed, device, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloader.loader.batches.FETCHED_NNZ", 900)
    monkeypatch.setattr("sparseloader.store.window.CPU_PIECE_NNZ", 300)
    monkeypatch.setattr("sparseloader.store.window.DEVICE_PIECE_NNZ", 300)
    rng = np.random.default_rng(seed)
    store, x = random_store(rng, device, tmp_path / "store")
    store, x, is_sparse = random_view(rng, store, x.astype(np.float64))
    output = pick(rng, "dense", "csr", "ranked") if is_sparse else "dense"
    rows = pick(rng, np.arange(len(x)), rng.permutation(len(x))[: len(x) // 2])
    order = pick(rng, {}, {"block_size": 3}, {"weights": rng.random(len(x))}, {"shuffle": False})
    options = {"shuffle": True, "seed": seed, "rows": rows, "device": device, **order}
    options |= {"output": output, "max_length": 5 if output == "ranked" else None}

    seen = []
    for batch in sl.SparseLoader(store, pick(rng, 1, 7, 64), world_size=1, **options):
        index = batch["index"].tolist()
        seen += index
        if output == "ranked":
            assert_ranked(batch["X"], x[index], 5)
            continue
        np.testing.assert_allclose(as_numpy(batch["X"].to_dense()), x[index], 1e-5, 1e-5)
        if output == "csr":
            assert len(batch["X"].values()) == np.count_nonzero(x[index])
    assert len(seen) == len(rows)
    assert set(seen) <= set(rows) if "weights" in order else set(seen) == set(rows)
    np.testing.assert_allclose(as_numpy(store[rows]), x[rows], 1e-5, 1e-5)
    weight = torch.ones(x.shape[1], device=store.device)
    np.testing.assert_allclose(as_numpy(store @ weight), x.sum(1), 1e-4, 1e-3)
