import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.bench.synthetic import synthetic_counts
from sparseloader.errors import FormatError
from sparseloader.kernels import cpu, portable
from sparseloader.kernels.cpu.check_packed import first_fault
from sparseloader.kernels.csr import VALUE_TYPES
from sparseloader.kernels.packed import PackedRows
from sparseloader.store import devices
from sparseloader.store.layouts import packing
from sparseloader.store.layouts.packing import Packer, Survey, pack
from sparseloader.store.matrix import Matrix
from tests.kernels import packed_reference as reference
from tests.kernels.reference import as_csr
from tests.matrices import counts

CPU = torch.device("cpu")


def block_of(x):
    return as_csr(x.indptr.astype(np.int64), x.indices, x.data, x.shape[1], CPU)


def packed_from(x, device=CPU, step=None):
    step = step or max(1, x.shape[0])
    blocks = [block_of(x[start : start + step]) for start in range(0, x.shape[0], step)]
    return pack(lambda: blocks, x.shape[1], device)


def assert_holds(csr, x):
    assert (csr.n_rows, csr.n_columns) == x.shape
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(csr, name).cpu().numpy(), getattr(x, name))


def fault_of(packed):
    return first_fault(packed, 1)


@pytest.fixture(scope="module")
def x():
    return counts(90, 150, 0.4)


def test_the_example_in_the_docs():
    """Folders hold these bytes for good."""
    survey = Survey(8)
    block = block_of(sp.csr_matrix(np.array([[0, 1, 0, 0, 0, 7, 2, 0]], np.uint8)))
    survey.add(block)
    packer = Packer(survey)
    packer.columns = torch.tensor([5, 0, 6, 2, 3, 4, 1, 7], dtype=torch.uint16)
    words = packer.pack(block).packed.words.numpy()
    assert words.tobytes().hex(" ", 4) == "02030000 34000000 0e000000"


def test_read_and_take(backend, device, x):
    layout, rows = packed_from(x, device), np.array([89, 1, 2, 2, 0, 40])
    assert layout.packed.is_renumbered
    assert (layout.n_rows, layout.nnz, layout.value_type) == (90, x.nnz, torch.uint8)
    np.testing.assert_array_equal(layout.offsets, x.indptr)
    assert_holds(layout.read(rows), x[rows])
    assert_holds(layout.read(slice(1, 70)), x[1:70])
    assert_holds(layout.read(rows[:0]), x[:0])
    taken = layout.take(rows)
    assert taken.nbytes < layout.nbytes / 4
    assert_holds(taken.read(np.array([5, 2, 1])), x[[40, 2, 1]])
    assert_holds(taken.moved(torch.Tensor.cpu).read(slice(0, 6)), x[rows])


def test_a_packed_store_gives_the_plain_one_s_batches(backend, device, x):
    plain = sl.load(x, device=device)
    packed = pickle.loads(pickle.dumps(plain._with(Matrix(packed_from(x, device)))))
    np.testing.assert_array_equal(packed[[7, -1, 2]].cpu(), x[[7, -1, 2]].toarray())
    np.testing.assert_array_equal(packed[2].cpu(), x[2].toarray()[0])
    views = (store.normalize_total().log1p().scale(max_value=3) for store in (plain, packed))
    for expected, batch in zip(*(sl.SparseLoader(v, 32, shuffle=True) for v in views), strict=True):
        assert torch.equal(batch["index"], expected["index"])
        torch.testing.assert_close(batch["X"], expected["X"])


def test_moving_and_pickling(device, x):
    layout = packed_from(x).moved(lambda array: array.to(device, copy=True))
    assert_holds(pickle.loads(pickle.dumps(layout)).read(slice(0, 90)), x)


def test_reading_asks_nothing_of_the_device(x):
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    layout, rows = packed_from(x).moved(lambda array: array.to("meta")), np.array([5, 2])
    csr = layout.take(rows).read(np.array([1]))
    assert (csr.device.type, csr.nnz) == ("meta", 150)


@pytest.mark.parametrize("value_type", VALUE_TYPES, ids=str)
def test_values_keep_their_bits(backend, device, x, value_type):
    dtype = torch.empty(0, dtype=value_type).numpy().dtype
    if dtype.kind == "f":
        info = np.finfo(dtype)
        odd = [np.nan, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, 0.1]
    else:
        odd = [np.iinfo(dtype).max, np.iinfo(dtype).min or 1, -1 if dtype.kind == "i" else 1]
    values = x.data.astype(dtype)
    values[::97] = np.resize(np.array(odd, dtype), len(values[::97]))
    block = as_csr(x.indptr.astype(np.int64), x.indices, values, 150, CPU)
    layout = pack(lambda: [block], 150, device)
    assert layout.value_type == value_type
    assert fault_of(layout.moved(torch.Tensor.cpu).packed) is None
    csr = layout.read(slice(0, 90))
    assert csr.data.cpu().numpy().tobytes() == values.tobytes()
    np.testing.assert_array_equal(csr.indices.cpu().numpy(), x.indices)


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (5, 5)])
def test_no_entries(backend, device, shape):
    x = sp.csr_matrix(shape, dtype=np.float32)
    layout = packed_from(x, device)
    assert fault_of(layout.moved(torch.Tensor.cpu).packed) is None
    assert_holds(layout.take(np.arange(shape[0])).read(slice(0, shape[0])), x)


@pytest.mark.parametrize("n_columns", [500_000, 2**31])
def test_a_wide_matrix_needs_no_table(n_columns):
    x = sp.csr_matrix(([3.0, 1, 2], [0, n_columns - 1, n_columns - 1], [0, 2, 3]), (2, n_columns))
    layout = packed_from(x)
    assert fault_of(layout.packed) is None
    assert layout.nbytes < 100
    assert_holds(layout.read(slice(0, 2)), x)


def test_bytes_do_not_depend_on_the_blocks(x):
    x = x.copy()
    x.data[-1] = 300
    whole, blocks = packed_from(x), [block_of(x[:50].astype(np.int8)), block_of(x[50:])]
    for other in (packed_from(x, step=7), pack(lambda: blocks, 150, CPU)):
        for name, array in whole.arrays().items():
            assert other.arrays()[name].tolist() == array.tolist()


@pytest.mark.parametrize("change", [lambda x: x * 0.5, lambda x: x * 1000, lambda x: x[1:]])
def test_a_source_that_changes_between_passes_is_refused(x, change):
    passes = iter([[block_of(x)], [block_of(change(x))]])
    with pytest.raises(FormatError, match="changed between"):
        pack(lambda: next(passes), 150, CPU)


def test_too_large_is_refused_early(x, monkeypatch):
    monkeypatch.setattr(packing, "_SAMPLE_NNZ", 100)
    monkeypatch.setattr(devices, "_CHECKED_BYTES", 0)
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"low estimate.*mmap=True"):
        packed_from(x, step=10)


def test_rare_large_counts_are_cheap():
    x = synthetic_counts(300, 5000, 1000)
    small = packed_from(x)
    x.data[x.indptr[:-1] + 500] = 60_000  # one in each row
    large = packed_from(x)
    assert small.nbytes < 1.1 * x.nnz
    assert large.nbytes - small.nbytes < 0.08 * x.nnz
    assert_holds(large.read(slice(0, 300)), x)


@pytest.mark.parametrize(("name", "limit"), [("pbmc_facs", 0.95), ("cellxgene", 1.19)])
def test_size_of_real_counts(corpus, name, limit):
    with h5py.File(corpus / f"{name}_counts_labelled.h5ad") as file:
        arrays = tuple(file["X"][key][:] for key in ("data", "indices", "indptr"))
        x = sp.csr_matrix(arrays, tuple(file["X"].attrs["shape"]))
    x.sum_duplicates()
    x.eliminate_zeros()
    layout = packed_from(x, step=1000)
    assert layout.nbytes <= limit * x.nnz
    assert_holds(layout.read(slice(0, x.shape[0])), x)


@pytest.mark.parametrize(
    ("value_type", "words", "message"),
    [
        (torch.uint8, [], "add up"),
        (torch.uint8, [0x0100], "add up"),
        (torch.uint8, [0x0000, 0], "add up"),
        (torch.uint8, [0x0004, 0], "doesn't allow"),
        (torch.uint8, [0x0900, 0], "doesn't allow"),
        (torch.int64, [0x2100, 0, 0], "doesn't allow"),
        (torch.uint8, [0x0003, 5], "past the last column"),
        (torch.uint8, [0x0800, 0xFF], "stores a zero"),
        (torch.float16, [0x0F00, 0x7FFF], "stores a zero"),
        (torch.float32, [0x2000, 0xFFFF_FFFF], "stores a zero"),
        (torch.float64, [0x4000, 0xFFFF_FFFF, 0x7FFF_FFFF], "stores a zero"),
    ],
)
def test_each_kind_of_damage_is_named(value_type, words, message):
    arrays = {
        "indptr": torch.tensor([0, 0, 1]),
        "word_offsets": torch.tensor([0, 0, len(words)]),
        "words": torch.tensor(words, dtype=torch.uint32),
        "columns": torch.empty(0, dtype=torch.uint16),
    }
    row, cause = fault_of(PackedRows(**arrays, n_columns=5, value_type=value_type))
    assert row == 1
    assert message in cause


@pytest.mark.parametrize("name", ["indptr", "word_offsets"])
@pytest.mark.parametrize("offset", [-1, 0, 2**40, 2**63 - 1, -(2**63)])
def test_damaged_offsets_name_their_row(x, name, offset):
    layout = packed_from(x)
    layout.arrays()[name][30] = offset
    assert fault_of(layout.packed) == (29, "its offsets fall, or lie outside the arrays")


@pytest.mark.parametrize(
    ("n_columns", "value_type", "renumbered"),
    [(300, torch.uint8, True), (65_536, torch.uint16, False), (300, torch.int64, True),
     (2**31, torch.uint8, False)],
    ids=str,
)  # fmt: skip
def test_fuzzed_bytes_are_refused_or_decode_to_canonical_rows(n_columns, value_type, renumbered):
    rng, size = np.random.default_rng(0), value_type.itemsize
    columns = reference.permutation(n_columns) if renumbered else ()
    rows = reference.random_rows(n_columns, size, [3, 0, 70, 32, 33])
    intact = reference.encode(rows, n_columns, value_type, columns)
    names, outcomes = ("indptr", "word_offsets", "words"), set()
    guarded = replace(
        intact, **{n: reference.before_a_guard_page(getattr(intact, n)) for n in names}
    )
    for _ in range(500):
        for name in names:
            getattr(guarded, name).copy_(getattr(intact, name))
        raw = getattr(guarded, rng.choice(names, p=[0.1, 0.1, 0.8])).numpy().view(np.uint8)
        places = rng.integers(len(raw), size=rng.integers(1, 4))
        raw[places] ^= rng.choice([1, 2, 4, 32, 128, 255], len(places)).astype(np.uint8)
        if fault_of(guarded):
            outcomes.add("refused")
            continue
        outcomes.add("decoded")
        indices, bits = expected = reference.canonical(reference.decode(guarded), columns)
        assert max(indices) < n_columns
        assert 0 < min(bits) <= max(bits) < 256**size
        for backend in (cpu, portable):
            assert reference.unpacked(backend, guarded, range(len(rows))) == expected
    assert outcomes == {"refused", "decoded"}


@pytest.mark.parametrize("shape", [(90, 150), (3, 150)], ids=["ranked", "unranked"])
def test_packing_ignores_torch_s_default_device(device, shape):
    x = counts(*shape, 0.4)
    with torch.device("meta"):
        rows = sl.load(x, device=device, packed=True)[:]
    np.testing.assert_array_equal(rows.cpu(), x.toarray())


def test_repr_says_how_the_rows_are_kept(x, tmp_path):
    sl.convert(x, tmp_path / "store")
    assert "uint8, packed, " in repr(sl.load(x, packed=True))
    assert "uint8, read from disk, " in repr(sl.load(tmp_path / "store", mmap=True))
    assert "packed" not in repr(sl.load(x))
