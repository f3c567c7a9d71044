"""A state, and the rows that follow it, are what the first release gave. These can't change."""

import hashlib
import json
from itertools import islice

import numpy as np
import pytest

import sparseloader as sl

N_ROWS = 3001
DENSE = np.arange(N_ROWS * 7).reshape(N_ROWS, 7) ** 2 % 11 % 4
OBS = {"kind": np.array(list("aaabbc"))[np.arange(N_ROWS) % 6]}
WEIGHTS = np.arange(N_ROWS) % 17 / 3
#: The arguments of `load` and of the loader.
CASES = {
    "in order": ({}, {"shuffle": False}),
    "shuffled": ({}, {}),
    "packed, on disk": ({"mmap": True}, {}),
    "some rows": ({}, {"rows": np.arange(2900, 5, -3)}),
    "blocks": ({}, {"block_size": 3}),
    "weights": ({}, {"weights": WEIGHTS, "rows": slice(100, None)}),
    "balance": ({}, {"balance": "kind"}),
    "a rank": ({}, {"rank": 1, "world_size": 3, "min_batch_size": 30}),
    "a shard": ({"shard": (1, 3)}, {}),
    "a weighted shard": ({"shard": (2, 3)}, {"weights": WEIGHTS[:1000]}),
}
CHECKSUMS = {
    "in order": "358f742b88c42af2",
    "shuffled": "cde8782033c4d08f",
    "packed, on disk": "cde8782033c4d08f",
    "some rows": "d0fada5452744ece",
    "blocks": "77b634f2a2f94125",
    "weights": "5c58610e28520758",
    "balance": "8faaa850e32603c6",
    "a rank": "d75e720dadd0c486",
    "a shard": "93aea39e43b61a78",
    "a weighted shard": "8c4196032c380588",
}


def checksum(case, folder):
    loading, options = CASES[case]
    sl.convert(DENSE, folder, obs=OBS, packed="packed" in case)
    store = sl.load(folder, device="cpu", **loading)
    saved, resumed = (
        sl.SparseLoader(store, 32, **{"shuffle": True, "seed": 7, **options}) for _ in range(2)
    )
    saved.set_epoch(2)
    list(islice(saved, 5))
    state = json.dumps(saved.state_dict(), sort_keys=True)
    resumed.load_state_dict(json.loads(state))
    rows = [[batch["index"].tolist() for batch in resumed] for _ in range(2)]
    return hashlib.sha256(f"{state}{rows}".encode()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_a_state_and_the_rows_after_it(case, tmp_path):
    assert checksum(case, tmp_path / "store") == CHECKSUMS[case]
