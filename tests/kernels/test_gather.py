import mmap
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sparseloader.kernels import backend_for, portable
from sparseloader.kernels.csr import OUTPUT_TYPES, VALUE_TYPES, Csr
from sparseloader.kernels.form import Form
from tests.kernels.reference import (
    TOLERANCE,
    apply_form,
    as_csr,
    as_scipy,
    random_form,
    random_rows,
)
from tests.matrices import as_numpy

F32 = torch.float32
NARROW = st.sampled_from(
    [1, 2, 7, 15, 16, 17, 33, 255, 1023, 1025, 2047, 2049, 4099, 33_001, 65_536]
)
WIDE = st.sampled_from([65_537, 70_001])
SEEDS = st.integers(0, 2**32)
GUARD = 77

# Each pair takes the CPU back end seconds to compile. Reading and writing are independent in the
# kernels, so every value type meets one output type, and counts meet them all.
TYPE_PAIRS = [(torch.uint8, dtype) for dtype in OUTPUT_TYPES] + [
    (value, F32) for value in VALUE_TYPES[1:]
]


@pytest.fixture(params=["in place", "streamed", "half streamed", "portable"])
def kernels(request, device, monkeypatch):
    """Every way to gather on `device`."""
    if "streamed" in request.param:
        if device.type != "cpu":
            pytest.skip("only the CPU streams")
        module = import_module("sparseloader.kernels.cpu.gather")
        share = 1.0 if request.param == "streamed" else 0.5
        monkeypatch.setattr(module, "CACHED_BYTES", 0)
        monkeypatch.setattr(module.Streaming, "SHARES", ((share, 1.0),))
        monkeypatch.setattr(module, "_streaming", lambda *_: module.Streaming())
    return portable if request.param == "portable" else backend_for(device)


def gathered(kernels, csr, rows, dtype=F32, form=None, real=F32, offset=0):
    """The rows, written between guards into memory that starts `offset` elements off alignment."""
    size = len(rows) * csr.n_columns
    memory = torch.full((size + 128,), GUARD, dtype=dtype, device=csr.device)
    out = memory[32 + offset :][:size].view(len(rows), csr.n_columns)
    kernels.gather(csr, form or Form(), dtype, real)(
        torch.tensor(rows, dtype=torch.int64, device=csr.device), out
    )
    assert (memory[: 32 + offset] == GUARD).all()
    assert (memory[32 + offset + size :] == GUARD).all()
    return out


def check_raw(kernels, device, value_type, dtype, n_columns, seed):
    rng = np.random.default_rng(seed)
    arrays = random_rows(rng, 7, n_columns, value_type)
    rows = rng.integers(-7, 7, rng.integers(0, 12)).tolist()
    out = gathered(
        kernels, as_csr(*arrays, n_columns, device), rows, dtype, offset=int(rng.integers(32))
    )
    expected = torch.from_numpy(as_scipy(*arrays, n_columns)[rows].toarray()).to(dtype)
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize(("value_type", "dtype"), TYPE_PAIRS, ids=str)
@settings(max_examples=15)
@given(n_columns=NARROW, seed=SEEDS)
@example(n_columns=65_536, seed=1)
def test_raw_rows_equal_scipys(kernels, device, value_type, dtype, n_columns, seed):
    check_raw(kernels, device, value_type, dtype, n_columns, seed)


@settings(max_examples=10)
@given(n_columns=WIDE, seed=SEEDS)
def test_more_columns_than_16_bits_hold(kernels, device, n_columns, seed):
    check_raw(kernels, device, torch.uint8, F32, n_columns, seed)


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@given(n_columns=NARROW, seed=SEEDS)
def test_any_form_equals_numpys(kernels, device, dtype, n_columns, seed):
    rng = np.random.default_rng(seed)
    arrays, form = (
        random_rows(rng, 6, n_columns, torch.uint8),
        random_form(rng, 6, n_columns, device),
    )
    rows = rng.integers(-6, 6, 5).tolist()
    real = torch.float64 if dtype == torch.float64 else F32
    out = gathered(
        kernels, as_csr(*arrays, n_columns, device), rows, dtype, form, real, int(rng.integers(32))
    )
    expected = apply_form(form, as_scipy(*arrays, n_columns).toarray())[rows]
    np.testing.assert_allclose(
        as_numpy(out), expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[real] * 2
    )


def test_a_row_out_of_range_is_zeros_even_with_a_fill(kernels, device):
    csr = as_csr(np.array([0, 1]), np.array([2]), np.array([5], np.uint8), 4, device)
    form = Form(shift=torch.ones(4, dtype=torch.float64, device=device))
    out = gathered(kernels, csr, [1, 0, -2, 2**63 - 1, -(2**63), -1], form=form)
    assert out.tolist() == [[0] * 4, [1, 1, 6, 1], [0] * 4, [0] * 4, [0] * 4, [1, 1, 6, 1]]


def one_row(values, device):
    n = len(values)
    return as_csr(np.array([0, n]), np.arange(n), values, n, device)


def test_every_float16_is_read_exactly(kernels, device):
    halves = np.arange(1, 1 << 16, dtype=np.uint16).view(np.float16)
    out = gathered(kernels, one_row(halves, device), [0])
    np.testing.assert_array_equal(out[0].cpu().numpy(), halves.astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_short_floats_round_as_in_torch(kernels, device, dtype):
    # Every short float, the halfway point to the next, and the neighbours of both.
    exact = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).float()
    points = torch.cat([exact, exact[:-1] / 2 + exact[1:] / 2, torch.tensor([65_520.0, 3.4e38])])
    values = torch.cat(
        [points, *(points.nextafter(torch.tensor(to)) for to in (torch.inf, -torch.inf))]
    )
    for part in values.split(1 << 16):
        out = gathered(kernels, one_row(part.numpy(), device), [0], dtype)
        torch.testing.assert_close(out[0].cpu(), part.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_log1p_is_accurate_over_the_whole_range(kernels, device, real):
    rng, info = np.random.default_rng(0), np.finfo(real)
    sizes = np.exp(rng.uniform(np.log(info.tiny) + 1, np.log(info.max) - 1, 20_000))
    special = [info.max, np.inf, -np.inf, np.nan, -1, -1.5, -1 + info.epsneg]
    x = np.concatenate([sizes, -sizes[sizes < 1], rng.uniform(-1, 3, 30_000), special]).astype(real)
    dtype = torch.from_numpy(x).dtype
    out = gathered(kernels, one_row(x, device), [0], dtype, Form(log1p=True), dtype)
    with np.errstate(all="ignore"):
        expected = np.log1p(x.astype(np.longdouble)).astype(np.float64)
    np.testing.assert_allclose(as_numpy(out[0]), expected, rtol=2 * info.eps)


def test_clipping_keeps_nan(kernels, device):
    ones = torch.ones(3, dtype=torch.float64, device=device)
    csr = one_row(np.array([np.nan, np.inf, -np.inf], np.float32), device)
    out = gathered(kernels, csr, [0], form=Form(low=-ones, high=ones))
    np.testing.assert_array_equal(as_numpy(out[0]), [np.nan, 1, -1])


def test_large_integers_stay_exact(kernels, device):
    values = np.array([2**31 - 1, -(2**31), 2**24 + 1], np.int32)
    assert (
        gathered(kernels, one_row(values, device), [0], torch.int32)[0].tolist() == values.tolist()
    )


def untouched(count, dtype):
    """Zeros that take address space but no memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags), dtype)


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_offsets_past_32_bits(kernels, device, boundary):
    # Full rows lead up to the boundary, and are never read. One row straddles it.
    width = 1 << 16
    indptr = np.concatenate(
        [np.arange(0, boundary, width), [boundary - 1, boundary + 2, boundary + 4]]
    )
    indices, data = untouched(boundary + 4, np.uint16), untouched(boundary + 4, np.uint8)
    indices[-5:], data[-5:] = [3, 9, 65_535, 0, 4], [1, 2, 3, 4, 5]
    csr = Csr(*map(torch.from_numpy, (indptr, indices, data)), width)
    expected = torch.zeros(2, width)
    expected[0, [0, 4]], expected[1, [3, 9, 65_535]] = (
        torch.tensor([4.0, 5]),
        torch.tensor([1.0, 2, 3]),
    )
    assert torch.equal(gathered(kernels, csr, [-1, -2]), expected)

    taken = torch.empty(2, dtype=torch.uint8)
    kernels.take(csr.indptr, csr.data, torch.tensor([csr.n_rows - 1]), torch.tensor([0, 2]), taken)
    assert taken.tolist() == [4, 5]


@pytest.mark.parametrize("value_type", [torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("large", [0, 0.002, 0.02, 0.9], ids="{:.1%} large".format)
def test_long_rows_of_counts_are_logged_alike_with_and_without_a_table(
    kernels, device, value_type, large
):
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 64, (6, 9000)) * (
        rng.random((6, 9000)) < np.c_[[1, 0.5, 0.1, 0.01] + [0.3] * 2]
    )
    others = [64, 65, 255] if value_type == torch.uint8 else [64, 256, 1025, -1]
    dense = np.where(
        (dense != 0) & (rng.random(dense.shape) < large), rng.choice(others, dense.shape), dense
    )
    x, factors = sp.csr_matrix(dense), rng.uniform(0.1, 0.9, (2, 6))
    arrays = (x.indptr.astype(np.int64), x.indices.astype(np.uint16), x.data)
    indptr, indices, data = (torch.from_numpy(array) for array in arrays)
    csr = Csr(indptr.to(device), indices.to(device), data.to(value_type).to(device), 9000)
    before, after = torch.from_numpy(factors).to(device)
    form, rows = Form(row_factor=before, log1p=True, row_scale=after), [3, 0, 5, 1, 2, 4]
    out = gathered(kernels, csr, rows, form=form, offset=3).cpu()
    expected = np.log1p(dense * factors[0, :, None]) * factors[1, :, None]
    np.testing.assert_allclose(out, expected[rows], rtol=2e-6)
    by_column = replace(form, column_factor=before.new_ones(9000))
    assert torch.equal(out, gathered(kernels, csr, rows, form=by_column).cpu())


def test_the_fastest_share_is_streamed_until_another_proves_faster():
    streaming = import_module("sparseloader.kernels.cpu.gather").Streaming()
    for best in (1.0, 0.0, 0.5):
        used = []
        for _ in range(streaming.ROUND):
            used.append(streaming.share)
            streaming.record(1 + abs(streaming.share - best))
        assert used.count(best) > 0.95 * len(used)
