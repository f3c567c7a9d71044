"""scripts/convert_on_ray.py and Ray Train, on a real Ray that talks to this machine alone."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import sparseloader as sl
from tests.matrices import counts

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: install sparseloader[ray]")

ROOT = Path(__file__).parents[2]
FILES = {
    name: counts(n_rows, seed=n_rows)
    for name, n_rows in zip(
        ["in/a", "in/b.v2", "in/c", "in/d", "in/e", "other/a"], range(20, 26), strict=True
    )
}
#: The parts in the end, in order of name.
PARTS = {
    "a": "in/a", "b.v2": "in/b.v2", "broken": "in/e", "c": "in/c", "d": "in/d", "z": "other/a",
}  # fmt: skip


@contextmanager
def refusing_server():
    """The address of a web server that passes nothing on, and what it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            if super().parse_request():
                asked.append(self.path)
                self.send_error(503)
            return False

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def offline(home, server):
    """An environment in which Ray looks for nothing outside this machine."""
    # Without this file, Ray asks the metadata servers of three clouds which one it is in. It does
    # so even with no dashboard and no usage statistics.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: v for name, v in os.environ.items() if not name.upper().startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray then takes 127.0.0.1, and doesn't find its address from the route to a public host.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray Train polls the dashboard, and would try its usual port, which may be another's.
        "RAY_API_SERVER_ADDRESS": server,
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # Should a later Ray ask the web for anything, the request ends at the test's own server.
        **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], server),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
        "RAY_worker_niceness": "0",  # or other tests, running beside it, starve its workers
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the job has run."""
    folder = tmp_path_factory.mktemp("ray")
    for name, matrix in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        sp.save_npz(folder / f"{name}.npz", matrix)
    (folder / "in/broken.npz").write_bytes((folder / "in/a.npz").read_bytes()[:100])
    # Ray's sockets need a short path.
    with refusing_server() as (server, asked), tempfile.TemporaryDirectory() as scratch:
        job = subprocess.run(
            [sys.executable, Path(__file__).with_name("ray_job.py"), scratch],
            cwd=folder,
            env=offline(folder, server),
            capture_output=True,
            text=True,
            timeout=1200,
        )
    assert job.returncode == 0, job.stdout + job.stderr
    assert [path for path in asked if not path.startswith("/api/")] == []  # no other host
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    return json.loads((folder / "conversions.json").read_text())


def test_a_failed_file_is_named_and_loses_no_other(runs):
    first = runs["first"]
    assert (first["status"], sorted(first["parts"])) == (1, ["a", "b.v2", "c", "d"])
    failures = sorted(line for line in first["output"].splitlines() if line.startswith("failed"))
    assert "absent.npz: FileNotFoundError" in failures[0]
    assert "broken.npz: FormatError" in failures[1]
    assert "4 converted, 0 skipped, 2 failed" in first["output"]


@pytest.mark.parametrize(
    ("run", "status", "cause"),
    [
        ("one name", 2, "would both be the part 'a'"),
        ("a taken name", 1, "was made from"),
        ("other options", 1, "the options have changed"),
    ],
)
def test_no_input_is_taken_for_another(runs, run, status, cause):
    assert (runs[run]["status"], runs[run]["parts"]) == (status, runs["first"]["parts"])
    assert cause in runs[run]["output"]


def test_only_whole_parts_are_skipped(runs):
    first, second, third, last = (runs[k] for k in ("first", "second", "third", "overwrite"))
    assert (second["status"], sorted(second["parts"])) == (0, list(PARTS))
    assert [name for name in PARTS if second["parts"][name] == first["parts"].get(name)] == ["a"]
    assert "5 converted, 1 skipped, 0 failed" in second["output"]
    assert (third["status"], third["parts"]) == (0, second["parts"])
    assert [name for name in PARTS if last["parts"][name] != third["parts"][name]] == ["a"]


def test_the_parts_are_a_corpus(folder):
    expected = sp.vstack([FILES[name] for name in PARTS.values()]).toarray()
    store = sl.load(folder / "atlas", device="cpu")
    np.testing.assert_array_equal(store[:], expected)
    assert list(store.obs["part"].unique()) == list(PARTS)


@pytest.mark.parametrize("way", ["shard", "disk"])
def test_ray_train_sees_every_row_once_in_equal_steps(folder, way):
    expected = sp.vstack([FILES[name] for name in PARTS.values()]).toarray()
    ranks = [json.loads((folder / f"rank{rank}.json").read_text())[way] for rank in range(2)]
    orders = []
    for first, second in zip(*(rank["epochs"] for rank in ranks), strict=True):
        assert len(first) == len(second) == 5
        orders.append([row for batch in first + second for row in batch["rows"]])
        assert sorted(orders[-1]) == list(range(len(expected)))
        found = [row for batch in first + second for row in batch["X"]]
        np.testing.assert_array_equal(found, expected[orders[-1]])
    assert orders[0] != orders[1]
    assert ranks[0]["weights"] == ranks[1]["weights"]
