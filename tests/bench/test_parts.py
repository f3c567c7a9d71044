from dataclasses import replace

import pytest

import sparseloader as sl
from sparseloader.bench.suites import parts
from sparseloader.bench.workloads import Settings


@pytest.fixture
def settings(tmp_path, device, monkeypatch):
    monkeypatch.setattr(parts, "N_PARTS", 3)
    workload = tmp_path / "tiny.toml"
    workload.write_text("rows = 60\ncolumns = 90\nnnz_per_row = 9\nbatch_sizes = [16]")
    return Settings(device, (str(workload),), repeats=1)


def test_both_targets_are_timed_against_their_baselines(settings):
    results = list(parts.run(settings))
    pairs = {(*result.baselines, name) for result in results for name in list(result.seconds)[1:]}
    assert pairs == {(parts.ONE, parts.MANY), (parts.WHOLE, parts.VIEW)}
    assert {result.case.get("from") for result in results} >= {"device", "disk, warm"}


def test_parts_in_the_wrong_order_are_not_timed(settings, monkeypatch):
    monkeypatch.setattr(parts, "_joined", sl.concat)
    with pytest.raises(RuntimeError, match="its own order made a wrong batch"):
        list(parts.run(replace(settings, batch_sizes=(8,))))
