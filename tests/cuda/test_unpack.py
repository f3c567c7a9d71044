"""The shipped decoder on the CPU, against the format's reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels import cuda
from sparseloader.kernels.csr import Csr
from sparseloader.kernels.cuda import runtime
from sparseloader.store.layouts.packing import pack
from sparseloader.store.matrix import Matrix
from tests.cuda.emulator import KernelFault, emulate
from tests.cuda.exercises.unpack import exercise
from tests.kernels import packed_reference as reference
from tests.kernels.packed_reference import check_unpack
from tests.matrices import counts

pytestmark = pytest.mark.emulated

SHORT = [0, 1, 33, 300]


@pytest.mark.parametrize("renumbered", [False, True])
@pytest.mark.parametrize(
    "value_type", [torch.uint8, torch.float16, torch.int32, torch.int64], ids=str
)
def test_every_width_and_row_length(launches, value_type, renumbered):
    check_unpack(cuda, "cpu", 65_536, value_type, renumbered)
    assert len(launches) == 1


def test_64_bit_fields_stay_in_bounds():
    with emulate("address"):
        check_unpack(cuda, "cpu", 3000, torch.float64, True, [2100, 5])


@pytest.mark.parametrize(
    ("n_columns", "tiles"), [(1, 1), (33, 1), (131_072, 1), (131_073, 2), (500_000, 4)]
)
def test_tile_edges(launches, n_columns, tiles):
    check_unpack(cuda, "cpu", n_columns, torch.uint16, True, SHORT)
    assert launches[0][1] == (len(SHORT) + 3) * tiles


def test_full_rows_over_many_tiles_in_a_split_grid(launches, monkeypatch):
    monkeypatch.setattr(cuda.launchers, "TILE_COLUMNS", 64)
    monkeypatch.setattr(runtime, "MAX_BLOCKS", 11)
    check_unpack(cuda, "cpu", 300, torch.uint8, True, SHORT)
    assert [blocks for _, blocks in launches] == [10, 10, 10, 5]


def test_a_loader_unpacks_many_batches_in_one_launch():
    x = counts(60, 150, 0.4)
    plain = sl.load(x, device="cpu")
    store = plain._with(Matrix(pack(lambda: [plain._matrix.layout.csr], 150, plain.device)))
    with emulate("shuffled") as launches:
        batches = list(sl.SparseLoader(store, 16, shuffle=True))
    assert [name.startswith("unpack") for name, _ in launches].count(True) == 1
    assert len(batches) == 4
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], x[batch["index"].numpy()].toarray())


def test_offsets_past_32_bits(launches):
    reference.check_far_offsets(cuda)


def test_rows_without_entries_need_no_launch(launches):
    packed = reference.encode([([], [])], 5, torch.uint8)
    assert reference.unpacked(cuda, packed, [0, 0]) == ([], [])
    assert not launches


def test_reading_a_word_too_many_is_caught():
    def edit(name, source):
        return source.replace("words[(bit + width - 1) / 32]", "words[bit / 32 + 1]")

    with emulate("address", edit), pytest.raises(KernelFault, match="heap-buffer-overflow"):
        exercise("cpu")


def test_the_launcher_refuses_what_the_kernel_would_misread():
    packed, rows = reference.encode([([1, 3], [1, 1])], 5, torch.uint8), torch.tensor([0])
    out = Csr(packed.indptr, torch.empty(2, dtype=torch.uint16), torch.empty(2).byte(), 5)
    wrong = [
        (rows.int(), out),
        (rows.repeat(2), out),
        (rows.to("meta"), out),
        (rows, replace(out, data=torch.empty(2))),
        (rows, replace(out, data=torch.empty(4, dtype=torch.uint8)[::2])),
        (rows, replace(out, indices=torch.empty(2, dtype=torch.int32))),
    ]
    with emulate("forward") as launches:
        for arguments in wrong:
            with pytest.raises(ValueError, match=r"unpack needs|a kernel"):
                cuda.unpack(packed, *arguments)
    assert not launches
