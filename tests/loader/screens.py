"""A small perturbation screen, samplers over it, and ways to read their epochs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.bench.screens import screen_labels
from tests.matrices import counts

ROWS = 150
X = counts(ROWS, 37)
OBS = screen_labels(ROWS, n_types=2, n_perts=6, n_plates=3).assign(number=np.arange(ROWS))
GRAPH = sp.csr_matrix(np.random.default_rng(0).random((ROWS, ROWS)) < 0.025)
CONTROL = {"pert": "ctrl"}
RARE = 1e-4  # the least p-value that passes; every draw is seeded


@dataclass
class Grids:
    """A sampler of the user's own: units of 2 by 3 rows, with gaps."""

    length: int = 23
    step: int = 1

    def __len__(self):
        return self.length

    def rows(self, units, epoch):
        rows = 6 * units[:, None, None] + np.arange(6).reshape(2, 3) + self.step * epoch
        return np.where(rows % 5 == 0, -1, rows % ROWS)


def screen(device="cpu"):
    return sl.load(X, obs=OBS, device=device)


def store_with(n_rows=None, **obs):
    """Just labels."""
    n_rows = n_rows or len(next(iter(obs.values())))
    return sl.load(
        sp.csr_matrix((n_rows, 1), dtype=np.uint8),
        obs=pd.DataFrame(obs, range(n_rows)),
        device="cpu",
    )


def samplers():
    return {
        "sets": sl.Sets(["celltype", "pert"], 4, short="pad", control=CONTROL),
        "neighbors": sl.Neighbors(GRAPH, 3),
        "own": Grids(),
    }


def epoch_of(batches):
    """`index`, `mask` and the controls' `index`, or None, of all units."""
    batches = list(batches)
    rows, mask = (torch.cat([b[key] for b in batches]).cpu().numpy() for key in ("index", "mask"))
    if "control" not in batches[0]:
        return rows, mask, None
    return rows, mask, torch.cat([b["control"]["index"] for b in batches]).cpu().numpy()


def units_of(batches):
    """Each unit's rows, and then its controls, as a list."""
    parts = ([b["index"], *([b["control"]["index"]] if "control" in b else [])] for b in batches)
    return [unit for part in parts for unit in torch.cat(part, 1).flatten(1).tolist()]
