"""Parts of every kind with the matrix that they stand for, and checks of a back end on them."""

import numpy as np
import scipy.sparse as sp
import torch

from sparseloader.kernels.csr import Csr, index_type, signed, widen
from sparseloader.store.layouts.column_map import ColumnMap
from sparseloader.store.layouts.combining import choose_rows, join
from sparseloader.store.layouts.interface import host_offsets
from sparseloader.store.layouts.packing import pack
from sparseloader.store.layouts.plain import Plain
from tests.cuda.exercises.gather import as_csr, reference

_HOST = torch.device("cpu")
_GUARD, _POISON = 32, 0x7B


def stored_part(rng, lengths, n_stored, dtype, packed):
    """A layout with rows of these lengths, whose values need `dtype`; and the same in scipy."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        choices = np.array([0.5, -0.5, -3, 100.25 if dtype.itemsize == 2 else 70_000.25])
    else:  # sums of a few stay in range, also for int64
        top = min(np.iinfo(dtype).max, 2**40)
        choices = np.array([1, 2, top, *([-1, -top] if dtype.kind == "i" else [])])
    x = sp.lil_matrix((len(lengths), n_stored))
    for row, length in enumerate(lengths):
        x.rows[row] = sorted(rng.choice(n_stored, length, replace=False).tolist())
        x.data[row] = rng.choice(choices, length).tolist()
    x = x.tocsr()
    csr = as_csr(x, value_type=getattr(torch, dtype.name))
    return pack(lambda: [csr], n_stored, _HOST) if packed else Plain(csr), x


def column_map(rng, kind, n_stored, n_columns):
    """A map, and the sparse matrix that does the same."""
    if kind == "none":
        return None, None
    if kind == "adds":
        targets = rng.choice(rng.integers(-1, n_columns, n_stored // 2 + 1), n_stored)
        stored, columns = np.arange(n_stored), targets
        made = ColumnMap.adding(targets, n_columns)
    else:  # "moves" keeps every stored column, "drops" only some, and "repeats" some several times
        pool = np.append(np.arange(n_stored), np.full(n_columns, -1))
        stored = rng.choice(
            pool[:n_columns] if kind == "moves" else pool, n_columns, kind == "repeats"
        )
        if kind == "sorted":
            stored[stored >= 0] = np.sort(stored[stored >= 0])
        columns, made = np.arange(n_columns), ColumnMap.selecting(stored, n_stored)
    given = (stored >= 0) & (columns >= 0)
    ones = np.ones(given.sum())
    return made, sp.csr_matrix((ones, (stored[given], columns[given])), (n_stored, n_columns))


def corpus(kinds, n_columns, lengths, device="cpu", chosen=None):
    """`Parts` from `(type, packed, stored columns, kind of map)`, the rows' room, and scipy's."""
    rng, layouts, maps, blocks = np.random.default_rng(n_columns), [], [], []
    for dtype, packed, n_stored, kind in kinds:
        layout, x = stored_part(rng, np.minimum(lengths, n_stored), n_stored, dtype, packed)
        made, same = column_map(rng, kind, n_stored, n_columns)
        layouts.append(layout.moved(lambda tensor: tensor.to(device)))
        maps.append(made)
        blocks.append(x if same is None else x @ same)
    joined, x = join(layouts, maps), sp.vstack(blocks, format="csr")
    if chosen is not None:
        joined, x = choose_rows(joined, np.array(chosen)), x[chosen]
    x.eliminate_zeros()
    x.sort_indices()
    return joined._in_place.parts, np.diff(joined.offsets), x


def check_read(backend, parts, room, x):
    """Every row in a shuffled order, and one that is given no room."""
    rows, device = np.append(np.random.default_rng(0).permutation(len(room)), 0), parts.device
    starts = host_offsets(np.append(room[rows[:-1]], 0))
    types = (index_type(parts.n_columns), parts.value_type)
    indices, data = (torch.empty(int(starts[-1]), dtype=dtype, device=device) for dtype in types)
    lengths = torch.full((len(rows),), -1, device=device)
    out = Csr(torch.from_numpy(starts).to(device), indices, data, parts.n_columns)
    backend.read_parts(parts, torch.from_numpy(rows).to(device), out, lengths)

    expected = x[rows[:-1]]
    assert lengths.tolist() == [*np.diff(expected.indptr), 0]
    written = np.concatenate(
        [start + np.arange(n) for start, n in zip(starts[:-1], lengths.tolist(), strict=True)]
    )
    indices, data = (signed(array).cpu()[written].view(array.dtype) for array in (indices, data))
    np.testing.assert_array_equal(widen(indices, torch.int64), expected.indices)
    wanted = torch.from_numpy(expected.data)
    wanted = wanted.to(data.dtype).double() if data.is_floating_point() else wanted
    np.testing.assert_array_equal(widen(data, torch.float64), wanted)


def check_gather(backend, parts, x, form, dtype=torch.float32, real=torch.float32, shift=0):
    """Every row, and some that are negative or out of range, into poisoned memory."""
    n_rows, device = x.shape[0], parts.device
    rows = [*np.random.default_rng(0).permutation(n_rows).tolist(), -1, n_rows, 1 << 62]
    start, size = _GUARD + shift, len(rows) * parts.n_columns
    n_bytes = (start + size + _GUARD) * dtype.itemsize
    memory = torch.full((n_bytes,), _POISON, dtype=torch.uint8, device=device).view(dtype)
    out = memory[start : start + size].view(len(rows), parts.n_columns)
    gather = backend.gather_parts(parts, form.moved(lambda vector: vector.to(device)), dtype, real)
    gather(torch.tensor(rows, device=device), out)
    guards = torch.cat([memory[:start], memory[start + size :]]).view(torch.uint8)
    assert (guards == _POISON).all(), "the kernel wrote outside its output"
    expected = torch.from_numpy(reference(x, form, rows)).to(dtype)
    atol = 0 if form.is_identity else 64 * torch.finfo(real).eps
    rtol = atol and max(atol, torch.finfo(dtype).eps)
    torch.testing.assert_close(out.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)
