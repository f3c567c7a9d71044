from importlib.util import find_spec

import pytest

from sparseloader.bench.suites import ops
from sparseloader.bench.workloads import Settings


@pytest.fixture
def settings(device, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "_GENES", 100)
    (tmp_path / "small.toml").write_text("rows = 300\ncolumns = 500\nnnz_per_row = 80\n")
    return Settings(device, (str(tmp_path / "small.toml"),), (64,), repeats=1)


def test_the_suite_checks_and_times_three_jobs(settings):
    pytest.importorskip("anndata")
    product, recipe, loader = (comparison.figures() for comparison in ops.run(settings))
    assert list(product) == ["sparseloader", "scipy", "torch CSR"]
    assert ("scanpy" in recipe) == bool(find_spec("scanpy"))
    assert all(figures["peak MB"] > 0 for figures in recipe.values())
    assert loader["logged"]["x baseline"] == 1


def test_a_wrong_product_is_not_timed(settings, monkeypatch):
    matmul = ops.ops.matmul
    monkeypatch.setattr(ops.ops, "matmul", lambda a, b: matmul(a, b).flip(0))
    with pytest.raises(RuntimeError, match="sparseloader's product differs"):
        next(ops.run(settings))
