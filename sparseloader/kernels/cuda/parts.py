"""Grids, shared memory and arguments for the two kernels that read parts."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, index_type
from ..form import Form
from ..interface import Gather
from ..parts import Parts
from . import runtime
from .launchers import C_TYPE, TILE_BYTES, TILE_COLUMNS, pointers

_VECTOR_BYTES = 16
#: The most output that one block writes, so that a few very wide rows still fill a GPU.
BAND_BYTES = 256 << 10
#: Shared memory for a row's entries: 3,072 of them, for float32 and up to 65,535 columns.
HELD_BYTES = 18 << 10


def gather_parts(parts: Parts, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    device, n_columns = parts.device, parts.n_columns
    if parts.adds or parts.repeats:
        raise ValueError("gather_parts neither adds up columns nor repeats them")
    kernel = _load("gather_parts", device, parts.maps.dtype, parts.value_type, dtype, real)

    # Bands of equal size, each of equal tiles, in whole vectors.
    row_vectors = max(1, -(-n_columns * dtype.itemsize // _VECTOR_BYTES))
    band_vectors = _equal_share(row_vectors, BAND_BYTES // _VECTOR_BYTES)
    tile_vectors = _equal_share(band_vectors, TILE_BYTES // _VECTOR_BYTES)
    band_vectors += -band_vectors % tile_vectors
    bands, per_vector = -(-row_vectors // band_vectors), _VECTOR_BYTES // dtype.itemsize
    entry_bytes = dtype.itemsize + parts.maps.itemsize
    room = HELD_BYTES // entry_bytes // 8 * 8
    shared_bytes = (tile_vectors + 1) * _VECTOR_BYTES + room * entry_bytes
    max_rows = runtime.MAX_BLOCKS // bands

    fill, (flags, *operands) = form.fill(), form.operands(real)
    vectors = [vector if isinstance(vector, Tensor) else None for vector in operands]
    vectors.append(None if fill is None else fill.to(dtype).contiguous())
    sizes = (tile_vectors * per_vector, bands, band_vectors * per_vector, room)
    fixed = runtime.prepared(
        (*_source(parts), flags, *pointers(device, *vectors), parts.n_rows, n_columns, *sizes)
    )

    # `_owners` keeps alive the memory that `fixed` points into.
    def run(rows: Tensor, out: Tensor, _owners: object = (parts, vectors)) -> None:
        count = rows.numel()
        if (rows.dtype, out.dtype, out.shape) != (torch.int64, dtype, (count, n_columns)):
            raise ValueError(
                f"gather_parts needs int64 rows and a {dtype} output of {count} x {n_columns}"
            )
        first_row, first_cell = pointers(device, rows, out)
        for start in range(0, count if n_columns else 0, max_rows):
            batch = (first_row + 8 * start, first_cell + start * n_columns * dtype.itemsize)
            kernel(min(max_rows, count - start) * bands, shared_bytes, (*fixed, *batch))

    return run


def read_parts(parts: Parts, rows: Tensor, out: Csr, lengths: Tensor) -> None:
    device, column, count = parts.device, index_type(parts.n_columns), rows.shape[0]
    given = (rows.dtype, lengths.dtype, out.indices.dtype, out.data.dtype, out.n_rows, len(lengths))
    if given != (torch.int64, torch.int64, column, parts.value_type, count, count):
        raise ValueError(f"read_parts needs int64 rows, and {count} rows of the parts' own types")
    if not out.nnz:
        lengths.zero_()
        return
    sum_type = torch.float64 if parts.value_type.is_floating_point else torch.int64
    kernel = _load("read_parts", device, parts.maps.dtype, column, parts.value_type, sum_type)
    sums = rows.new_empty(out.nnz, dtype=sum_type) if parts.adds else None
    n_words = max(1, -(-parts.n_columns // 32)) if parts.maps.numel() else 1
    tile_columns = 32 * _equal_share(n_words, TILE_COLUMNS // 32)
    fixed = (*_source(parts), parts.n_columns, tile_columns)
    for start in range(0, count, runtime.MAX_BLOCKS):
        arrays = (out.indptr[start:], out.indices, out.data, sums, lengths[start:])
        batch = pointers(device, rows[start:], *arrays)
        kernel(min(runtime.MAX_BLOCKS, count - start), tile_columns // 4, fixed + batch)


def _equal_share(total: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most` each, that cover `total`."""
    return -(-total // -(-total // most))


def _load(name: str, device: torch.device, *types: torch.dtype) -> runtime.Kernel:
    return runtime.load(f"{name}.cu", f"{name}<{', '.join(C_TYPE[t] for t in types)}>", device)


def _source(parts: Parts) -> tuple[int, ...]:
    maps = parts.maps if parts.maps.numel() else None
    table, runs, *rest = pointers(parts.device, parts.table, parts.runs, maps, parts.chosen)
    return table, runs, len(parts.runs), *rest
