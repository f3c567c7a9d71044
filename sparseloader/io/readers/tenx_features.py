"""Keeping one genome, or some feature types, of a 10x matrix."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..columns import with_columns
from ..source import Source, blaming, choose


def with_features(
    source: Source, genome: str | None, feature_types: tuple[str, ...] | None
) -> Source:
    var = source.var.frame
    keep = np.ones(len(var), bool)
    with blaming(source.name):
        if genome is not None:
            genomes = var["genome"] if "genome" in var else pd.Series([], dtype=object)
            choose("genome", genome, genomes[genomes != ""].unique())
            keep &= (genomes == genome).to_numpy()
        if feature_types is not None:
            # Before Cell Ranger 3 there were only genes.
            kinds = var.get("feature_types", pd.Series("Gene Expression", var.index))
            for kind in feature_types:
                choose("feature type", kind, kinds.unique())
            keep &= kinds.isin(feature_types).to_numpy()
    return source if keep.all() else with_columns(source, np.flatnonzero(keep))
