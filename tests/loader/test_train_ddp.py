"""The example in scripts/, as its docstring says to run it."""

import re
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

import sparseloader as sl
from tests.torchrun import launch

SCRIPT = Path(__file__).parents[2] / "scripts" / "train_ddp.py"


def test_it_learns_and_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # two ranks can't share one GPU
    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=600)
    counts = sp.csr_matrix(rng.poisson(rng.gamma(0.3, 2, (3, 200))[kind]))
    sl.load(counts, obs={"kind": kind}, device="cpu").save(tmp_path / "cells")
    printed = []
    for epochs in (2, 3):
        options = (f"--epochs={epochs}", "--batch-size=16", "--save-every=5")
        job = launch(SCRIPT, "cells", "kind", *options, folder=tmp_path)
        assert job.returncode == 0, job.stdout
        printed.append(dict(re.findall(r"epoch (\d): held-out accuracy ([\d.]+)", job.stdout)))
    assert float(printed[1]["2"]) > 0.95
    assert [list(run) for run in printed] == [["0", "1"], ["1", "2"]]
    steps = torch.load(tmp_path / "checkpoint.pt")["optimizer"]["state"][0]["step"]
    assert steps == 3 * (540 // 32)
