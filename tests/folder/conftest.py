import pytest

from sparseloader.folder import files, rows


@pytest.fixture
def small_pieces(monkeypatch):
    """A small folder has many pieces, and its `obsm` arrays of over 500 bytes stay on disk."""
    monkeypatch.setattr(files, "_STEP_BYTES", 128)
    monkeypatch.setattr(files, "PIECE_BYTES", 256)
    monkeypatch.setattr(rows, "_COPY_BYTES", 400)
    monkeypatch.setattr(rows, "RESIDENT_OBSM_BYTES", 500)
