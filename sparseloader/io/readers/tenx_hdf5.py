"""10x Genomics HDF5 files, from Cell Ranger 1 on.

They are features by barcodes, compressed by barcode: the same arrays as CSR with cells for rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ...errors import FormatError, listing
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.layouts.canonical import checked_shape
from ..arrays import Compressed
from ..source import ChoiceError, Part, Request, Source, choose
from . import hdf5, nodes
from .tenx_features import with_features

_ARRAYS = ("indptr", "indices", "data")
_NOT_ANNOTATIONS = {*_ARRAYS, "shape", "barcodes", "genes", "gene_names", "_all_tag_keys", "id"}
# The names that scanpy gives them.
_RENAMED = {"name": "gene_symbols", "feature_type": "feature_types"}


def matrix_groups(file: Any) -> list[str]:
    """``["matrix"]`` since Cell Ranger 3, and before that one group for each genome."""
    groups = {name: node for name, node in file.items() if node and nodes.is_group(node)}
    found = sorted(n for n, group in groups.items() if "barcodes" in group and "indptr" in group)
    return ["matrix"] if "matrix" in found else found


def read(path: Path, request: Request) -> Source:
    with hdf5.opened(path) as file:
        names = matrix_groups(file)
        name, genome = names[0], request.genome
        if names != ["matrix"] and (genome is not None or len(names) > 1):
            if genome is None:
                raise ChoiceError(
                    f"it holds several genomes. Choose one with genome=: {listing(names)}"
                )
            choose("genome", genome, names)
            name, genome = genome, None
        group = file[name]
        matrix = _matrix(group)
        obs = _annotations(group, "barcodes", matrix.shape[0])
        if "features" in group:
            var = _annotations(group["features"], "id", matrix.shape[1])
        else:
            var = _annotations(group, "genes", matrix.shape[1])[[]]
            if "gene_names" in group:
                var["gene_symbols"] = nodes.values(group["gene_names"])

    def blocks() -> Iterator[Csr]:
        with hdf5.opened(path) as file:
            yield from _matrix(file[name]).blocks(request.scratch)

    source = Source(
        str(path), matrix.shape, blocks, matrix.stored, Table("obs", obs), Table("var", var)
    )
    return with_features(source, genome, request.feature_types)


def parts(path: Path) -> list[Part]:
    with hdf5.opened(path) as file:
        types = {name: str(_matrix(file[name]).data.dtype) for name in matrix_groups(file)}
    return [Part({} if n == "matrix" else {"genome": n}, "csr", t) for n, t in types.items()]


def _matrix(group: Any) -> Compressed:
    shape = checked_shape(nodes.values(nodes.child(group, "shape"))[::-1])
    return Compressed(
        "csr", shape, *(nodes.sliceable(nodes.child(group, name)) for name in _ARRAYS)
    )


def _annotations(group: Any, index: str, length: int) -> pd.DataFrame:
    """A frame of the group's arrays that have one entry for each of the names in `index`."""
    if nodes.child(group, index).shape != (length,):
        raise FormatError(
            f"{group[index].name!r} has shape {group[index].shape}, and the matrix needs {length:,}"
        )
    names = [
        n
        for n in group
        if n not in _NOT_ANNOTATIONS and getattr(group[n], "shape", None) == (length,)
    ]
    names.sort(key=lambda name: (name != "name", name))
    renamed = _RENAMED if index == "id" else {}
    columns = {renamed.get(name, name): nodes.values(group[name], gaps=True) for name in names}
    return pd.DataFrame(columns, index=pd.Index(nodes.values(group[index])))
