from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

from sparseloader.kernels import cpu
from sparseloader.kernels.cpu import gather_packed
from sparseloader.kernels.cpu.pack import pack
from sparseloader.kernels.form import Form
from tests.kernels import packed_reference as reference
from tests.kernels.reference import TOLERANCE, apply_form, as_csr, random_form

# Decoders see only a value's size. Each pair of sizes takes the CPU back end seconds to compile.
SIZES = [
    (65_536, torch.uint8),
    (65_536, torch.float16),
    (3000, torch.int32),
    (3000, torch.int64),
    (500_000, torch.uint8),
]


@pytest.mark.parametrize("renumbered", [False, True])
@pytest.mark.parametrize(("n_columns", "value_type"), SIZES, ids=str)
def test_every_width_and_row_length(backend, device, n_columns, value_type, renumbered):
    reference.check_unpack(backend, device, n_columns, value_type, renumbered)


@pytest.mark.parametrize("n_columns", [1, 2, 63, 64, 65, 65_537])
def test_widths_at_the_bitmap_s_edges(backend, device, n_columns):
    reference.check_unpack(backend, device, n_columns, torch.uint8, True)


def test_the_widest_matrix(backend, device):
    reference.check_unpack(backend, device, 2**31, torch.uint8, False)


@pytest.mark.parametrize("bits", [16, 31])
def test_every_width_of_gap(backend, device, bits):
    rows = [([*range(lane), *range(2**w - 1 + lane, 2**w + 69)], [1] * 70)
            for w in range(bits) for lane in (0, 13, 31)]  # fmt: skip
    packed = reference.encode(rows, 2**bits, torch.uint8, device=device)
    assert reference.unpacked(backend, packed, range(len(rows))) == reference.canonical(rows)


@pytest.mark.parametrize("chosen", [[], [0, 0]])
def test_no_entries(backend, device, chosen):
    packed = reference.encode([([], [])], 5, torch.uint8, device=device)
    assert reference.unpacked(backend, packed, chosen) == ([], [])


def test_offsets_past_32_bits():
    reference.check_far_offsets(cpu)


def test_threads_keep_their_scratch_apart():
    rows, columns = reference.random_rows(3000, 1), reference.permutation(3000)
    chosen = np.random.default_rng(0).integers(len(rows), size=600)
    packed = reference.encode(rows, 3000, torch.uint8, columns)
    expected = reference.canonical([rows[i] for i in chosen], columns)
    assert reference.unpacked(cpu, packed, chosen) == expected


@pytest.mark.parametrize("value_type", [torch.uint8, torch.uint16], ids=str)
def test_vectors_never_read_past_the_last_word(value_type):
    for length in (1, 31, 32, 33, 64):
        for width in range(8 * value_type.itemsize):
            rows = [(list(range(0, 3 * length, 3)), [2**width] * length)]
            packed = reference.encode(rows, 300, value_type)
            packed = replace(packed, words=reference.before_a_guard_page(packed.words))
            assert reference.unpacked(cpu, packed, [0]) == reference.canonical(rows)


@pytest.mark.parametrize(("n_columns", "value_type"), [*SIZES, (2**31, torch.uint8)], ids=str)
def test_the_packer_writes_the_reference_s_bytes(n_columns, value_type):
    rows = reference.random_rows(n_columns, value_type.itemsize)
    expected = reference.encode(rows, n_columns, value_type)
    ranks, bits = reference.canonical(rows)
    values = np.array(bits, f"u{value_type.itemsize}")
    word_offsets, words = pack(
        as_csr(expected.indptr.numpy(), np.array(ranks), values, n_columns, "cpu")
    )
    assert word_offsets.tolist() == expected.word_offsets.tolist()
    assert words.tolist() == expected.words.tolist()
    assert reference.decode(expected) == rows


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("n_columns", "value_type", "dtype"),
    [
        (1, torch.uint8, torch.float32),
        (37, torch.uint8, torch.float32),
        (3001, torch.uint8, torch.float32),
        (70_001, torch.uint8, torch.float32),
        (3001, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_the_fused_gather(monkeypatch, n_columns, value_type, dtype, streamed):
    if streamed:
        monkeypatch.setattr(import_module("sparseloader.kernels.cpu.gather"), "STREAM_BYTES", 0)
    rng, rows = np.random.default_rng(n_columns), reference.random_rows(n_columns, 1)
    if value_type == torch.float16:
        rows = [(ranks, [b + 0x3C00 for b in bits]) for ranks, bits in rows]  # 1 to 1.25
    n_rows = len(rows)
    chosen = np.array([*rng.permutation(n_rows), -1, n_rows, -n_rows, -n_rows - 1, 2**63 - 1, 3])
    valid = (chosen >= -n_rows) & (chosen < n_rows)
    for trial in range(6):
        columns = reference.permutation(n_columns) if trial % 2 else ()
        packed = reference.encode(rows, n_columns, value_type, columns)
        indices, bits = reference.canonical(rows, columns)
        values = np.array(bits, np.uint16).view(np.float16) if value_type.itemsize == 2 else bits
        dense = np.zeros((n_rows, n_columns))
        dense[np.repeat(np.arange(n_rows), packed.indptr.diff().numpy()), indices] = values
        form = Form() if trial < 2 else random_form(rng, n_rows, n_columns, "cpu")
        expected = apply_form(form, dense)[chosen % n_rows] * valid[:, None]

        memory = torch.full((expected.size + 128,), 77, dtype=dtype)
        out = memory[32 + trial :][: expected.size].view(expected.shape)
        gather_packed(packed, form, dtype, torch.float32)(torch.tensor(chosen), out)
        tolerance = 0 if form.is_identity else TOLERANCE[dtype]
        expected = torch.from_numpy(expected).to(dtype)
        torch.testing.assert_close(out, expected, rtol=tolerance, atol=4 * tolerance)
        out.fill_(77)
        assert (memory == 77).all()
