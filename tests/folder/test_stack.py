"""Rows of many folders are read in one go, with every check that one folder's get."""

import os

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from sparseloader.folder import files, rows
from sparseloader.folder.stack import DiskStack
from sparseloader.kernels.memory import Recycler
from tests.matrices import counts

TABLES = [counts(20, width, 0.4, seed=width).toarray() for width in (30, 12, 25)]


@pytest.fixture(params=["held open", "opened for each read"], autouse=True)
def descriptors(request, monkeypatch):
    if request.param != "held open":
        monkeypatch.setattr(files, "held_open", lambda path: None)
    return request.param


@pytest.fixture(params=["plain", "packed"])
def atlas(request, tmp_path):
    def convert(number, table, **options):
        var = pd.DataFrame(index=[f"g{n}" for n in range(table.shape[1])])
        packed = request.param == "packed"
        return sl.convert(table, tmp_path / str(number), var=var, packed=packed, **options)

    stores = [sl.load(convert(n, t), device="cpu", mmap=True) for n, t in enumerate(TABLES)]
    store = sl.concat(stores, join="outer")
    store.convert = convert
    return store


def expected():
    return np.vstack([np.pad(table, [(0, 0), (0, 30 - table.shape[1])]) for table in TABLES])


def test_no_part_is_asked_and_no_file_stays_open(atlas, monkeypatch):
    atlas[:]
    monkeypatch.setattr(rows.OnDisk, "take", lambda *_: pytest.fail("a part was asked"))
    n_open = len(os.listdir("/dev/fd"))
    for chosen in (slice(None), [59, 1, 21, 20, 19, 3, 41]):
        np.testing.assert_array_equal(atlas[chosen], expected()[chosen])
    assert len(os.listdir("/dev/fd")) <= n_open


@pytest.mark.parametrize("damage", ["a bit", "cut"])
def test_damage_is_an_error_that_names_the_part(atlas, tmp_path, damage):
    atlas[:]
    path = next(p for n in ("data", "words") if (p := tmp_path / "1" / f"{n}.npy").exists())
    before = path.stat()
    with open(path, "r+b") as file:
        if damage == "cut":
            file.truncate(before.st_size - 4)
        else:
            byte = path.read_bytes()[-4]
            file.seek(-4, os.SEEK_END)
            file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(sl.FormatError, match=r"damaged|truncated|cut short") as raised:
        atlas[:]
    assert str(tmp_path / "1") in str(raised.value)


def test_a_replaced_part_is_never_read_for_the_old_one(atlas, descriptors):
    """Its first rows, and so their checksums, are the same."""
    atlas[:]
    table = TABLES[2].copy()
    table[-1] = 2 * table[-1]
    atlas.convert(2, table, overwrite=True)
    if descriptors == "held open":
        np.testing.assert_array_equal(atlas[:], expected())
    else:
        with pytest.raises(sl.FormatError, match="replaced"):
            atlas[[0, 40]]


def test_a_column_past_the_parts_own_width_is_noticed(atlas):
    """It would be within the widest part's, and a kernel would look for it outside the map."""
    stack = DiskStack(atlas._matrix.layout.leaves)
    arguments = (np.array([0, 1]), np.array([2, 2]), Recycler(atlas.device).empty)
    stack.take(*arguments)
    assert stack._read(*arguments) is not None
    stack._widths[1] -= 1
    assert stack._read(*arguments) is None
