"""What test_driver.py runs in the process that has the stand-in driver."""

from unittest import mock

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels import cuda
from sparseloader.kernels.form import Form
from tests.cuda import exercises
from tests.cuda.driver import HOME, install
from tests.cuda.exercises import gather
from tests.matrices import counts

X = counts(50, 38)
DENSE = X.toarray()
ALL = []


def scenario(function):
    ALL.append(function)
    return function


def run(function, *arguments):
    driver = install()
    driver.stream, driver.device.value = 0, HOME
    driver.launches.clear()
    function(driver, *arguments)


def exercise(driver, file):
    exercises.for_file(file).exercise("cpu")
    assert driver.launches


@scenario
def small_batches_share_a_launch(driver):
    batches = list(_loader(_store(), 8))
    _check_epoch(batches, X=DENSE)
    assert [(launch.kernel, launch.blocks) for launch in driver.launches] == [("gather", 50)]


@scenario
def large_batches_get_one_launch_each(driver):
    with mock.patch.object(cuda, "LAUNCH_BYTES", 8 * DENSE[0].nbytes):
        batches = list(_loader(_store(), 8))
    _check_epoch(batches, X=DENSE)
    assert [launch.blocks for launch in driver.launches] == [len(b["X"]) for b in batches]


@scenario
def odd_batches_share_a_launch_too(driver):
    batches = list(_loader(_store(), 7))
    _check_epoch(batches, X=DENSE)
    assert len(driver.launches) == 1 < len(batches)


@scenario
def packed_rows_are_unpacked_and_gathered(driver):
    _check_epoch(list(_loader(sl.load(X, device="cpu", packed=True), 8)), X=DENSE)
    assert [launch.kernel for launch in driver.launches] == ["unpack", "gather"]


@scenario
def wide_rows_are_cut_into_tiles(driver):
    x = counts(5, 20_000, density=0.05)
    _check_epoch(list(_loader(sl.load(x, device="cpu"), 2)), X=x.toarray())
    (launch,) = driver.launches
    assert (launch.blocks, launch.shared_bytes) == (5 * 5, 16_000 + 16)


@scenario
def several_matrices(driver):
    store = _store()
    loader = _loader({"X": store.normalize_total(10).log1p(), "counts": store}, 8)
    driver.launches.clear()
    logged = np.log1p(10 * DENSE / DENSE.sum(1, keepdims=True).clip(1))
    _check_epoch(list(loader), X=logged, counts=DENSE)
    assert [launch.kernel for launch in driver.launches] == ["gather"] * 2


@scenario
def csr_output(driver):
    batches = list(_loader(_store(), 8, output="csr"))
    _check_epoch([batch | {"X": batch["X"].to_dense()} for batch in batches], X=DENSE)
    assert [launch.kernel for launch in driver.launches] == ["sparse_rows"] * len(batches)


@scenario
def nothing_is_launched_for_nothing(driver):
    assert _store()[[]].shape == (0, 38)
    assert _store().take([1]).nnz == 0
    assert not driver.launches


@scenario
def launches_go_to_torchs_current_stream(driver):
    store, streams = _store(), [0, 0x7F12_3456_7890, 2, 0]
    for driver.stream in streams:
        np.testing.assert_array_equal(store[[4, 2]], DENSE[[4, 2]])
    assert [launch.stream for launch in driver.launches] == streams


@scenario
def launches_go_to_the_stores_device(driver):
    driver.device.value = 0
    out = _store().gather([4, 2], dtype=torch.int32)  # a kernel that is not yet loaded
    np.testing.assert_array_equal(out, DENSE[[4, 2]])
    assert driver.device.value == 0


@scenario
def a_refused_launch_raises(driver):
    with pytest.raises(RuntimeError, match="refused by the stand-in"):
        gather.check(gather.awkward(20_000), Form(), [0], tile_bytes=1 << 20)


@scenario
def cupy_is_found_usable(driver):
    with mock.patch.object(torch.version, "cuda", "13.0"):
        assert cuda.problem(torch.device("cpu")) is None


def _store():
    return sl.load(X, device="cpu")


def _loader(store, batch_size, **options):
    return sl.SparseLoader(store, batch_size, shuffle=True, **options)


def _check_epoch(batches, **expected):
    rows = torch.cat([batch["index"] for batch in batches]).numpy()
    for key, dense in expected.items():
        assert sorted(rows) == list(range(len(dense)))
        np.testing.assert_allclose(torch.cat([b[key] for b in batches]), dense[rows], rtol=1e-6)
