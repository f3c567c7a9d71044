import pytest
import torch

import sparseloader as sl
from sparseloader.bench.contenders import Job
from sparseloader.bench.suites import thinning
from sparseloader.bench.workloads import Settings
from sparseloader.store.layouts.thinned import Renormalized, Wrapper
from tests.matrices import counts


def test_the_suite_checks_and_times_epochs_and_medians(device, tmp_path):
    (tmp_path / "small.toml").write_text("rows = 100\ncolumns = 200\nnnz_per_row = 30\n")
    settings = Settings(device, (str(tmp_path / "small.toml"),), (32,), repeats=1)
    epochs, medians = (comparison.figures() for comparison in thinning.run(settings))
    ratio = epochs["sparseloader"]["seconds"] / epochs[thinning.PLAIN]["seconds"]
    assert epochs["sparseloader"]["time, x not thinned"] == pytest.approx(ratio)
    assert list(medians) == ["sparseloader", "scipy"]


def compare():
    job = Job(counts(), 30, torch.device("cpu"))
    thinning.compare(job, sl.load(job.matrix, device="cpu"), 1, {})


def test_a_wrong_rate_is_not_timed(monkeypatch):
    monkeypatch.setitem(thinning.RATES, "sparseloader", 0.8)
    with pytest.raises(RuntimeError, match="sparseloader made a wrong draw"):
        compare()


def test_stale_totals_are_not_timed(monkeypatch):
    monkeypatch.setattr(Renormalized, "read_through", Wrapper.read_through)
    with pytest.raises(RuntimeError, match="sparseloader made a wrong batch"):
        compare()
