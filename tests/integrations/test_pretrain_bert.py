"""The example in scripts/ learns, and goes on from its checkpoint."""

import math
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from sparseloader.bench.synthetic import labelled_counts

anndata = pytest.importorskip("anndata")
pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "scripts" / "pretrain_bert.py"
REAL = Path(os.environ.get("SPARSELOADER_CORPUS", ""), "pbmc_facs_counts_labelled.h5ad")


def test_the_loss_falls_and_a_second_run_goes_on(tmp_path, monkeypatch, capsys):
    file = REAL if REAL.exists() else tmp_path / "cells.h5ad"
    if not file.exists():
        anndata.AnnData(labelled_counts(600, 500, 60, n_labels=4)[0]).write_h5ad(file)

    def losses(steps):
        options = [f"--steps={steps}", "--length=16", "--genes=200", f"--out={tmp_path / 'runs'}"]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(file), *options])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        found = re.search(r"([\d.]+) untrained, ([\d.]+) after", capsys.readouterr().out)
        return float(found[1]), float(found[2])

    untrained, trained = losses(60)
    guessing = math.log(200)  # the loss of a model that knows only which tokens are genes
    assert trained < guessing - 0.1 < untrained
    assert losses(61) == pytest.approx((untrained, trained), abs=0.02)
