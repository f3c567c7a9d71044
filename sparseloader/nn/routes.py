"""Whether a layer's two products are quicker on a batch's entries, or on its dense rows."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Costs(NamedTuple):
    """Times for a forward and a backward pass, in any one unit."""

    #: On the dense route: for each cell, and for each cell and output, in 32 and in 16 bits.
    cell: float
    cell_product: float
    half_cell_product: float
    #: On the sparse route: for each entry, for each entry and output, and for each weight.
    entry: float
    entry_product: float
    weight: float
    #: It works on this many outputs at a time.
    lanes: int


#: The CPU's are fitted to one with AVX-512. The GPU's are estimates, from an H100's data sheet.
#: Other devices may have no sparse tensors at all.
COSTS = {
    "cpu": Costs(1.2, 0.03, 0.03, 6.5, 0.095, 0.0, 16),
    "cuda": Costs(4.0, 0.08, 0.007, 4.0, 3.7, 7.0, 32),
}


def is_sparse_quicker(
    shape: tuple[int, int], nnz: int, n_outputs: int, dtype: torch.dtype, device: torch.device
) -> bool:
    costs = COSTS.get(device.type)
    if costs is None:
        return False
    n_rows, n_columns = shape
    cell_product = costs.half_cell_product if dtype.itemsize == 2 else costs.cell_product
    dense = n_rows * n_columns * (costs.cell + cell_product * n_outputs)
    padded = n_outputs + -n_outputs % costs.lanes
    sparse = nnz * (costs.entry + costs.entry_product * padded)
    return sparse + costs.weight * n_columns * n_outputs < dense
