"""Check that `sl.Sets` draws as cell-load does, and show where the two differ on purpose.

    pip install --no-deps --target peers cell-load toml
    PYTHONPATH=peers python scripts/compare_cell_load.py

It also needs anndata and Lightning. It exits with a non-zero status if a check fails.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from scipy import stats

import sparseloader as sl
from sparseloader.bench.screens import CONTROL, cell_load_loader, screen_labels, write_for_cell_load

ROWS, SIZE, SETS_A_BATCH, EPOCHS = 1200, 16, 8, 8
#: The least p-value that passes. Every draw is seeded.
RARE = 1e-3
#: For each of cell-load's `basal_mapping_strategy`, the same in our terms.
STRATEGIES = {
    "random": {"by": ["celltype", "pert"]},
    "batch": {"by": ["plate", "celltype", "pert"], "fallback": ["celltype"]},
}


def main() -> None:
    obs = screen_labels(ROWS, n_types=2, n_perts=8, n_plates=3)
    # Cells of one type on one plate have no control there, and must fall back.
    obs.loc[obs.eval("celltype == 'type0' and pert == 'ctrl' and plate == 'plate0'"), "plate"] = (
        "plate1"
    )
    matrix = sp.csr_matrix(np.arange(ROWS, dtype=np.float32)[:, None])  # a row holds its number
    store, passed = sl.load(matrix, obs=obs, device="cpu"), True
    with tempfile.TemporaryDirectory() as folder:
        config = write_for_cell_load(Path(folder), matrix, obs)
        for strategy, options in STRATEGIES.items():
            np.random.seed(0)  # noqa: NPY002, which is what cell-load shuffles with
            theirs = cell_load_loader(config, SETS_A_BATCH, SIZE, basal_mapping_strategy=strategy)
            sets = sl.Sets(size=SIZE, control={"pert": CONTROL}, **options)
            ours = sl.SparseLoader(store, SETS_A_BATCH, shuffle=True, sampler=sets)
            drawn = [
                epochs(ours, lambda batch: (batch["X"], batch["control"]["X"])),
                epochs(theirs, lambda batch: (batch["pert_cell_emb"], batch["ctrl_cell_emb"])),
            ]
            print(f"basal_mapping_strategy={strategy!r}")
            passed &= compare(obs, sets, *drawn)
    sys.exit(0 if passed else 1)


def epochs(loader: Any, values: Any) -> np.ndarray:
    """Row numbers, as `[rows or controls, epochs, sets, size]`."""

    def epoch() -> torch.Tensor:
        return torch.cat([torch.stack(values(batch)).reshape(2, -1, SIZE) for batch in loader], 1)

    return torch.stack([epoch() for _ in range(EPOCHS)], 1).long().numpy()


def compare(obs: pd.DataFrame, sets: sl.Sets, *both: np.ndarray) -> bool:
    """Print each check, with sparseloader's figure before cell-load's."""
    match = [name for name in sets.by if name != "pert"]
    group, pool = (
        obs.groupby(list(by), observed=True).ngroup().to_numpy() for by in (sets.by, match)
    )
    is_pure = all((group[rows] == group[rows[..., :1]]).all() for rows, _ in both)
    n_sets = [Counter(group[rows[..., 0]].ravel()) for rows, _ in both]
    # How often each control is the partner of a row of each pool: `[2, pools, rows]`.
    counts = np.zeros((2, pool.max() + 1, ROWS))
    for table, (rows, controls) in zip(counts, both, strict=True):
        np.add.at(table, (pool[rows], controls), 1)
    tests = [
        stats.chi2_contingency(one[:, one.any(0)], correction=False)
        for one in counts.swapaxes(0, 1)
    ]
    p_value = stats.chi2.sf(sum(t.statistic for t in tests), sum(t.dof for t in tests))
    # Both draw with replacement, so a set's controls repeat equally often.
    distinct = [[len(set(one)) for one in controls.reshape(-1, SIZE)] for _, controls in both]
    p_distinct = stats.ttest_ind(*distinct).pvalue
    checks = {
        "each set is of one group": is_pure,
        "each group has equally many sets": n_sets[0] == n_sets[1],
        "each row may get the same controls": np.array_equal(counts[0] > 0, counts[1] > 0),
        f"each control comes equally often (p = {p_value:.2f})": p_value > RARE,
        f"a set has equally many distinct controls (p = {p_distinct:.2f})": p_distinct > RARE,
    }
    for name, is_true in checks.items():
        print(f"  {'agree ' if is_true else 'DIFFER'}  {name}")
    seen = (np.mean([len(np.unique(one)) / ROWS for one in rows]) for rows, _ in both)
    print("  rows that an epoch holds: {:.1%} and {:.1%}".format(*seen))
    print(
        "  whole sets that come again in the next epoch: {:.0%} and {:.0%}".format(*map(kept, both))
    )
    return all(checks.values())


def kept(drawn: np.ndarray) -> float:
    first, second = (
        {frozenset(one) for one in rows if len(set(one)) == SIZE} for rows in drawn[0, :2]
    )
    return len(first & second) / len(first)


if __name__ == "__main__":
    main()
