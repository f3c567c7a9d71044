"""One matrix of counts on every layout and tier."""

import numpy as np
import pandas as pd

import sparseloader as sl
from tests.loader.stores import shard_of

TIERS = ["plain", "packed", "disk", "shard", "corpus", "lazy columns", "thinned"]


def on_tier(tier, x, device, folder):
    """A store of `x` whose columns are named g0, g1 and so on."""
    var = pd.DataFrame(index=[f"g{j}" for j in range(x.shape[1])])
    store = sl.load(x, var=var, device=device, packed=tier == "packed")
    if tier == "disk":
        store.save(folder / "store", overwrite=True)
        return sl.load(folder / "store", device="cpu", mmap=True)
    if tier == "corpus":
        return sl.concat([store.take(slice(7)), store.take(slice(7, None))])
    if tier == "lazy columns":
        backwards = np.arange(x.shape[1])[::-1].copy()
        return store.select_columns(backwards).select_columns(backwards, copy=False)
    if tier == "shard":
        return shard_of(store, 0, 1)
    return store.thin(1.0) if tier == "thinned" else store
