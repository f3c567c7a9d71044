import json
import os
import subprocess
import sys

import pytest

from scripts import gpu_check
from scripts.gpu_check import RESULT, Step

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses process groups")

ABSENT = ["anndata", "zarr", "hdf5plugin", "deflate", "scanpy", "lightning", "scvi", "torchdata"]
HIDE = f"""
from importlib.machinery import PathFinder

find = PathFinder.find_spec


def find_unless_installed(_, name, *args, **kwargs):
    spec = find(name, *args, **kwargs)
    return None if name in {ABSENT} and spec and "-packages" in str(spec.origin) else spec


PathFinder.find_spec = classmethod(find_unless_installed)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def test_it_goes_on_past_failures_and_keeps_their_results(tmp_path):
    tests = tmp_path / "test_sample.py"
    tests.write_text("def test_good(): assert 1\ndef test_bad(): assert 0, 'oh no'")
    write = "import sys; open(sys.argv[1], 'w').write('[1]'); print('so far'); sys.exit(3)"
    pytest_ = [sys.executable, "-m", "pytest", f"--junitxml={RESULT}", "-c", os.devnull, str(tests)]
    steps = [
        Step("crashes", python(write, RESULT)),
        Step("is absent", [str(tmp_path / "absent")]),
        Step("is skipped", [], skip="no reason"),
        Step("tests", [*pytest_, "-p", "no:cacheprovider"]),
        Step("no tests", [*pytest_, "-p", "no:cacheprovider", "-k", "nothing"]),
        Step("passes", python("pass")),
    ]
    assert not gpu_check.run_all(steps, tmp_path / "out", 600)
    records = json.loads((tmp_path / "out/gpu_check.json").read_text())["steps"]
    statuses = ["failed", "failed", "skipped", "failed", "skipped", "passed"]
    assert [record["status"] for record in records] == statuses
    assert (records[0]["exit_code"], records[0]["bench"]) == (3, [1])
    assert records[3]["tests"]["passed"] == 1
    assert "oh no" in str(records[3]["tests"]["failed"])
    assert "so far\n===== crashes: failed" in (tmp_path / "out/gpu_check.log").read_text()


def statuses(steps, out, seconds):
    passed = gpu_check.run_all(steps, out, seconds)
    report = json.loads((out / "gpu_check.json").read_text())
    assert report["passed"] == passed
    return passed, [record["status"] for record in report["steps"]]


def talks(text):
    return python(f"import time\nwhile True: print({text!r}); time.sleep(0.05)")


@pytest.mark.parametrize("share", [0, 1])
def test_a_step_that_hangs_is_stopped_and_fails(tmp_path, share):
    hangs = Step("hangs", python("import signal; signal.pause()"), share, patience=0.5)
    steps = [hangs, Step("", python(""), 999_999)]
    assert statuses(steps, tmp_path, 500) == (False, ["hung", "passed"])


@pytest.mark.parametrize(
    ("share", "output", "expected"),
    [
        (1, "test_a.py::test_b PASSED [  3%]", (True, ["passed as far as time lasted", "skipped"])),
        (1, "test_a.py::test_b FAILED [  3%]", (False, ["failed", "skipped"])),
        (1, "========= Invalid __global__ read of size 4", (False, ["failed", "skipped"])),
        (0, "test_a.py::test_b PASSED [  3%]", (False, ["timed out", "skipped"])),
    ],
)
def test_running_out_of_time_is_fine_only_as_planned(tmp_path, share, output, expected):
    steps = [Step("talks", talks(output), share), Step("comes too late", python("1 / 0"), 1)]
    assert statuses(steps, tmp_path, 0.1) == expected


def test_the_headline_is_set_against_the_faster_scipy():
    seconds = {"sparseloader": 2, "scipy + copy": 300, "scipy, out= + copy": 180}
    seconds |= {"zero, then scatter": 4, "floor: zero_()": 1.7}
    result = {"contenders": {name: {"seconds": value} for name, value in seconds.items()}}
    figures = gpu_check.headline({"results": [result]})
    expected = [(0.85, "met"), (2, "met"), (90, "missed")]
    assert [(figure["ratio"], figure["verdict"]) for figure in figures] == expected


def test_a_rehearsal_without_the_packages_that_a_gpu_machine_may_lack(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    done = subprocess.run(
        [sys.executable, gpu_check.__file__, "out", "--device", "cpu", "--scale", "0.002"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
    )
    assert sorted(os.listdir(tmp_path / "out")) == ["gpu_check.json", "gpu_check.log"]
    assert done.returncode == 0, (tmp_path / "out/gpu_check.log").read_text()
    report = json.loads((tmp_path / "out/gpu_check.json").read_text())
    steps = {step["name"]: step for step in report["steps"]}
    assert steps["doctor"]["status"] == "passed"
    assert steps["GPU tests"]["tests"]["skipped"] > 0
    assert [figure["rival"] for figure in report["headline"]] == ["floor", "scipy"]
    cases = {
        name: [result["case"] for result in step["bench"]["results"]]
        for name, step in steps.items()
        if "bench" in step
    }
    assert cases[gpu_check.HEADLINE][0]["batch"] == 1024
    assert {"tiers", "csr", "ranked", "pca"} < {case["job"] for case in cases["features"]}
    assert {case["workload"] for case in cases["batch 128"]} == {"forum", "hvg", "atlas", "atac"}
