import pytest

from sparseloader.ops import blockwise
from sparseloader.store.matrix import Matrix


@pytest.fixture(params=["sparse", "dense"])
def route(request, backend, device, monkeypatch):
    """Forces each way of multiplying, on each back end, with a few rows to a block."""
    monkeypatch.setitem(blockwise.DENSE_FROM, device.type, 2 if request.param == "sparse" else 0)
    monkeypatch.setattr(blockwise, "BLOCK_CELLS", 900)


@pytest.fixture
def small_blocks(monkeypatch):
    blocks = Matrix.blocks
    monkeypatch.setattr(
        Matrix, "blocks", lambda self, rows=None, **_: blocks(self, rows, max_nnz=100)
    )
