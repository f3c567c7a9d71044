"""Running a script as a real torchrun job, on gloo and the loopback interface alone."""

import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

_ROOT = Path(__file__).parents[1]
_REPORTS = "SPARSELOADER_TEST_REPORTS"
_TIMEOUT_S = 600


def torchrun(script, *arguments, ranks=2, folder):
    """Run `script` in `folder`, and return what each rank passed to `report`, in rank order."""
    job = launch(script, *arguments, ranks=ranks, folder=folder)
    assert job.returncode == 0, job.stdout
    files = [Path(folder) / f"report{rank}.json" for rank in range(ranks)]
    reports = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return reports


def launch(script, *arguments, ranks=2, folder):
    """Run `script` in `folder`, and return the finished process, with stderr in its `stdout`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script, *arguments]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        _REPORTS: str(folder),
    }
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=_TIMEOUT_S)
        finally:
            job.terminate()  # torchrun passes this on to its ranks, which a kill would orphan
    return subprocess.CompletedProcess(job.args, job.returncode, output)


def report(result):
    """Inside a job: hand this rank's JSON-able result to the test, and leave the group."""
    file = Path(os.environ[_REPORTS]) / f"report{os.environ['RANK']}.json"
    file.write_text(json.dumps(result))
    if dist.is_initialized():
        gc.collect()  # a DDP model would keep the group's threads running into Python's exit
        dist.barrier()
        dist.destroy_process_group()
