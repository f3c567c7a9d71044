import pytest
import torch

from sparseloader.bench import timing
from sparseloader.bench.suites import cold
from sparseloader.bench.workloads import Settings


def test_the_cold_suite_compares_a_large_folder_with_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_A_REPEAT", 0)
    (path := tmp_path / "tiny.toml").write_text(
        "rows = 100\ncolumns = 50\nnnz_per_row = 5\nbatch_sizes = [32]\n"
    )
    epoch, read = cold.run(Settings(torch.device("cpu"), (str(path),), (), torch.float32, 1, 1.0))
    assert (epoch.case["rows"], read.case["job"]) == (1000, "plain read")
    one, ten, large = epoch.figures().values()
    assert large["x one"] == pytest.approx(large["seconds"] / one["seconds"])
    assert large["x a tenth of ten"] == pytest.approx(10 * large["seconds"] / ten["seconds"])
