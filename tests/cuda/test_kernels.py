"""The shipped kernels on the CPU, in each thread order, against scipy, numpy and torch."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from sparseloader.kernels import cuda
from sparseloader.kernels.csr import OUTPUT_TYPES, VALUE_TYPES, Csr
from sparseloader.kernels.cuda import launchers, runtime
from sparseloader.kernels.form import Form
from tests.cuda import exercises
from tests.cuda.emulator import ORDERS, KernelFault, emulate
from tests.cuda.exercises import moments, sparse_rows, take
from tests.cuda.exercises.gather import as_csr, awkward, check, full_form, gather_guarded, reference

pytestmark = pytest.mark.emulated

ROWS = [5, 0, 1, 2, 3, 4, -6, 2]
FLOATS = [dtype for dtype in OUTPUT_TYPES if dtype.is_floating_point]


@pytest.fixture
def one_order():
    """For tests of arithmetic, in which the order of threads has no part."""
    with emulate("shuffled"):
        yield


@pytest.mark.parametrize("file", exercises.FILES)
def test_exercise(launches, file):
    exercises.for_file(file).exercise("cpu")
    assert launches


@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
def test_every_misalignment(launches, dtype):
    for shift in range(16 // dtype.itemsize):
        for n_columns in (1, 2, 7, 8, 9, 33):
            x = awkward(n_columns)
            check(x, Form(), ROWS, dtype=dtype, shift=shift)
            if dtype.is_floating_point:
                check(x, full_form(*x.shape), ROWS, dtype=dtype, shift=shift)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_tile_edges(launches, dtype):
    tile = launchers.TILE_BYTES // dtype.itemsize
    for n_columns, tiles in [(tile - 1, 1), (tile, 1), (tile + 1, 2), (2 * tile + 1, 3)]:
        x = awkward(n_columns)
        for form in (Form(), full_form(*x.shape)):
            check(x, form, ROWS, dtype=dtype, shift=1)
            assert launches[-1][1] == len(ROWS) * tiles


def test_search_at_every_row_length(launches):
    """Small tiles put boundaries all over rows whose lengths need none, one or two rounds."""
    rng = np.random.default_rng(0)
    lengths = [*range(60, 70), *range(95, 99), 1023, 1024, 1025, *range(2047, 2051), 2081, 2500]
    dense = np.stack([rng.permutation(2501) < length for length in lengths])
    check(sp.csr_matrix(dense.astype(np.uint8)), Form(), range(len(lengths)), tile_bytes=1024)


@pytest.mark.parametrize("n_columns", [65_536, 65_537, 150_001])
def test_both_index_types_at_their_limits(launches, n_columns):
    check(awkward(n_columns), Form(), [0, 2, 3, 4])


def test_rows_out_of_range_are_zeros(launches):
    x, rows = awkward(37), [6, -7, 0, 2**63 - 1, -(2**63), 2**32, -1]
    check(x, Form(), rows)
    check(x, full_form(*x.shape), rows)


@pytest.mark.parametrize("shape", [(0, 5), (3, 5)])
def test_no_entries(launches, shape):
    out = gather_guarded(as_csr(sp.csr_matrix(shape, dtype=np.uint8)), Form(), [0, -1], torch.int32)
    assert not out.any()


@pytest.mark.parametrize("real", [torch.float32, torch.float64], ids=str)
def test_each_part_of_the_form_alone(one_order, real):
    x = awkward(37)
    vectors = full_form(*x.shape).vectors
    forms = [Form(binarize=True), Form(log1p=True), replace(full_form(*x.shape), binarize=True)]
    for names in ("row_factor", "column_factor", "row_scale", "column_scale", "shift", "low high"):
        forms.append(Form(**{name: vectors[name] for name in names.split()}))
    forms.append(
        Form(low=vectors["column_scale"], high=vectors["column_scale"] + 9)
    )  # zeros are clipped too
    for form in forms:
        check(x, form, ROWS, dtype=real, real=real)


@pytest.mark.parametrize("value_type", VALUE_TYPES, ids=str)
def test_every_value_type_keeps_its_extremes(one_order, value_type):
    limits = (torch.finfo if value_type.is_floating_point else torch.iinfo)(value_type)
    values = torch.tensor([limits.min or 2, 1, limits.max], dtype=value_type)
    assert _converted(values, torch.float64).tolist() == [float(v) for v in values.tolist()]


def test_large_integers_stay_exact(one_order):
    values = torch.tensor([2**31 - 1, 2**24 + 1, -(2**31)], dtype=torch.int32)
    assert torch.equal(_converted(values, torch.int32), values)


def test_every_float16_is_read(one_order):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    _assert_same(_converted(values, torch.float32), values.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_to_16_bits(one_order, dtype):
    """Every value of the type, every tie between two, and the floats on either side of those."""
    exact = torch.arange(2**15).short().view(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    beyond = torch.tensor([65519.99, 65520, 65536, 1e30, torch.finfo(torch.float32).max])
    near = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    values = torch.cat([exact.float(), beyond, *near])
    values[::2] *= -1
    _assert_same(_converted(values, dtype), values.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value_type", [torch.float32, torch.float64], ids=str)
def test_denormals_survive_conversion(one_order, value_type, dtype):
    """CuPy compiles with -ftz=true, under which the hardware's own conversions lose them."""
    values = [2.0**-149, -1.5 * 2.0**-149, 2.5 * 2.0**-149, 1e-40, -1e-39, 2.0**-126 * (1 - 1e-9)]
    values = torch.tensor([*values, 2.0**-126, 1e-46, 0.1], dtype=value_type)
    _assert_same(_converted(values, dtype), values.to(dtype))


def test_nan_and_infinities_pass_through_the_form(one_order):
    x = sp.csr_matrix(np.array([[np.nan, np.inf, 0, 1], [0, 2, np.nan, np.inf]], np.float32))
    check(x, Form(log1p=True), [0, 1])
    check(x, full_form(2, 4), [0, 1])


def test_offsets_past_32_bits(launches):
    x, first = awkward(9001), 2**32 + 5
    small = as_csr(x)
    arrays = [_untouched(first + x.nnz, dtype) for dtype in (torch.uint16, torch.uint8)]
    arrays[0][first:], arrays[1][first:] = small.indices, small.data
    far = Csr(small.indptr + first, *arrays, x.shape[1])
    out = gather_guarded(far, Form(), ROWS, torch.float32)
    np.testing.assert_array_equal(out, x[ROWS].toarray())

    taken, length = _untouched(first + 9001, torch.uint8), torch.tensor([0, 9001])
    cuda.take(far.indptr, far.data, torch.tensor([2]), first + length, taken)
    np.testing.assert_array_equal(taken[first:], x[2].data)


def test_output_offsets_past_32_bits():
    """Only the last block runs, since the others would write 16 GB."""
    n_rows, x = 2**20 + 2, awkward(4096)
    out = _untouched(n_rows * 4096, torch.float32).view(n_rows, 4096)

    def edit(file, source):
        return source.replace("blockIdx.x", f"(blockIdx.x + {n_rows - 1}u)")

    with emulate("forward", edit):
        load = runtime.load

        def load_one_block(*key):
            return lambda blocks, *rest: load(*key)(1, *rest)

        runtime.load = load_one_block  # leaving `emulate` undoes this
        cuda.gather(as_csr(x), Form(), torch.float32, torch.float32)(torch.full((n_rows,), 5), out)
    np.testing.assert_array_equal(out[-1], x[5].toarray()[0])


def test_a_grid_too_large_is_split(launches, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_BLOCKS", 7)
    check(awkward(9001), Form(), ROWS)
    take.exercise("cpu")
    assert [blocks for _, blocks in launches] == [6, 6, 6, 6, 7, 4]


def test_moments_use_each_kernel_and_go_on_where_the_grid_ends(launches, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_BLOCKS", 1)
    for x, axis in ((moments.thin(), 1), (moments.thin(), 0), (awkward(37), 0)):
        moments.check(cuda, "cpu", x, Form(), axis, centered=True)
    assert [name.partition("_")[0] for name, _ in launches] == ["row", "scatter", "column"]


@pytest.mark.parametrize("n_columns", [1, 255, 256, 257, 2049])
@pytest.mark.parametrize("table_bytes", [1, 1 << 25])
def test_moments_at_the_edges_of_tiles_and_parts(one_order, monkeypatch, n_columns, table_bytes):
    monkeypatch.setattr(launchers, "_TABLE_BYTES", table_bytes)
    for n_rows in (1, 64, 65, 129):
        x = sp.vstack([awkward(n_columns)] * 22, "csr")[2 : 2 + n_rows]
        moments.check(cuda, "cpu", x, full_form(*x.shape), 0, centered=True)


def test_moments_have_the_same_bits_in_any_order_of_threads():
    x = sp.vstack([awkward(600)] * 30, "csr")
    for axis in (0, 1):
        results = set()
        for order in ORDERS:
            with emulate(order):
                sums = moments.check(cuda, "cpu", x, full_form(*x.shape), axis, centered=False)
            results.add(sums.numpy().tobytes())
        assert len(results) == 1


def test_sparse_rows_go_on_where_the_grid_ends(launches, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_BLOCKS", 2)
    for x in (awkward(37), awkward(3001)):
        sparse_rows.check(cuda, "cpu", x, full_form(*x.shape), ROWS[:6] * 5)
    assert max(blocks for _, blocks in launches) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"rows": torch.tensor([2], dtype=torch.int32)},
        {"offsets": torch.tensor([5])},
        {"columns": torch.zeros(4, dtype=torch.int64)},
        {"values": torch.empty(5, dtype=torch.float16)},
        {"values": torch.empty(10)[::2]},
    ],
)
def test_sparse_rows_refuses_what_the_kernel_would_misread(one_order, change):
    run = cuda.sparse_rows(as_csr(awkward(5)), Form(), torch.float32, torch.float32)
    arguments = {"rows": torch.tensor([2]), "offsets": torch.tensor([0, 5])}
    arguments |= {"columns": torch.arange(5), "values": torch.empty(5)}
    with pytest.raises(ValueError, match=r"sparse_rows needs|strided"):
        run(**arguments | change)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.float64])
def test_take_of_each_size(launches, dtype):
    take.exercise("cpu", dtype)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("rows", "out"),
    [
        (torch.tensor([0, 1], dtype=torch.int32), torch.empty(2, 5)),
        (torch.tensor([[0, 1], [1, 0]]), torch.empty(2, 5)),
        (torch.arange(4)[::2], torch.empty(2, 5)),
        (torch.arange(2, device="meta"), torch.empty(2, 5)),
        (torch.arange(2), torch.empty(2, 5, dtype=torch.float16)),
        (torch.arange(2), torch.empty(1, 5)),
        (torch.arange(2), torch.empty(5, 2).T),
        (torch.arange(2), torch.empty(2, 5, device="meta")),
    ],
)
def test_the_launcher_refuses_what_the_kernel_would_misread(one_order, rows, out):
    run = cuda.gather(as_csr(awkward(5)), Form(), torch.float32, torch.float32)
    with pytest.raises(ValueError, match="contiguous"):
        run(rows, out)


@pytest.mark.parametrize(
    "change",
    [
        {"rows": torch.tensor([0], dtype=torch.int32)},
        {"out_offsets": torch.tensor([0])},
        {"out": torch.empty(2, dtype=torch.uint8)},
        {"array": torch.ones(4)[::2]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_take_refuses_what_the_kernel_would_misread(one_order, change):
    offsets, rows = torch.tensor([0, 2]), torch.tensor([0])
    arguments = {"array": torch.ones(2), "out_offsets": offsets, "out": torch.empty(2)}
    with pytest.raises(ValueError, match=r"take needs|strided"):
        cuda.take(**{"offsets": offsets, "rows": rows} | arguments | change)


def test_the_launcher_keeps_its_operands_alive(one_order):
    """The emulator refuses a pointer into a freed tensor, which the second half shows."""
    x, rows, out = awkward(5), torch.tensor([2]), torch.empty(1, 5)
    run = cuda.gather(as_csr(x), full_form(*x.shape), torch.float32, torch.float32)
    run(rows, out)
    np.testing.assert_allclose(out, reference(x, full_form(*x.shape), [2]), atol=1e-5)
    run.__defaults__ = (None,)
    with pytest.raises(KernelFault, match="freed"):
        run(rows, out)


def _converted(values, dtype):
    """`values` as a matrix of one row, gathered as `dtype`."""
    n = len(values)
    csr = Csr(torch.tensor([0, n]), torch.arange(n, dtype=torch.int32), values, n)
    return gather_guarded(csr, Form(), [0], dtype)[0]


def _assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _untouched(size, dtype):
    """Zeros that take no memory until they are written."""
    no_reserve = 0x4000
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=dtype)


def test_deterministic_algorithms_add_no_columns_by_atomics(monkeypatch):
    x = sp.eye(40, 100_000, format="csr", dtype=np.uint8)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with emulate("forward") as launches:
        sums = cuda.moments(as_csr(x), Form(), 0, None)
    assert [name.partition("<")[0] for name, _ in launches] == ["column_moments"]
    np.testing.assert_array_equal(sums[0], x.toarray().sum(0))
