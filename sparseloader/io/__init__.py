"""Reading and writing: from any source to canonical row blocks, and on to a store or a folder."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from ..store.annotations import Table
from ..store.builder import build_plain
from ..store.devices import DeviceLike, resolve_device
from ..store.matrix import Matrix
from ..store.store import CSRStore
from .canonical import canonical


def load(
    source: Any, *, device: DeviceLike = None, obs: Any = None, var: Any = None, obsm: Any = None
) -> CSRStore:
    """An in-memory matrix as a store."""
    m = sp.csr_matrix(source.astype(np.float32) if source.dtype == np.float16 else source)
    parts = (m[start : start + 4096] for start in range(0, m.shape[0], 4096))
    blocks = (canonical(p.indptr, p.indices, p.data, m.shape[1]) for p in parts)
    layout = build_plain(blocks, m.shape[1], resolve_device(device))
    return CSRStore(
        Matrix(layout), Table.of("obs", obs, m.shape[0]), Table.of("var", var, m.shape[1]), obsm
    )
