import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.bench.contenders import Job
from sparseloader.bench.suites import sets
from sparseloader.bench.workloads import Settings
from tests.matrices import counts


@pytest.mark.filterwarnings("default")  # cell-load warns freely
def test_a_tiny_run():
    device = torch.device("cpu")
    results = {
        one.case["job"]: one.figures() for one in sets.run(Settings(device, repeats=1, scale=0.002))
    }
    assert {"epochs", "building", "an epoch's first batch"} <= set(results)
    assert all(figures[sets.OURS]["x baseline"] > 0 for figures in results.values())


def test_sets_of_other_numbers_are_not_timed():
    job = Job(counts().astype(np.float32), 256, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="made a wrong batch"):
        sets.compare(job, sl.load(counts() * 2, device="cpu"), 1, {})
