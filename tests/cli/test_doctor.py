import re
import sys

import pytest
import torch
from typer.testing import CliRunner

from sparseloader import kernels
from sparseloader.cli import app, diagnosis
from sparseloader.kernels import cuda
from sparseloader.kernels.cuda import availability, runtime
from tests.cuda import exercises
from tests.cuda.emulator import emulate

CHECKS = ["gather", "gather, transformed", "gather, bfloat16", "sparse rows"]
CHECKS += ["row sums", "column sums", "column sums, wide", "take", "unpack", "thin"]
CHECKS += ["tokens", "parts", "linear"]


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, dict(re.findall(r"^ *(\S.*?)  +(.*)$", result.output, re.MULTILINE))


def test_a_sound_installation(device):
    status, lines = doctor("--device", str(device))
    assert status == 0
    assert lines["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert lines[str(device)].endswith(f"{device.type} back end")
    assert [lines[check] for check in CHECKS] == ["ok"] * len(CHECKS)


@pytest.mark.parametrize(
    ("kernel", "stub", "failing"),
    [
        ("gather", lambda *_: lambda rows, out: out.zero_(), CHECKS[:3]),
        ("take", lambda *arguments: arguments[-1].view(torch.uint8).zero_(), ["take"]),
        ("unpack", lambda *_: 1 / 0, ["unpack"]),
        ("thin", lambda matrix, *_: matrix, ["thin"]),
        ("tokens", lambda *_: lambda *arguments: None, ["tokens"]),
        ("gather_parts", lambda *_: lambda rows, out: out.zero_(), ["parts"]),
        ("linear_gradient", lambda *arguments: arguments[-1].zero_(), ["linear"]),
        ("moments", lambda *_: 1 / 0, CHECKS[1:7]),
        ("sparse_rows", lambda *_: lambda *arguments: None, ["sparse rows"]),
    ],
)
def test_a_wrong_kernel_is_named(monkeypatch, kernel, stub, failing):
    monkeypatch.setattr(kernels.backend_for(torch.device("cpu")), kernel, stub)
    status, lines = doctor("--device", "cpu")
    assert status == 1
    assert [check for check in CHECKS if lines[check].startswith("FAILED")] == failing


@pytest.mark.emulated
def test_the_cuda_kernels_pass_its_checks():
    with emulate("shuffled") as launches:
        findings = list(diagnosis.examine(torch.device("cpu")))
    assert not [finding for finding in findings if finding.is_fault]
    shipped = [name for file in exercises.FILES for name in exercises.for_file(file).INSTANCES]
    assert {name.partition("<")[0] for name, _ in launches} == {
        name.partition("<")[0] for name in shipped
    }


@pytest.mark.parametrize(
    ("cuda_version", "builds", "fix"),
    [
        ("12.8", {}, r"^Install .*`cu12` extra.*cupy-cuda12x>=14"),
        ("13.0", {"cupy-cuda12x": "14.2.0"}, r"match.*uninstall cupy-cuda12x`.*`cu13` extra"),
        ("13.0", {"cupy": "14.0", "cupy-cuda13x": "14.2"}, r"Several.*uninstall cupy cupy-cuda13x"),
        ("12.6", {"cupy-cuda12x": "13.6.0"}, r"13\.6\.0 is too old.*`cu12` extra"),
        ("11.8", {"cupy-cuda11x": "13.6.0"}, r"built for CUDA 12 or 13"),
        ("13.0", {"cupy-cuda13x": "14.2.0"}, "suits"),
        ("12.8", {"cupy": "14.1.0"}, "suits"),
    ],
)
def test_the_fix_for_cupy(monkeypatch, cuda_version, builds, fix):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(diagnosis, "cupy_builds", lambda: builds)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    *_, finding = diagnosis.installation()
    assert re.search(fix, finding.text.removeprefix("needed on a GPU. "))


def test_a_gpu_without_cupy_warns_once_and_names_the_extra(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(availability, "cupy_builds", dict)
    monkeypatch.setattr(runtime, "load", runtime.Kernel)
    monkeypatch.setitem(sys.modules, "cupy", None)
    kernels._warn_once.cache_clear()
    choose = kernels.backend_for.__wrapped__
    with pytest.warns(RuntimeWarning, match="portable.*ModuleNotFoundError.*`cu12` extra"):
        assert choose(torch.device("cuda", 0)) is kernels.portable
    assert choose(torch.device("cuda", 1)) is kernels.portable


def test_a_cache_that_cannot_be_written(monkeypatch):
    def refuse(device):
        raise PermissionError("~/.cupy")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(availability, "cupy_builds", lambda: {"cupy-cuda13x": "14.2.0"})
    monkeypatch.setattr(runtime, "rehearse", refuse)
    assert "CUPY_CACHE_DIR" in cuda.problem(torch.device("cuda", 0))
