import pytest
import torch

import sparseloader as sl
from sparseloader.bench.studies import Studies
from sparseloader.bench.suites import scale
from sparseloader.bench.workloads import Settings

pytest.importorskip("anndata")


def test_a_tiny_run_checks_and_reports_every_step(monkeypatch):
    monkeypatch.setattr(scale, "in_fresh_process", lambda function, *given: function(*given))
    monkeypatch.setattr(scale, "_CONVERTERS", 1)
    large, many = scale.run(Settings(torch.device("cpu"), (), (), torch.float32, 1, 0.00004))
    assert large.case["corpus"].startswith("4,000 rows in 2 parts")
    assert list(large.seconds)[1:] == list(scale._STEPS)
    assert "10 parts: open" in many.seconds
    for figures in (*large.figures().values(), *many.figures().values()):
        assert figures["seconds"] > 0
        assert figures["peak memory, MB"] > 100


def test_parts_in_the_wrong_order_fail_the_check(tmp_path):
    studies, source = Studies(2, 50), tmp_path / "study.h5ad"
    studies.write(source)
    for part, name in enumerate("ac"):
        studies.rewrite(source, part)
        sl.convert(source, tmp_path / "atlas" / name)
    scale._measured(scale._open, tmp_path / "atlas", studies)
    (tmp_path / "atlas/a").rename(tmp_path / "atlas/d")
    with pytest.raises(RuntimeError, match="the result of open is wrong"):
        scale._measured(scale._open, tmp_path / "atlas", studies)
