import json

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.bench import timing
from sparseloader.bench.contenders import Job, sparseloader
from sparseloader.bench.report import Comparison
from sparseloader.bench.suites import busy, features
from sparseloader.bench.synthetic import synthetic_counts
from sparseloader.bench.workloads import built_in, find_workload
from sparseloader.cli import main
from tests.matrices import counts

CPU = torch.device("cpu")


def bench(tmp_path, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(
            ["bench", *map(str, arguments), "--repeats", "1", "--json", str(tmp_path / "out.json")]
        )
    return stop.value.code or json.loads((tmp_path / "out.json").read_text())


@pytest.fixture
def tiny(tmp_path):
    path = tmp_path / "tiny.toml"
    path.write_text("rows = 300\ncolumns = 200\nnnz_per_row = 20\nbatch_sizes = [32]\n")
    return path


def test_the_loader_suite_reports_rates_hardware_and_versions(tiny, tmp_path, device, capsys):
    report = bench(tmp_path, tiny, "--device", device)
    assert report["versions"]["torch"] == torch.__version__
    assert report["hardware"]["threads"] == torch.get_num_threads()
    assert [result["case"]["values"] for result in report["results"]] == ["raw", "normalised"]
    ours = report["results"][0]["contenders"]["sparseloader"]
    assert ours["rows/s"] == pytest.approx(300 / ours["seconds"])
    assert ours["GB/s"] == pytest.approx(300 * 200 * 4 / 1e9 / ours["seconds"])
    assert "% of floor" in capsys.readouterr().out
    race = report["results"][1]["contenders"]
    ratio = race["sparseloader, raw"]["seconds"] / race["sparseloader"]["seconds"]
    assert race["sparseloader"]["x raw"] == pytest.approx(ratio)


def test_the_features_suite_covers_each_tier_output_and_operation(tmp_path, device):
    sp.save_npz(tmp_path / "mine.npz", counts(40, 60))
    options = ("--suite", "features", "--batch-size", 16, "--device", device)
    results = bench(tmp_path, tmp_path / "mine.npz", *options)["results"]
    jobs = {result["case"]["job"]: result["contenders"] for result in results}
    assert list(jobs) == [*features.EPOCHS, "store @ W", *features.OPERATIONS]
    assert {"plain", "packed", "disk", "disk, packed"} < set(jobs["tiers"])
    on_gpu = device.type == "cuda"
    assert ("host" in jobs["tiers"]) == ("peak GPU MB" in jobs["pca"]["sparseloader"]) == on_gpu


@pytest.mark.parametrize("name", features.OPERATIONS)
def test_an_operation_on_other_numbers_is_not_timed(name):
    store = sl.load(counts(40, 60).power(2), device="cpu")
    operation = features.OPERATIONS[name](counts(40, 60).astype(np.float32), store)
    with pytest.raises(RuntimeError, match=f"{name} differs from scipy's"):
        features._time_operation(operation, store, 1, {"job": name})


@pytest.mark.parametrize("name", ["weights", "csr", "ranked", "UCE tokens"])
def test_an_epoch_of_other_numbers_is_not_timed(name):
    job, store = Job(counts().astype(np.float32), 16, CPU), sl.load(counts() * 2, device="cpu")
    with pytest.raises(RuntimeError, match=r"sparseloader .* wrong"):
        features.EPOCHS[name](job, store, 1, {})


def test_the_busy_suite_races_all_threads_against_one(tiny, tmp_path):
    threads = torch.get_num_threads()
    (result,) = bench(tmp_path, tiny, "--suite", "busy")["results"]
    ours, alone = (result["contenders"][name] for name in ("sparseloader", busy.ALONE))
    assert ours["x one thread"] == pytest.approx(alone["seconds"] / ours["seconds"])
    assert (result["case"]["batch"], torch.get_num_threads()) == (128, threads)


def test_the_busy_core_is_freed_after_an_error():
    with pytest.raises(ZeroDivisionError), busy.busy_core() as child:
        1 / (child.poll() is not None)
    assert child.poll() is not None


def test_the_busy_core_is_freed_if_the_benchmark_is_killed():
    with pytest.raises(RuntimeError, match="ended early"), busy.busy_core() as child:  # noqa: PT012
        child.stdin.close()  # as the system would
        child.wait(60)


def test_a_users_own_file(tmp_path):
    sp.save_npz(tmp_path / "mine.npz", -counts())
    (result,) = bench(tmp_path, tmp_path / "mine.npz", "--batch-size", 7)["results"]
    assert result["case"] == {
        "workload": "mine.npz",
        "batch": 7,
        "values": "raw",
        "dtype": "float32",
    }


@pytest.mark.filterwarnings("default")  # the peers warn freely
@pytest.mark.parametrize(
    ("suite", "contender"),
    [
        ("tiers", "packed, block 32"),
        ("training", "sparseloader"),
        ("peers", "torch COO"),
        ("files", "h5ad, CSC"),
    ],
)
def test_other_suites_check_and_time_their_contenders(tiny, tmp_path, device, suite, contender):
    if suite == "files":
        pytest.importorskip("anndata")
    results = bench(tmp_path, tiny, "--suite", suite, "--device", device)["results"]
    assert any(contender in result["contenders"] for result in results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows = ", "not valid TOML"),
        ("rows = 5\ncolumns = 5", "nnz_per_row must be a positive integer"),
        ("rows = 5\ncolumns = 5\nnnz_per_row = 1\nbatch = 3", "unknown keys 'batch'"),
        ("rows = 5\ncolumns = 5\nnnz_per_row = 1\nbatch_sizes = [0]", "batch_sizes must"),
    ],
)
def test_a_bad_workload_is_one_line(tiny, tmp_path, text, message):
    tiny.write_text(text)
    assert message in bench(tmp_path, tiny)


def test_unknown_names_list_the_known(tmp_path):
    assert "'atac', 'atlas', 'forum', 'hvg'" in bench(tmp_path, "atlass")
    assert "Available: loader" in bench(tmp_path, "--suite", "all")


def test_built_in_workloads_have_their_shape_and_density():
    shapes = {name: find_workload(name, 0.005).matrix() for name in built_in()}
    assert {name: m.shape for name, m in shapes.items()} == {
        "atac": (100, 500_000),
        "atlas": (500, 20_000),
        "forum": (50, 30_000),
        "hvg": (1000, 2000),
    }
    matrix = synthetic_counts(4000, 2000, 200)
    assert matrix.has_canonical_format
    assert matrix.nnz / 4000 == pytest.approx(200, rel=0.03)
    assert np.sort(matrix.getnnz(0))[-200:].sum() > 0.3 * matrix.nnz


@pytest.mark.parametrize("normalised", [False, True])
def test_a_wrong_contender_is_not_timed(normalised):
    job = Job(counts(), 16, CPU, normalised=normalised)
    right = sparseloader(job)
    job.check("right", right)
    with pytest.raises(RuntimeError, match="wrong batch"):
        job.check("off", lambda: ((rows, batch * 1.001) for rows, batch in right()))
    with pytest.raises(RuntimeError, match="each row once"):
        job.check("short", lambda: list(right())[:-1])


def test_contenders_take_turns_and_the_first_round_does_not_count(monkeypatch):
    clock, calls = iter([9, 9, 1, 4, 3, 5, 2, 6]), []
    monkeypatch.setattr(timing, "_seconds", lambda run, device: run() or next(clock))
    contenders = {name: lambda name=name: calls.append(name) for name in "ab"}
    assert timing.race(contenders, 3, CPU) == {"a": 2, "b": 5}
    assert calls == list("ab" * 4)


def test_ratios_are_to_the_faster_baseline():
    seconds = {"ours": 2.0, "slow": 12.0, "fast": 8.0, "floor": 1.0}
    figures = Comparison({}, seconds, ("slow", "fast"), "floor").figures()
    assert figures["ours"] == {"seconds": 2, "x baseline": 4, "% of floor": 50}
