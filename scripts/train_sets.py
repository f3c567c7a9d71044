"""Train a small set model on a synthetic screen, and recover its known effects on held-out cells.

    python scripts/train_sets.py

Each perturbation changes a few genes by known factors. The model takes a set of control cells and
a perturbation, and predicts the perturbed set. No cell is paired with another in truth, so the loss
compares the two sets as wholes. The script exits with a non-zero status if it misses the effects.
"""

import argparse
import sys

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

import sparseloader as sl

TYPES, PERTS, GENES, CHANGED = 3, 13, 200, 10
SIZE, SETS_A_BATCH = 32, 8
LEAST_CORRELATION = 0.9


def synthetic_screen(n_cells: int) -> tuple[sl.CSRStore, np.ndarray]:
    """Poisson counts, and each perturbation's log fold changes. The first is the control."""
    rng = np.random.default_rng(0)
    baseline = rng.lognormal(0, 0.7, (TYPES, GENES))
    effects = np.zeros((PERTS, GENES))
    for effect in effects[1:]:
        signs = rng.choice([-1, 1], CHANGED)
        effect[rng.choice(GENES, CHANGED, replace=False)] = signs * rng.uniform(0.7, 1.5, CHANGED)
    types = rng.integers(TYPES, size=n_cells)
    perts = rng.integers(1, PERTS, n_cells) * (rng.random(n_cells) > 0.2)
    counts = sp.csr_matrix(rng.poisson(baseline[types] * np.exp(effects[perts])))
    names = np.array(["ctrl", *(f"gene{k:02}" for k in range(1, PERTS))])
    return sl.load(counts, obs={"celltype": types, "pert": names[perts]}), effects


class SetModel(nn.Module):
    """Scales each control cell's genes, by the perturbation and by what the set looks like."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.cell = nn.Sequential(nn.Linear(GENES, width), nn.Tanh())
        self.pert = nn.Embedding(PERTS, width)
        self.change = nn.Linear(2 * width, GENES)
        nn.init.zeros_(self.change.weight)

    def forward(self, controls: Tensor, pert: Tensor) -> Tensor:
        context = self.cell(controls.log1p()).mean(1)
        change = self.change(torch.cat([context, self.pert(pert)], 1))
        return controls * change.exp()[:, None]


def sums(batch: dict, model: SetModel) -> tuple[Tensor, Tensor, Tensor]:
    """Each set's control, predicted and observed counts, without its filling: `[sets, genes]`."""
    controls, mask = batch["control"]["X"], batch["mask"][..., None]
    sets = (controls, model(controls, batch["pert"][:, 0]), batch["X"])
    return tuple((cells * mask).sum(1) for cells in sets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    store, effects = synthetic_screen(args.cells)
    sets = sl.Sets(["celltype", "pert"], SIZE, control={"pert": "ctrl"})
    train, test = (
        sl.SparseLoader(store, SETS_A_BATCH, shuffle=True, rows=rows, sampler=sets, obs=["pert"])
        for rows in sl.split(store, [0.75, 0.25], stratify="pert")
    )

    torch.manual_seed(0)
    model = SetModel().to(store.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.epochs * len(train))
    for _ in range(args.epochs):
        for batch in train:
            _, predicted, observed = sums(batch, model)
            loss = nn.functional.poisson_nll_loss(predicted, observed, log_input=False)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    totals = torch.zeros(3, PERTS, GENES, device=store.device)
    with torch.no_grad():
        for batch in test:
            totals.index_add_(1, batch["pert"][:, 0], torch.stack(sums(batch, model)))
    predicted, observed = (totals[1:] / totals[0]).log().cpu().numpy()
    correlation = np.corrcoef(predicted.ravel(), effects.ravel())[0, 1]
    top = np.argsort(-np.abs(predicted[1:]), axis=1)[:, :CHANGED]
    found = np.count_nonzero(np.take_along_axis(effects[1:], top, 1))
    print("On held-out cells, the predicted log fold changes")
    print(f"  correlate with the true ones at {correlation:.3f},")
    print(
        f"  with the observed ones at {np.corrcoef(predicted.ravel(), observed.ravel())[0, 1]:.3f},"
    )
    print(f"  and put {found} of the {top.size} changed genes first.")
    sys.exit(0 if correlation >= LEAST_CORRELATION else 1)


if __name__ == "__main__":
    main()
