"""All that needs a real GPU, within 10 minutes: doctor, benchmarks, tests, compute-sanitizer.

It runs from a checkout that need not be installed, and needs no network. It goes on past a step
that fails or hangs, and writes gpu_check.json and gpu_check.log to OUT_DIR. It exits with 0 unless
one did. Speed is reported beside its targets, and fails nothing.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
#: In a command, this stands for the file in which the step leaves its results.
RESULT = "{result}"
_SECONDS = 480
_GRACE_SECONDS = 3
_POLL_SECONDS = 0.2
_NO_TESTS_COLLECTED = 5
_SOUND = ("passed", "passed as far as time lasted", "skipped")
#: How `pytest -v` and compute-sanitizer tell of a failure as it happens.
_FAILURE = re.compile(r" (FAILED|ERROR) +\[ *\d+%\]|========= (Invalid|Error|Race)")
#: Time may not last for all the tests, so those of batches and products go first.
_FIRST_TESTS = ("kernels", "loader", "nn", "ops", "store")
#: For a machine without `deflate`, which does what zlib does, only faster.
_DEFLATE_BY_ZLIB = """
from zlib import crc32, decompressobj, error as DeflateError
def zlib_decompress(data, size): return decompressobj().decompress(data, size)
"""
HEADLINE = "headline: atlas at batch 1,024"
#: The dense gather's speed over that of the fastest contender whose name starts like this.
TARGETS = {"floor": 0.8, "zero, then scatter": 1.5, "scipy": 100}
_FIGURE = "  {ratio:7.2f} times {rival}: the GPU's target of {target} is {verdict}"


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    #: With a share, it runs for that part of the time that is left, and needn't reach its end.
    share: int = 0
    #: After this many seconds with no output, it has hung.
    patience: float = 90
    environment: dict[str, str] = field(default_factory=dict)
    #: Why it can't run here, if so.
    skip: str | None = None


def plan(device: str, scale: float) -> list[Step]:
    """The steps, the most valuable first."""
    cli = [sys.executable, "-m", "sparseloader"]
    pytest = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "-p", "no:cacheprovider"]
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
            [
                *(sanitizer or "", "--tool", tool, "--error-exitcode", "1"),
                *("--report-api-errors", "no", *pytest, "tests/gpu/test_kernels.py"),
                *("-k", "exercise"),
            ],
            share=2,
            # Inside one of torch's large cached blocks, no access would be out of bounds.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            skip=no_gpu or (None if sanitizer else "compute-sanitizer is not installed"),
        )
        for tool in ("memcheck", "racecheck")
    ]
    return [
        Step("doctor", [*cli, "doctor", "--device", device]),
        Step(HEADLINE, bench("atlas --batch-size 1024"), patience=180),
        Step("GPU tests", [*pytest, "tests/gpu"]),
        # The slow rivals set the time, so these are cut down. They still outrun the L2 cache.
        Step("features", bench("atlas --suite features", 0.3), share=12, patience=180),
        Step("tile sweep", bench("atlas forum --suite tiles", 0.3), share=2, skip=no_gpu),
        Step("first layer's crossover", bench("--suite crossover"), share=2, skip=no_gpu),
        *sanitizers,
        Step("batch 128", bench("forum hvg atlas atac --batch-size 128", 0.2), share=3),
        Step("other tests on the GPU", [*pytest, *_other_tests()], share=3),
    ]


def _other_tests() -> list[str]:
    tests = ROOT / "tests"
    names = {path.relative_to(tests).parts[0] for path in tests.rglob("test_*.py")}
    later = sorted(names - {"gpu", "bench", *_FIRST_TESTS})  # those two have their own steps
    return [f"tests/{name}" for name in (*_FIRST_TESTS, *later)]


def run_all(steps: list[Step], out: Path, seconds: float, **facts: Any) -> bool:
    """Whether no step failed. The JSON is rewritten after each, in case this is killed."""
    start, records = time.monotonic(), []
    out.mkdir(parents=True, exist_ok=True)
    with (out / "gpu_check.log").open("w", buffering=1) as log:
        for number, step in enumerate(steps):
            left = seconds - (time.monotonic() - start)
            shares = sum(later.share for later in steps[number:] if not later.skip)
            skip = step.skip or ("no time is left" if step.share and left <= 0 else None)
            print(f"\n===== {step.name}: {skip or shlex.join(step.command)}", file=log)
            if skip:
                record: dict[str, Any] = {"status": "skipped", "reason": skip}
            else:
                record = run_step(step, left * step.share / shares if step.share else left, log)
            records.append({"name": step.name, **record})
            lines = [f"===== {step.name}: {record['status']}"]
            if step.name == HEADLINE and "bench" in record:
                facts["headline"] = headline(record["bench"])
                lines += map(_FIGURE.format_map, facts["headline"])
            for stream in (log, sys.stdout):
                print(*lines, sep="\n", file=stream, flush=True)
            passed = len(records) == len(steps) and all(r["status"] in _SOUND for r in records)
            report = {**facts, "passed": passed, "seconds": time.monotonic() - start}
            text = json.dumps(report | {"steps": records}, indent=1)
            (out / "gpu_check.json").write_text(text + "\n")
    return passed


def headline(bench: dict[str, Any]) -> list[dict[str, Any]]:
    """The raw dense loader's figures beside `TARGETS`, for each rival that ran."""
    contenders, figures = bench["results"][0]["contenders"], []
    for rival, target in TARGETS.items():
        seconds = [row["seconds"] for name, row in contenders.items() if name.startswith(rival)]
        if seconds:
            ratio = min(seconds) / contenders["sparseloader"]["seconds"]
            verdict = "met" if ratio >= target else "missed"
            figures.append({"rival": rival, "ratio": ratio, "target": target, "verdict": verdict})
    return figures


def run_step(step: Step, limit: float, log: TextIO) -> dict[str, Any]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if not find_spec("deflate"):
            Path(folder, "deflate.py").write_text(_DEFLATE_BY_ZLIB)
        result, environment = Path(folder, "result"), _environment(folder) | step.environment
        command = [word.replace(RESULT, str(result)) for word in step.command]
        try:
            status, code = _call(step, command, environment, limit, log)
        except OSError as error:
            return {"status": "failed", "reason": str(error)}
        found = _read(result)
    tests = found.get("tests", {})
    if status in _SOUND and tests.get("failed"):
        status = "failed"
    elif (status in _SOUND or code == _NO_TESTS_COLLECTED) and tests.get("passed") == 0:
        status = "skipped"
    return {"status": status, "exit_code": code, "seconds": time.monotonic() - start, **found}


def _environment(modules: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), modules, os.environ.get("PYTHONPATH")]))
    # Whatever pytest plugins the machine has are kept out, since warnings are errors.
    settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return {**os.environ, **settings, "COLUMNS": "120"}


def _call(
    step: Step, command: list[str], environment: dict[str, str], limit: float, log: TextIO
) -> tuple[str, int | None]:
    """The status and any exit code. Nothing that the command started outlives it."""
    output = Path(log.name)
    before = output.stat().st_size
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
        status = _watch(step, process, limit, output)
        if status is None:
            return "failed" if process.returncode else "passed", process.returncode
        if status in _SOUND and _FAILURE.search(output.read_bytes()[before:].decode("latin-1")):
            status = "failed"
        os.killpg(process.pid, signal.SIGINT)  # on which pytest still writes its report
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return status, None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _watch(step: Step, process: subprocess.Popen[bytes], limit: float, output: Path) -> str | None:
    """Why the process must be stopped, or None once it ends by itself.

    A step that needn't reach its end is stopped at its next output, which shows that it isn't hung.
    """
    start = heard = time.monotonic()
    size = output.stat().st_size
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return None
        now, before, size = time.monotonic(), size, output.stat().st_size
        heard = now if size > before else heard
        if now - heard > step.patience:
            return "hung"
        if now - start > limit and (size > before or not step.share):
            return "passed as far as time lasted" if step.share else "timed out"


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
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help="for all steps; the last may take 90 more"
    )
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
