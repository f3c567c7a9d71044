"""Other loaders as contenders, each at the best settings that its documentation gives.

They yield sparse rows or dense ones as suits them, and all end at the same dense tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .contenders import Contender, Job

#: annbatch shuffles runs of this many rows, as `block_size` does.
CHUNK_SIZE = 32
_PRELOADED_CHUNKS = 256


def installed_peers() -> dict[str, Callable[[Job], Contender]]:
    makers = {
        "scvi": ("scvi-tools", _scvi),
        "scdataset": ("scDataset", _scdataset),
        "annbatch": ("annbatch", _annbatch),
    }
    return dict(maker for module, maker in makers.items() if find_spec(module))


def _delivered(job: Job, dense: Any) -> Tensor:
    return torch.as_tensor(dense).to(job.device, job.dtype)


def _scvi(job: Job) -> Contender:
    from anndata import AnnData
    from scvi.data import AnnDataManager, fields
    from scvi.dataloaders import AnnDataLoader

    rows = np.arange(job.matrix.shape[0])
    adata = AnnData(job.matrix, obs=pd.DataFrame({"row": rows}, index=rows.astype(str)))
    registered = [
        fields.LayerField("X", None, is_count_data=False),
        fields.NumericalObsField("row", "row"),
    ]
    manager = AnnDataManager(fields=registered)
    manager.register_fields(adata)
    types = {"X": np.float32, "row": np.int64}
    loader = AnnDataLoader(
        manager, batch_size=job.batch_size, shuffle=True, data_and_attributes=types
    )
    return lambda: ((batch["row"].view(-1), _delivered(job, batch["X"])) for batch in loader)


def _scdataset(job: Job) -> Contender:
    from scdataset import BlockShuffling, scDataset

    def fetch(rows: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, Any]:
        return rows[chosen], job.matrix[chosen]

    def batch(fetched: tuple[np.ndarray, Any], chosen: np.ndarray) -> tuple[np.ndarray, Tensor]:
        return fetched[0][chosen], _delivered(job, fetched[1][chosen].toarray())

    rows, strategy = np.arange(job.matrix.shape[0]), BlockShuffling(block_size=16)
    dataset = scDataset(rows, strategy, job.batch_size, fetch_callback=fetch, batch_callback=batch)
    return lambda: iter(dataset)


def _annbatch(job: Job, matrix: Any = None) -> Contender:
    from annbatch import Loader

    chunks = max(_PRELOADED_CHUNKS, -(-job.batch_size // CHUNK_SIZE))
    loader = Loader(
        batch_size=job.batch_size,
        chunk_size=CHUNK_SIZE,
        preload_nchunks=chunks,
        shuffle=True,
        return_index=True,
        preload_to_gpu=False,
        to=None,
    ).add_dataset(job.matrix if matrix is None else matrix)
    return lambda: ((batch["index"], _delivered(job, batch["X"].toarray())) for batch in loader)


def annbatch_from_zarr(job: Job, folder: Path) -> Contender:
    """annbatch over its own sharded zarr, written to `folder` and read through zarrs."""
    import anndata
    import zarr
    from annbatch import write_sharded

    pipeline = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}
    with zarr.config.set(pipeline):
        write_sharded(zarr.open_group(folder, mode="w", zarr_format=3), anndata.AnnData(job.matrix))
        contender = _annbatch(
            job, anndata.io.sparse_dataset(zarr.open_group(folder, mode="r")["X"])
        )

    def epoch() -> Iterator[tuple[Any, Tensor]]:
        with zarr.config.set(pipeline):
            yield from contender()

    return epoch
