"""The kernels that read parts, against scipy's product with the map as a matrix."""

import numpy as np
import pytest
import torch

from sparseloader.kernels import cpu, cuda, portable
from sparseloader.kernels.csr import VALUE_TYPES
from sparseloader.kernels.form import Form
from tests.cuda.emulator import emulate
from tests.cuda.exercises.gather import full_form
from tests.kernels.parts_reference import check_gather, check_read, corpus

TYPES = [str(dtype).removeprefix("torch.") for dtype in VALUE_TYPES]
LENGTHS = [0, 1, 3, 40, 1025, 2500]


@pytest.fixture(params=["cpu", "portable", pytest.param("cuda", marks=pytest.mark.emulated)])
def backend(request):
    if request.param == "cuda":
        with emulate("shuffled"):
            yield cuda
    else:
        yield {"cpu": cpu, "portable": portable}[request.param]


def check_both(backend, kinds, n_columns, lengths, **options):
    parts, room, x = corpus(kinds, n_columns, lengths)
    check_read(backend, parts, room, x)
    if backend.gather_parts is not None and not (parts.adds or parts.repeats):
        check_gather(backend, parts, x, Form(), **options)
    return parts, x


def test_every_stored_type_becomes_the_wholes(backend):
    """One part is wide, so that the others' indices are widened too."""
    kinds = [(dtype, packed, 50, "drops") for dtype in TYPES for packed in (False, True)]
    kinds += [("u1", packed, 70_000, "drops") for packed in (False, True)]
    parts, _ = check_both(backend, kinds, 60, [0, 2, 35], dtype=torch.float64)
    assert (parts.value_type, parts.maps.dtype) == (torch.float64, torch.int32)
    kinds = [(dtype, dtype == "f4", 50, "adds") for dtype in ("f2", "f4", "f8", "i1")]
    check_both(backend, [*kinds, ("u1", False, 70_000, "adds")], 60, [0, 2, 35])


@pytest.mark.parametrize("kind", ["moves", "drops", "sorted", "repeats", "adds"])
def test_each_kind_of_map(backend, kind):
    kinds = [("u2", False, 2600, kind), ("u1", True, 2600, kind), ("u1", False, 3000, "none")]
    kinds[0] = ("u1", *kinds[0][1:]) if kind == "adds" else kinds[0]  # its sums are uint16
    parts, x = check_both(backend, kinds, 3000, LENGTHS, shift=3)
    assert (parts.value_type, parts.drops) == (torch.uint16, kind != "moves")
    if backend.gather_parts is not None and kind in ("moves", "drops"):
        rows = torch.rand(x.shape[0], dtype=torch.float64)
        for form in (full_form(*x.shape), Form(row_factor=rows, log1p=True)):
            check_gather(backend, parts, x, form)


def test_many_runs_are_searched(backend):
    check_both(backend, [("u2", False, 4, "drops")] * 70, 5, [2])


def test_streamed_rows_in_order_of_part(monkeypatch):
    """A large batch is streamed, and many maps make it go through the rows part by part."""
    parts, _, x = corpus([("u2", False, 60_000, "moves")] * 3, 60_000, [0, 5, 3000] * 12)
    assert (x.shape[0] + 3) * 60_000 * 4 > 24 << 20
    check_gather(cpu, parts, x, Form(), shift=1)
    check_gather(cpu, parts, x, full_form(*x.shape))


def test_the_last_of_65536_columns_is_not_taken_for_none():
    parts, room, x = corpus([("u1", False, 65_536, "moves")] * 2, 65_536, [65_536])
    assert parts.maps.dtype == torch.int32
    check_read(portable, parts, room, x)


@pytest.mark.parametrize("n_rows", [1, 50])
def test_parts_whose_memory_has_moved_are_still_found(n_rows):
    parts, _, x = corpus([("u2", False, 4, "drops")] * 5, 5, [2, 3], chosen=[9, 3, 4])
    gather = cpu.gather_parts(parts, Form(), torch.float32, torch.float32)
    rows, out = np.resize([2, 0, 1], n_rows), torch.empty(n_rows, 5)
    gather(torch.from_numpy(rows), out)
    for source in parts.sources:
        old = source.data.numpy()
        source.data.share_memory_()
        assert old.ctypes.data != source.data.data_ptr()
        source.data.numpy()[:] = 9
    gather(torch.from_numpy(rows), out)
    np.testing.assert_array_equal(out, 9 * (x[rows].toarray() != 0))
