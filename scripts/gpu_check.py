"""All that needs a real GPU, in under 8 minutes: doctor, tests, compute-sanitizer, benchmarks.

It runs from a checkout that need not be installed, and needs no network. It goes on past a step
that fails or runs out of time, and writes gpu_check.json and gpu_check.log to OUT_DIR.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
#: In a command, this stands for the file in which the step leaves its results.
RESULT = "{result}"
_SECONDS = 450
_GRACE_SECONDS = 3
_NO_TESTS_COLLECTED = 5
#: Time may not last for all the tests, so those of batches and products go first.
_FIRST_TESTS = ("kernels", "loader", "ops", "store")


@dataclass(frozen=True)
class Step:
    name: str
    #: Its part of the time. What a step leaves unused is shared among the later ones.
    share: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    #: Why it can't run here, if so.
    skip: str | None = None


def plan(device: str, scale: float) -> list[Step]:
    """The steps, the most telling first."""
    cli = [sys.executable, "-m", "sparseloader"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    pytest += ["--tb=short", "--continue-on-collection-errors", f"--junitxml={RESULT}"]
    pytest += ["--ignore-glob=*_job.py"]  # collected for doctests, they import optional packages

    def bench(arguments: str, factor: float = 1.0) -> list[str]:
        options = ["--device", device, "--repeats", "2", "--scale", str(scale * factor)]
        return [*cli, "bench", *arguments.split(), *options, "--json", RESULT]

    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    )
    no_gpu = None if device == "cuda" else "it needs a GPU"
    sanitizers = [
        Step(
            f"compute-sanitizer {tool}",
            25,
            [
                *(sanitizer or "", "--tool", tool, "--error-exitcode", "1"),
                *("--report-api-errors", "no", *pytest, "tests/gpu/test_kernels.py"),
                *("-k", "exercise"),
            ],
            # Inside one of torch's large cached blocks, no access would be out of bounds.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            no_gpu or (None if sanitizer else "compute-sanitizer is not installed"),
        )
        for tool in ("memcheck", "racecheck")
    ]
    return [
        Step("doctor", 60, [*cli, "doctor", "--device", device]),
        Step("GPU tests", 60, [*pytest, "tests/gpu"]),
        Step("bench atlas", 120, bench("atlas --batch-size 1024")),
        Step("tile sweep", 35, bench("atlas forum --suite tiles", 0.5), skip=no_gpu),
        *sanitizers,
        # The slow rivals set the time, so these are cut down. They still outrun the L2 cache.
        Step("bench others", 65, bench("forum hvg atlas atac --batch-size 128", 0.2)),
        Step("other tests on the GPU", 60, [*pytest, *_other_tests()]),
    ]


def _other_tests() -> list[str]:
    tests = ROOT / "tests"
    names = {path.relative_to(tests).parts[0] for path in tests.rglob("test_*.py")}
    return [f"tests/{name}" for name in (*_FIRST_TESTS, *sorted(names - {"gpu", *_FIRST_TESTS}))]


def run_all(steps: list[Step], out: Path, seconds: float, **facts: Any) -> bool:
    """Whether no step failed. The JSON is rewritten after each, in case this is killed."""
    start, records = time.monotonic(), []
    out.mkdir(parents=True, exist_ok=True)
    with (out / "gpu_check.log").open("w", buffering=1) as log:
        for number, step in enumerate(steps):
            left = seconds - (time.monotonic() - start)
            shares = sum(later.share for later in steps[number:] if not later.skip)
            print(f"\n===== {step.name}: {step.skip or shlex.join(step.command)}", file=log)
            if step.skip:
                record = {"status": "skipped", "reason": step.skip}
            else:
                record = run_step(step, left * step.share / shares, log)
            records.append({"name": step.name, **record})
            for stream in (log, sys.stdout):
                print(f"===== {step.name}: {record['status']}", file=stream, flush=True)
            passed = len(records) == len(steps) and all(
                record["status"] in ("passed", "skipped") for record in records
            )
            report = {**facts, "passed": passed, "seconds": time.monotonic() - start}
            text = json.dumps(report | {"steps": records}, indent=1)
            (out / "gpu_check.json").write_text(text + "\n")
    return passed


def run_step(step: Step, limit: float, log: TextIO) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Whatever pytest plugins the machine has are kept out, since warnings are errors.
    settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = {**os.environ, **settings, "COLUMNS": "120", **step.environment}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [word.replace(RESULT, str(result)) for word in step.command]
        try:
            code = _call(command, environment, limit, log)
        except OSError as error:
            return {"status": "failed", "reason": str(error)}
        found = _read(result)
    status = "timed out" if code is None else "failed" if code else "passed"
    if code in (0, _NO_TESTS_COLLECTED) and found.get("tests", {}).get("passed") == 0:
        status = "skipped"
    return {"status": status, "exit_code": code, "seconds": time.monotonic() - start, **found}


def _call(command: list[str], environment: dict[str, str], limit: float, log: TextIO) -> int | None:
    """The exit code, or None if time ran out. Nothing that the command started outlives it."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        return process.wait(max(limit - _GRACE_SECONDS, limit / 2, 0))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # on which pytest still writes its report
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(result: Path) -> dict[str, Any]:
    """A benchmark's JSON, or the gist of pytest's XML."""
    with suppress(OSError, ValueError):
        return {"bench": json.loads(result.read_text())}
    with suppress(OSError, ElementTree.ParseError):
        cases = [case for case in ElementTree.parse(result).iter("testcase") if case.get("name")]
        failed = {
            f"{case.get('classname')}::{case.get('name')}": fault.get("message", "")[:500]
            for case in cases
            for fault in (*case.findall("failure"), *case.findall("error"))
        }
        skipped = sum(case.find("skipped") is not None for case in cases)
        passed = len(cases) - skipped - len(failed)
        return {"tests": {"passed": passed, "skipped": skipped, "failed": failed}}
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="OUT_DIR", type=Path)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the workloads' rows")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="for all steps together")
    options = parser.parse_args()
    if options.out.exists() and not options.out.is_dir():
        parser.error(f"{options.out} is not a folder")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which stops the step too
    steps = plan(options.device, options.scale)
    passed = run_all(steps, options.out, options.seconds, device=options.device)
    print(f"Wrote gpu_check.json and gpu_check.log to {options.out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
