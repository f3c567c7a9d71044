import numpy as np
import pytest
import torch

from sparseloader.bench.suites import annotations
from sparseloader.bench.workloads import Settings


def test_a_tiny_run_measures_every_job(monkeypatch):
    monkeypatch.setattr(annotations, "in_fresh_process", lambda job, *given: job(*given))
    for name, small in (("_GENES", 16), ("_LABELS", (2, 3, 5)), ("_ROWS_A_FILE", 3)):
        monkeypatch.setattr(annotations, name, small)
    by_rows, by_files = annotations.run(Settings(torch.device("cpu"), (), (), torch.float32, 1, 0))
    assert by_rows.case == {"rows": "128 and 1,280"}
    assert all("bytes a row" in by_rows.figures()[name] for name in annotations._JOBS)
    assert all("MB a file" in by_files.figures()[name] for name in ("convert", "load"))


def test_other_annotations_are_refused():
    rows = np.arange(200)
    with pytest.raises(RuntimeError, match="doesn't hold"):
        annotations._check(annotations.annotations_of(rows + 1), rows)
