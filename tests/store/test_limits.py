"""Past a limit the refusal is quick, and comes before the memory is asked for."""

import os
import subprocess
import sys

import pytest
import torch

from sparseloader.store import devices

UNDER_A_CAP = """
import resource, numpy as np, scipy.sparse as sp, torch, sparseloader as sl
from sparseloader.errors import CapacityError

wide = sp.csr_array(([1, 2], [0, 2_000_000_000], [0, 1, 2]), (2, 2_000_000_001))
store, ops = sl.load(wide, device="cpu"), sl.ops
logged = store.normalize_total().log1p()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), resource.RLIM_INFINITY))
for use in '''
    store*2 store+1 -store store.scale() store.tfidf() store[0] store.select_columns([0])
    ops.column_stats(store) ops.highly_variable(logged,1) ops.pca(store,1) torch.ones(2)@store
    ops.aggregate(store,[0,1]) sl.SparseLoader(store)
'''.split():
    try:
        eval(use)
    except CapacityError as error:
        assert "2,000,000,001" in str(error) or "A batch" in str(error), error
    else:
        raise AssertionError(use)
assert next(iter(sl.SparseLoader(logged, output="csr")))["X"].col_indices()[1] == 2_000_000_000
assert sl.load(store, packed=True, device="cpu").to_scipy().nnz == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_stray_column_number_is_a_memory_error_before_anything_is_allocated():
    subprocess.run([sys.executable, "-c", UNDER_A_CAP], check=True, timeout=300)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no sysconf")
def test_without_proc_as_on_macos_the_limit_is_the_machines_memory(monkeypatch):
    def absent(path):
        raise FileNotFoundError(path)

    monkeypatch.setattr(devices, "_table", absent)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with pytest.raises(MemoryError, match="Half"):
        devices.require(total + 1, torch.device("cpu"), "Half", "")
