"""The GPU benchmarks' contenders and tile sweep, as far as they run on a CPU."""

from unittest import mock

import pytest
import torch

import sparseloader as sl
from scripts import gpu_check
from sparseloader.bench.contenders import Job
from sparseloader.bench.gpu_contenders import SCATTER_FILE, gpu_contenders, torch_coo
from sparseloader.bench.suites import loader, tiles
from sparseloader.bench.workloads import Settings
from sparseloader.kernels.cuda import runtime
from tests.cuda.emulator import emulate
from tests.cuda.simulated_gpu import simulated_gpu
from tests.cuda.test_compile import compile_source, local_bytes
from tests.matrices import counts

CPU = torch.device("cpu")


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("mode", "dtype", "normalised"),
    [("address", torch.float32, False), ("shuffled", torch.bfloat16, True)],
)
def test_rivals_make_the_right_batches(mode, dtype, normalised):
    job = Job(counts(20, 1500), 8, CPU, dtype, normalised)
    store = sl.load(job.matrix, device="cpu")
    with emulate(mode) as launches:
        contenders = gpu_contenders(job, store)
        for name, contender in contenders.items():
            job.check(name, contender)
    assert list(contenders) == ["portable back end", "torch COO", "zero, then scatter"]
    scatters = [blocks for name, blocks in launches if name.startswith("scatter<")]
    assert scatters == [16, 16, 16, 8]  # a trial, then the epoch


def test_without_cupy_only_torchs_rivals_run():
    job = Job(counts(), 8, CPU)
    contenders = gpu_contenders(job, sl.load(job.matrix, device="cpu"))
    assert list(contenders) == ["portable back end", "torch COO"]
    job.check("torch COO", torch_coo(job))


def test_a_rival_that_cannot_run_is_left_out_aloud(monkeypatch):
    def refuse(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    job = Job(counts(), 8, CPU)
    monkeypatch.setattr(torch, "sparse_coo_tensor", refuse)
    with pytest.warns(RuntimeWarning, match="torch COO is left out.*no room"):
        assert list(gpu_contenders(job, sl.load(job.matrix, device="cpu"))) == ["portable back end"]


def test_the_hand_written_kernel_compiles():
    _, log = compile_source(runtime.source(SCATTER_FILE), ["scatter<float>"], "90")
    assert local_bytes(log) == [0]


@pytest.mark.emulated
def test_the_sweep_runs_each_tile_size(tmp_path):
    config = tmp_path / "wide.toml"
    config.write_text("rows = 5\ncolumns = 12_288\nnnz_per_row = 200\nbatch_sizes = [1, 4]")
    with emulate("forward") as launches:
        raw, normalised = tiles.run(Settings(CPU, (str(config),), repeats=1))
    assert (raw.case["values"], normalised.case["values"]) == ("raw", "normalised")
    assert raw.baselines == ("tiles of 16 KiB",)
    assert len(raw.figures()) == len(tiles.TILE_KIB) + 1
    assert [blocks for _, blocks in launches[1:12:2]] == [12, 6, 4, 3, 2, 2]  # 48 KiB a row


def test_there_is_no_sweep_on_other_back_ends():
    assert not list(tiles.run(Settings(CPU)))


@pytest.mark.emulated
def test_the_headline_on_the_simulation(tmp_path):
    """CuPy's arrays aren't simulated, so its rival is left out."""
    config = tmp_path / "tiny.toml"
    config.write_text("rows = 20\ncolumns = 50\nnnz_per_row = 9\nbatch_sizes = [8]")
    with (
        simulated_gpu(),
        mock.patch("sparseloader.bench.gpu_contenders._cupyx", side_effect=ImportError),
        pytest.warns(RuntimeWarning, match="cupyx is left out"),
    ):
        raw, _ = loader.run(Settings(torch.device("cuda:0"), (str(config),), repeats=1))
    figures = gpu_check.headline({"results": [raw.to_json()]})
    assert [figure["rival"] for figure in figures] == list(gpu_check.TARGETS)
