import pytest
import torch

from sparseloader.bench.suites import functions
from sparseloader.bench.workloads import Settings


def test_the_suite_checks_and_times_its_jobs(tmp_path, monkeypatch):
    pytest.importorskip("skmisc")
    monkeypatch.setattr(functions, "_GENES", 100)
    (tmp_path / "small.toml").write_text("rows = 300\ncolumns = 500\nnnz_per_row = 80\n")
    settings = Settings(torch.device("cpu"), (str(tmp_path / "small.toml"),), repeats=1)
    assert [found.baselines for found in functions.run(settings)] == 3 * [("scipy",)] + [
        ("scanpy",)
    ]
    monkeypatch.setattr(functions.CSRStore, "sqrt", lambda store: store * 2)
    with pytest.raises(RuntimeError, match="differs from scipy's"):
        next(functions.run(settings))
