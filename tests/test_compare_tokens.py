"""The comparison finds the manual's recipes, and its checks can fail. It installs nothing here."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import sparseloader as sl
from tests.matrices import counts

pytest.importorskip("transformers")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    return importlib.import_module("compare_tokens")


def test_every_recipe_runs_at_the_length_asked_for(script, tmp_path):
    cells = script.read_cells(sl.convert(counts(40, 300), tmp_path / "cells"), 30)
    for model in script.CHECKS:
        made = script.recipe(model, cells, 9)
        assert made.tokens.length == 9 or model == "scFoundation"
        for array in script.joined(map(made.collate, made.loader), 0, {}).values():
            assert len(array) == cells.counts.shape[0]


def test_its_tests_tell_distributions_apart(script):
    one, same, other = np.random.default_rng(0).poisson([[3], [3], [3.3]], (3, 5000))
    for check in (script.same_shares, script.same_distribution):
        assert [check("", one, sample)[1] for sample in (same, other)] == [True, False]
