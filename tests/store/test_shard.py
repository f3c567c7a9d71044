import sys

import numpy as np
import pytest
import torch.distributed as dist

import sparseloader as sl
from sparseloader.store.shard import Shard
from tests.cuda.simulated_gpu import simulated_gpu
from tests.matrices import as_numpy, counts
from tests.torchrun import torchrun
from tests.views import normalize_total

MATRIX = counts(203, 41, density=0.4)
DENSE = MATRIX.toarray()
# The last donor's only row lies in one shard.
DONORS = [f"d{row * 4 // 202}" for row in range(203)]


def shares(n_rows, world_size):
    return [Shard.of(n_rows, rank, world_size, "") for rank in range(world_size)]


@pytest.mark.parametrize("n_rows", [0, 1, 5, 1000, 100_003, 2_000_001])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_shares_are_equal_and_hold_each_row_once(n_rows, world_size):
    shards = shares(n_rows, world_size)
    sizes = tuple(len(shard.row_ids) for shard in shards)
    assert max(sizes) - min(sizes) <= 1
    assert all(shard.counts == sizes and (np.diff(shard.row_ids) > 0).all() for shard in shards)
    np.testing.assert_array_equal(
        np.sort(np.concatenate([s.row_ids for s in shards])), np.arange(n_rows)
    )


@pytest.mark.parametrize("period", [1, 2, 4, 64, 256, 50_000])
def test_no_pattern_in_the_file_skews_a_rank(period):
    for shard in shares(2_000_000, 4):
        labels = np.bincount(shard.row_ids // period % 4, minlength=4)
        np.testing.assert_allclose(labels / labels.sum(), 0.25, atol=0.02)


def test_shares_never_change():
    # Saved loader states count rows of these.
    assert Shard.of(20, 1, 3, "").row_ids.tolist() == [2, 3, 6, 10, 13, 17, 19]
    assert Shard.of(10**7, 2, 4, "").row_ids[::500_000].tolist() == [
        0,
        2000096,
        4000192,
        6000096,
        8000192,
    ]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    for name in ("plain", "packed"):
        sl.convert(
            MATRIX,
            root / name,
            packed=name == "packed",
            obs={"donor": DONORS},
            obsm={"xy": DENSE[:, :2]},
        )
    return root


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("plain", {}),
        ("packed", {}),
        ("plain", {"packed": True}),
        ("packed", {"packed": False}),
        ("packed", {"mmap": True}),
    ],
    ids=str,
)
def test_a_shard_is_a_store_of_its_own_rows(folders, device, layout, options):
    seen, steps = [], set()
    for rank in range(3):
        shard = sl.load(folders / layout, shard=(rank, 3), device=device, **options)
        rows = shard.row_ids
        assert (len(shard), shard.nnz) == (len(rows), MATRIX[rows].nnz)
        assert hasattr(shard, "data") == (not options.get("packed", layout == "packed"))
        np.testing.assert_array_equal(as_numpy(shard[:]), DENSE[rows])
        assert shard.take([3, 1]).row_ids.tolist() == rows[[3, 1]].tolist()
        loader = sl.SparseLoader(shard, 16, shuffle=True, obs="donor", obsm="xy")
        assert loader.categories == {"donor": ["d0", "d1", "d2", "d3", "d4"]}
        for batch in loader:
            whole = rows[batch["index"].cpu()]
            np.testing.assert_array_equal(as_numpy(batch["X"]), DENSE[whole])
            np.testing.assert_array_equal(as_numpy(batch["xy"]), DENSE[whole, :2])
            assert [f"d{code}" for code in batch["donor"]] == [DONORS[row] for row in whole]
            seen += whole.tolist()
        assert shard.obs["donor"].tolist() == [DONORS[row] for row in rows]
        steps.add(len(loader))
    assert (sorted(seen), steps) == (list(range(203)), {5})


def test_bad_shards_are_refused(folders):
    for shard, error in [
        ((2, 2), ValueError),
        ((-1, 2), ValueError),
        (1, TypeError),
        ((0.5, 2), TypeError),
    ]:
        with pytest.raises(error, match="shard"):
            sl.load(folders / "plain", shard=shard)
    with pytest.raises(ValueError, match="init_process_group"):
        sl.load(folders / "plain", shard=(0, 2)).scale()


def test_shard_true_needs_a_group_only_under_a_launcher(folders, monkeypatch):
    assert len(sl.load(folders / "plain", shard=True)) == 203
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        sl.load(folders / "plain", shard=True)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("group", "options", "carrier"),
    [
        ("cuda:gloo", {"device": "cpu"}, "cuda"),  # as a bare init_process_group() beside a GPU
        ("cuda:gloo", {"mmap": True}, "cuda"),
        ("cpu:gloo", {"device": "cuda"}, "cpu"),
        ("gloo", {"device": "cuda"}, "cuda cpu"),  # the median is counted on the host
        ("gloo", {"device": "cpu"}, "cpu"),
    ],
    ids=str,
)
def test_sums_travel_on_a_device_that_the_group_has(folders, monkeypatch, group, options, carrier):
    """The group is real. The other rank is not: it holds the same rows as this one."""
    carriers = set()

    def all_reduce(tensor):
        dist.group.WORLD._get_backend(tensor.device)  # raises as the real one would
        carriers.add(tensor.device.type)
        tensor *= 2

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(group, store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        monkeypatch.setattr(dist, "all_reduce", all_reduce)
        monkeypatch.setattr(dist, "all_gather_object", lambda items, item: None)
        with simulated_gpu():
            shard = sl.load(folders / "plain", shard=True, **options)
            total = sl.ops.column_stats(shard.normalize_total()).sum
            assert total.device == shard.device
            total = total.cpu()
    finally:
        dist.destroy_process_group()
    own = DENSE[shard.row_ids].astype(float)
    np.testing.assert_allclose(total, 2 * normalize_total(own).sum(0))
    assert carriers == set(carrier.split())


JOB = """
import sys, numpy as np, torch.distributed as dist, sparseloader as sl
from importlib.util import find_spec
from tests.torchrun import report

def fitted(store):
    ids = store.row_ids
    logged = store.normalize_total().log1p()
    stats, pca = sl.ops.column_stats(logged), sl.ops.pca(logged.scale(), 3)
    some = np.flatnonzero(ids == 2).tolist() + np.flatnonzero(ids == 9).tolist()  # a rank has none
    # Each rank may keep its own share of these in another type.
    mixed = (store.sqrt() + store.binarize(threshold=1) * store).tfidf(sublinear_tf=True, norm="l1")
    recipe = sl.ops.Recipe(logged.sqrt().normalize("max").scale())
    results = [
        sl.ops.column_stats(mixed.scale(fit_rows=some)).sum,
        sl.ops.column_stats(recipe.apply_to(store)).var,
        stats.mean, stats.var, stats.nnz, pca.explained_variance, pca.components.abs(),
        sl.ops.aggregate(store, "donor", "mean"), sl.ops.highly_variable(logged, 10),
        sl.ops.highly_variable(logged.take(ids < 202), 10, batch_key="donor"),
        sl.ops.column_stats(store.tfidf()).sum, sl.ops.column_stats(store.scale(fit_rows=some)).sum,
    ]
    for key in (None, "donor") if find_spec("skmisc") else ():
        results.append(sl.ops.highly_variable(store, 10, "seurat_v3", batch_key=key, span=1))
    return [result.tolist() for result in results]

dist.init_process_group("gloo")
shard = sl.load(sys.argv[1], shard=True, device="cpu")
loader = sl.SparseLoader(shard, 16, shuffle=True, rows=shard.obs["donor"] != "d1")
rows = [shard.row_ids[batch["index"].numpy()].tolist() for batch in loader]
report({"shard": fitted(shard), "whole": fitted(sl.load(sys.argv[1], device="cpu")), "rows": rows})
"""


def test_under_torchrun_statistics_cover_all_ranks(folders, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(JOB)
    reports = torchrun(script, folders / "packed", ranks=3, folder=tmp_path)
    for report in reports:
        assert report["shard"] == reports[0]["shard"]
        for ours, whole in zip(report["shard"], report["whole"], strict=True):
            np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-5)
    assert len({len(report["rows"]) for report in reports}) == 1
    rows = sorted(row for report in reports for batch in report["rows"] for row in batch)
    assert rows == [row for row in range(203) if DONORS[row] != "d1"]
