"""A synthetic perturbation screen's labels, and cell-load's loader over the same screen."""

from __future__ import annotations

import io
import json
import logging
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

CONTROL = "ctrl"
_CONTROL_SHARE = 0.1
_SIZE_SPREAD = 0.5


def screen_labels(
    n_rows: int, n_types: int, n_perts: int, n_plates: int = 4, seed: int = 0
) -> pd.DataFrame:
    """`celltype`, `pert` and `plate`, in no order. `n_perts` counts the control, which a tenth of
    the rows have, and at least one of each cell type. The others' sizes are log-normal."""
    rng = np.random.default_rng(seed)
    chances = rng.lognormal(0, _SIZE_SPREAD, n_perts - 1)
    chances = np.r_[_CONTROL_SHARE, (1 - _CONTROL_SHARE) * chances / chances.sum()]
    types, perts = rng.integers(n_types, size=n_rows), rng.choice(n_perts, n_rows, p=chances)
    types[:n_types], perts[:n_types] = np.arange(n_types)[:n_rows], 0
    columns = {
        "celltype": (types, [f"type{k}" for k in range(n_types)]),
        "pert": (perts, [CONTROL, *(f"gene{k}" for k in range(1, n_perts))]),
        "plate": (rng.integers(n_plates, size=n_rows), [f"plate{k}" for k in range(n_plates)]),
    }
    return pd.DataFrame({name: pd.Categorical.from_codes(*pair) for name, pair in columns.items()})


def write_for_cell_load(
    folder: Path, matrix: sp.csr_matrix, obs: pd.DataFrame, dense: bool = False
) -> Path:
    """An uncompressed h5ad whose barcodes are row numbers, and the TOML file that names it.

    With `dense`, it has the matrix in ``obsm["X_hvg"]`` too, where STATE reads it.
    """
    import anndata

    data = anndata.AnnData(matrix, obs.set_axis(obs.index.astype(str)))
    if dense:
        data.obsm["X_hvg"] = matrix.toarray()
    data.write_h5ad(folder / "screen.h5ad")
    path = json.dumps(str(folder / "screen.h5ad"))
    config = folder / "screen.toml"
    config.write_text(f'[datasets]\nscreen = {path}\n[training]\nscreen = "train"\n')
    return config


def cell_load_loader(config: Path, n_sets: int, size: int, **options: Any) -> Any:
    """Its training `DataLoader`. By default a control is any of the same cell type."""
    logging.getLogger("cell_load").setLevel(logging.ERROR)
    with warnings.catch_warnings(), redirect_stderr(io.StringIO()):  # it silences all warnings
        from cell_load.data_modules import PerturbationDataModule

        names = {"pert_col": "pert", "cell_type_key": "celltype", "batch_col": "plate"}
        options = {"num_workers": 0, "output_space": "all", **names, **options}
        module = PerturbationDataModule(
            str(config), n_sets, cell_sentence_len=size, control_pert=CONTROL, **options
        )
        module.setup()
        loader = module.train_dataloader()
    loader.pin_memory = False
    return loader
