"""The CUDA kernels on a real GPU. compute-sanitizer runs `test_exercise`."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.bench.contenders import Job
from sparseloader.bench.gpu_contenders import gpu_contenders
from sparseloader.kernels.csr import OUTPUT_TYPES, Csr
from sparseloader.kernels.form import Form
from sparseloader.ops import blockwise
from sparseloader.store.annotations import Table
from sparseloader.store.devices import free_bytes
from sparseloader.store.layouts.plain import Plain
from sparseloader.store.matrix import Matrix
from tests.cuda import exercises
from tests.cuda.exercises.gather import as_csr, awkward, check, full_form, gather_guarded
from tests.matrices import counts

pytestmark = pytest.mark.gpu


def test_a_store_gets_the_cuda_back_end():
    store = sl.load(counts())
    assert (store.device.type, store.backend) == ("cuda", "cuda")


@pytest.mark.parametrize("file", exercises.FILES)
def test_exercise(file):
    exercises.for_file(file).exercise("cuda")


@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
def test_every_misalignment(dtype):
    for n_columns in (1, 9, 4097, 70_001):
        x = awkward(n_columns)
        forms = [Form(), full_form(*x.shape)] if dtype.is_floating_point else [Form()]
        for form in forms:
            for shift in range(16 // dtype.itemsize):
                check(x, form, [5, 0, 1, 2, 3, 4, 6], dtype=dtype, shift=shift, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value_type", [np.float32, np.float64])
def test_denormals_are_not_flushed(value_type, dtype):
    x = awkward(37, value_type) * value_type(1e-40)
    out = gather_guarded(as_csr(x, "cuda"), Form(), range(6), dtype)
    assert torch.equal(out, torch.from_numpy(x.toarray()).to(dtype))


def test_more_than_2_31_non_zeros():
    """Full rows, in which column j of row i holds (i + j) % 251 + 1."""
    n_rows, n_columns = 2**16 + 100, 2**15
    _require_memory(4 * n_rows * n_columns)
    columns = torch.arange(n_columns, device="cuda")
    patterns = ((torch.arange(251, device="cuda")[:, None] + columns) % 251 + 1).byte()
    data = patterns.repeat(n_rows // 251 + 1, 1)[:n_rows].view(-1)
    indices = columns.short().repeat(n_rows).view(torch.uint16)
    indptr = torch.arange(n_rows + 1, device="cuda") * n_columns
    matrix = Matrix(Plain(Csr(indptr, indices, data, n_columns)))
    store = sl.CSRStore(matrix, Table.of("obs", None, n_rows), Table.of("var", None, n_columns))
    assert store.nnz > 2**31

    rows = np.array([n_rows - 1, 0, 2**16 - 1, 2**16, 2**16 + 1])
    expected = (rows[:, None] + np.arange(n_columns)) % 251 + 1
    np.testing.assert_array_equal(store[rows].cpu(), expected)
    np.testing.assert_array_equal(store.take(rows).to_scipy().toarray(), expected)


def test_a_batch_of_more_than_2_32_values():
    x, n_rows = counts(7, 2**16, density=0.01), 2**16 + 3
    _require_memory(2 * n_rows * 2**16)
    rows = np.arange(n_rows) % 7
    out = sl.load(x).gather(rows, dtype=torch.float16)
    places = [0, 2**15 - 1, 2**15, 2**16 - 1, 2**16, n_rows - 1]
    np.testing.assert_array_equal(out[places].cpu(), x[rows[places]].toarray())


@pytest.mark.parametrize("k", [1, 16])
def test_cusparse_multiplies_blocks_that_start_anywhere(monkeypatch, k):
    """With float32 values and 32-bit columns, a block's arrays are slices of the store's."""
    monkeypatch.setattr(blockwise, "BLOCK_CELLS", 5 * (k + 16))
    x = counts(40, 70_001, density=0.01).astype(np.float32) * np.float32(0.3)
    store, rng = sl.load(x), np.random.default_rng(0)
    assert (store.data.dtype, store.indices.dtype) == (torch.float32, torch.int32)
    assert (x.indptr[::5] % 4).any()
    right, left = rng.random((70_001, k), np.float32), rng.random((k, 40), np.float32)
    np.testing.assert_allclose((store @ right).cpu(), x @ right, rtol=1e-4)
    np.testing.assert_allclose(sl.ops.matmul(left, store).cpu(), left @ x, rtol=1e-4)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("name", ["portable back end", "torch COO", "zero, then scatter", "cupyx"])
def test_the_benchmarks_rivals(name, normalised):
    store = sl.load(counts(50, 1500))
    job = Job(counts(50, 1500), 16, store.device, normalised=normalised)
    job.check(name, gpu_contenders(job, store)[name])


def _require_memory(n_bytes):
    if free_bytes(torch.device("cuda")) < 1.1 * n_bytes:
        pytest.skip(f"needs {n_bytes / 1e9:.0f} GB of GPU memory")
