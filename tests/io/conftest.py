import pytest

from sparseloader.io import arrays, sorting
from sparseloader.io.readers import hdf5, svmlight, text


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a small matrix cross many boundaries of blocks, runs and chunks of text."""
    monkeypatch.setattr(arrays, "BLOCK_NNZ", 50)
    monkeypatch.setattr(arrays, "_MAX_CHUNK_NNZ", 64)
    monkeypatch.setattr(arrays, "BAND_BYTES", 2000)
    monkeypatch.setattr(sorting, "BLOCK_NNZ", 70)
    monkeypatch.setattr(sorting, "_BUCKETS", 16)
    monkeypatch.setattr(sorting, "_SPOOLED_BYTES", 500)
    monkeypatch.setattr(hdf5, "_MIN_DIRECT_BYTES", 0)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(svmlight, "KEPT_NNZ", 100)
