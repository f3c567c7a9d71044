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
PathFinder.find_spec = classmethod(
    lambda _, name, *args, **kwargs: None if name in {ABSENT} else find(name, *args, **kwargs)
)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def test_it_goes_on_past_failures_and_keeps_their_results(tmp_path):
    tests = tmp_path / "test_sample.py"
    tests.write_text("def test_good(): assert 1\ndef test_bad(): assert 0, 'oh no'")
    write = "import sys; open(sys.argv[1], 'w').write('[1]'); print('so far'); sys.exit(3)"
    pytest_ = [sys.executable, "-m", "pytest", f"--junitxml={RESULT}", "-c", os.devnull, str(tests)]
    steps = [
        Step("crashes", 1, python(write, RESULT)),
        Step("is absent", 1, [str(tmp_path / "absent")]),
        Step("is skipped", 1, [], skip="no reason"),
        Step("tests", 1, [*pytest_, "-p", "no:cacheprovider"]),
        Step("no tests", 1, [*pytest_, "-p", "no:cacheprovider", "-k", "nothing"]),
        Step("passes", 1, python("pass")),
    ]
    assert not gpu_check.run_all(steps, tmp_path / "out", 600)
    records = json.loads((tmp_path / "out/gpu_check.json").read_text())["steps"]
    statuses = ["failed", "failed", "skipped", "failed", "skipped", "passed"]
    assert [record["status"] for record in records] == statuses
    assert (records[0]["exit_code"], records[0]["bench"]) == (3, [1])
    assert records[3]["tests"]["passed"] == 1
    assert "oh no" in str(records[3]["tests"]["failed"])
    assert "so far\n===== crashes: failed" in (tmp_path / "out/gpu_check.log").read_text()


def test_a_step_that_hangs_is_stopped(tmp_path):
    steps = [Step("hangs", 1, python("import signal; signal.pause()")), Step("", 999, python(""))]
    assert not gpu_check.run_all(steps, tmp_path, 500)
    records = json.loads((tmp_path / "gpu_check.json").read_text())["steps"]
    assert [record["status"] for record in records] == ["timed out", "passed"]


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
    assert steps["bench atlas"]["bench"]["results"][0]["case"]["batch"] == 1024
    workloads = {result["case"]["workload"] for result in steps["bench others"]["bench"]["results"]}
    assert workloads == {"forum", "hvg", "atlas", "atac"}
