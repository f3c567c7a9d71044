"""The studies of a synthetic atlas, any row of which can be worked out without reading a file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from torch import Tensor

from .synthetic import synthetic_counts

_GENES, _NNZ_PER_ROW, _GENE_ORDERS = 20_000, 6, 8
#: How many labels each categorical column has in a study.
_LABELS = {
    "celltype": 100, "tissue": 12, "disease": 8, "assay": 4, "sex": 2, "stage": 20,
    "ethnicity": 6, "donor": 25, "sample": 50, "batch": 10,
}  # fmt: skip
#: These columns' labels are a study's own.
_OWN_LABELS = ("donor", "sample", "batch")
#: The most rows that `match` makes dense.
_COMPARED = 256


@dataclass(frozen=True)
class Studies:
    """`n_parts` studies of `part_rows` cells, with barcodes, ten categorical columns and a number.

    Making a file takes longer than converting it. So each study is the first one, rewritten in
    place with other counts, other donors, samples and batches, and one of a few orders of genes.
    """

    n_parts: int
    part_rows: int

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return Studies, (self.n_parts, self.part_rows)

    @property
    def n_rows(self) -> int:
        return self.n_parts * self.part_rows

    def name(self, part: int) -> str:
        return f"study_{part:03}"

    @cached_property
    def obs(self) -> pd.DataFrame:
        """The first study's, without its barcodes. Some labels are far more common than others."""
        rng, columns = np.random.default_rng(0), {}
        for name, count in _LABELS.items():
            codes = (count * rng.random(self.part_rows) ** 2).astype(np.int8)
            columns[name] = pd.Categorical.from_codes(codes, self._labels(name, 0))
        return pd.DataFrame({**columns, "n_genes": np.diff(self._first.indptr)})

    def codes(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A column's codes within a study: for one study, or for these rows of the atlas."""
        codes = self.obs[name].cat.codes.to_numpy()
        return codes if rows is None else codes[rows % self.part_rows]

    def write(self, path: Path) -> None:
        """The first study, as an h5ad file."""
        import anndata

        numbers = np.random.default_rng(1).choice(4**16, self.part_rows, replace=False)
        bases = np.array([*b"ACGT"], "u1")[numbers[:, None] >> np.arange(0, 32, 2) & 3]
        barcodes = pd.Index([f"{code}-1" for code in bases.view("S16").ravel().astype(str)])
        var = pd.DataFrame(index=self._genes(0))
        anndata.AnnData(self._first, self.obs.set_axis(barcodes), var).write_h5ad(path)

    def rewrite(self, path: Path, part: int) -> None:
        """Turn the file that `write` made into that of another study."""
        import anndata
        import h5py

        with h5py.File(path, "r+") as file:
            file["X/data"][:] = self._first.data + part
            anndata.io.write_elem(file, "var", pd.DataFrame(index=self._genes(part)))
            for name in _OWN_LABELS:
                labels = np.array(self._labels(name, part), object)
                anndata.io.write_elem(file["obs"][name], "categories", labels)

    def match(self, batch: Tensor, rows: np.ndarray) -> bool:
        """Whether a dense or CSR batch starts with these rows of the atlas."""
        if batch.is_sparse_csr:
            arrays = (batch.values(), batch.col_indices(), batch.crow_indices())
            found = sp.csr_array(tuple(a.numpy() for a in arrays), batch.shape)[
                :_COMPARED
            ].toarray()
        else:
            found = batch[:_COMPARED].numpy()
        parts, within = np.divmod(rows[:_COMPARED], self.part_rows)
        expected = np.zeros((len(parts), _GENES), np.float32)
        for out, part, row in zip(expected, parts, self._first[within], strict=True):
            out[self._orders[part % _GENE_ORDERS][row.indices]] = row.data + part
        return np.array_equal(found, expected)

    @cached_property
    def _first(self) -> sp.csr_matrix:
        return synthetic_counts(self.part_rows, _GENES, _NNZ_PER_ROW)

    @cached_property
    def _orders(self) -> list[np.ndarray]:
        rng = np.random.default_rng(2)
        return [np.arange(_GENES), *(rng.permutation(_GENES) for _ in range(_GENE_ORDERS - 1))]

    def _genes(self, part: int) -> list[str]:
        return [f"ENSG{gene:011}" for gene in self._orders[part % _GENE_ORDERS].tolist()]

    def _labels(self, name: str, part: int) -> list[str]:
        owner = f"{self.name(part)} " if name in _OWN_LABELS else ""
        return [f"{owner}{name} {code}" for code in range(_LABELS[name])]
