"""Grids, shared memory and arguments for the kernels in the `.cu` files.

CuPy checks neither the count nor the types of a kernel's arguments: it packs each Python int as
64 bits. So every parameter is a pointer or a long long, and tensors are checked here.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, index_type
from ..form import Form
from ..interface import Gather, SparseRows, Tokenize
from ..packed import PackedRows
from ..tokens import TokenArrays, TokenRules
from . import runtime

#: The most output that one block builds. Eight such blocks fit a multiprocessor since sm_80.
TILE_BYTES = 16 << 10
_VECTOR_BYTES = 16
#: The most columns that one block of `unpack` sorts. At two bits each, they take 32 KB.
TILE_COLUMNS = 1 << 17
_WARP = 32
#: The columns that one warp of `column_moments` owns, as in moments.cu.
_MOMENT_TILE = 256
#: The most that its parts' tables take. That is 4,096 warps, about what a large GPU runs at once.
_TABLE_BYTES = 32 << 20
#: With more searches than this for each entry, columns are added by atomics.
_SEARCHES_AN_ENTRY = 8

C_TYPE = {
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.uint16: "unsigned short",
    torch.int16: "short",
    torch.int32: "int",
    torch.uint32: "unsigned",
    torch.int64: "long long",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_WORD_OF_SIZE = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "long long"}


def gather(
    matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype, tile_bytes: int = TILE_BYTES
) -> Gather:
    device, n_columns = matrix.device, matrix.n_columns
    kernel = _load("gather.cu", "gather", matrix, dtype, real)

    # Tiles of equal size, in whole vectors.
    row_vectors = max(1, -(-n_columns * dtype.itemsize // _VECTOR_BYTES))
    tile_vectors = -(-row_vectors // -(-row_vectors * _VECTOR_BYTES // tile_bytes))
    tiles = -(-row_vectors // tile_vectors)
    tile_columns = tile_vectors * _VECTOR_BYTES // dtype.itemsize
    shared_bytes = (tile_vectors + 1) * _VECTOR_BYTES
    max_rows = runtime.MAX_BLOCKS // tiles

    fill = form.fill()
    fill = None if fill is None else fill.to(dtype).contiguous()
    source, owners = _source(matrix, form, real)
    sizes = (matrix.n_rows, n_columns, tile_columns)
    fixed = runtime.prepared((*source, *pointers(device, fill), *sizes))

    # `_owners` keeps alive the memory that `fixed` points into.
    def run(rows: Tensor, out: Tensor, _owners: object = (owners, fill)) -> None:
        count = rows.numel()
        if not (  # spelled out, since this runs for every batch
            rows.dtype is torch.int64
            and out.dtype is dtype
            and out.shape == (count, n_columns)
            and rows.device == device == out.device
            and rows.is_contiguous()
            and out.is_contiguous()
        ):
            raise ValueError(
                f"gather needs int64 rows and a {dtype} output of {count} x {n_columns}, "
                f"both contiguous and on {device}"
            )
        if not n_columns:
            return
        while count > max_rows:
            kernel(max_rows * tiles, shared_bytes, (*fixed, rows.data_ptr(), out.data_ptr()))
            rows, out, count = rows.view(-1)[max_rows:], out[max_rows:], count - max_rows
        if count:  # CuPy would turn a grid of 0 into 1
            kernel(count * tiles, shared_bytes, (*fixed, rows.data_ptr(), out.data_ptr()))

    return run


def sparse_rows(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> SparseRows:
    device, team = matrix.device, _team(matrix)
    kernel = _load("sparse_rows.cu", "sparse_rows", matrix, dtype, real)
    source, owners = _source(matrix, form, real)
    fixed = runtime.prepared((*source, team))

    def run(
        rows: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, _owners: object = owners
    ) -> None:
        count = rows.numel()
        if not (
            rows.dtype is offsets.dtype is columns.dtype is torch.int64
            and values.dtype is dtype
            and offsets.numel() == count + 1
            and columns.numel() == values.numel()
        ):
            raise ValueError(
                f"sparse_rows needs int64 rows, {count + 1} int64 offsets, and as many int64 "
                f"columns as {dtype} values"
            )
        if count and values.numel():
            batch = pointers(device, rows, offsets, columns, values)
            kernel(_blocks(count * team), 0, (*fixed, count, *batch))

    return run


def tokens(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tokenize:
    device, kernel = matrix.device, _load("tokens.cu", "tokens", matrix, dtype, real)
    source, owners = _source(matrix, form, real)
    fixed = runtime.prepared((*source, matrix.n_rows))
    types = (torch.int64, dtype, torch.bool, torch.bool)

    def run(
        rules: TokenRules, key: int, rows: Tensor, row_ids: Tensor, out: TokenArrays,
        _owners: object = owners,
    ) -> None:  # fmt: skip
        count = rows.numel()
        shape, given = (count, rules.length), zip(out, types, strict=True)
        if not (
            rows.dtype is row_ids.dtype is torch.int64
            and row_ids.numel() == count <= runtime.MAX_BLOCKS
            and all(x is None or (x.dtype is kind and x.shape == shape) for x, kind in given)
        ):
            raise ValueError(f"tokens needs int64 rows and their ids, and {shape} each of {types}")
        if count:
            arrays = pointers(device, rules.ids, rules.special, rows, row_ids, *out)
            kernel(count, 2 * rules.bins * real.itemsize, (*fixed, *rules.numbers, key, *arrays))

    return run


def values(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    out = matrix.indptr.new_empty(matrix.nnz, dtype=dtype)
    if matrix.nnz:
        kernel, team = _load("sparse_rows.cu", "sparse_rows", matrix, dtype, real), _team(matrix)
        source, _owners = _source(matrix, form, real)
        batch = pointers(matrix.device, None, matrix.indptr, None, out)
        kernel(_blocks(matrix.n_rows * team), 0, (*source, team, matrix.n_rows, *batch))
    return out


def moments(matrix: Csr, form: Form, axis: int, center: Tensor | None) -> Tensor:
    real, n_rows, n_columns = torch.float64, matrix.n_rows, matrix.n_columns
    size = n_rows if axis else n_columns
    if center is not None and (center.dtype, center.shape) != (real, (size,)):
        raise ValueError(f"moments needs a center of {size} float64 values")
    if not matrix.nnz:
        return matrix.indptr.new_zeros(4, size, dtype=real)
    source, _owners = _source(matrix, form, real)

    def launch(name: str, n_warps: int, out: Tensor, *sizes: int) -> Tensor:
        arguments = (*source, *pointers(matrix.device, center, out), n_rows, *sizes)
        _load("moments.cu", name, matrix)(_blocks(n_warps * _WARP), 0, arguments)
        return out

    if axis:
        return launch("row_moments", n_rows, matrix.indptr.new_empty(4, size, dtype=real))
    tiles = -(-n_columns // _MOMENT_TILE)
    is_thin = n_rows * tiles > _SEARCHES_AN_ENTRY * matrix.nnz
    if is_thin and not torch.are_deterministic_algorithms_enabled():
        return launch("scatter_moments", n_rows, matrix.indptr.new_zeros(4, size, dtype=real), size)
    most_parts = max(1, _TABLE_BYTES // (4 * real.itemsize * tiles * _MOMENT_TILE))
    part_rows = max(2 * _WARP, -(-n_rows // most_parts))
    tables = matrix.indptr.new_empty(-(-n_rows // part_rows), 4, size, dtype=real)
    launch("column_moments", len(tables) * tiles, tables, size, part_rows)
    return tables.sum(0) if len(tables) > 1 else tables[0]


def take(offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor) -> None:
    count = rows.shape[0]
    if {offsets.dtype, rows.dtype, out_offsets.dtype} != {torch.int64}:
        raise ValueError("take needs int64 rows and offsets")
    if out.itemsize != array.itemsize or out_offsets.shape != (count + 1,):
        raise ValueError(f"take needs an output of {array.dtype}, with {count + 1} offsets")
    if not out.numel():
        return
    kernel = runtime.load("take.cu", f"take<{_WORD_OF_SIZE[array.itemsize]}>", array.device)
    for start in range(0, count, runtime.MAX_BLOCKS):
        arguments = pointers(array.device, offsets, array, rows[start:], out_offsets[start:], out)
        kernel(min(runtime.MAX_BLOCKS, count - start), 0, arguments)


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    device, index, count = packed.device, index_type(packed.n_columns), rows.shape[0]
    given = (rows.dtype, out.indptr.dtype, out.indices.dtype, out.data.dtype, out.n_rows)
    if given != (torch.int64, torch.int64, index, packed.value_type, count):
        raise ValueError(f"unpack needs int64 rows, and {count} rows of the matrix's own types")
    if not out.nnz:
        return
    word = _WORD_OF_SIZE[packed.value_type.itemsize]
    kernel = runtime.load("unpack.cu", f"unpack<{C_TYPE[index]}, {word}>", device)

    tiles, tile_columns, columns = 1, 0, None
    if packed.is_renumbered:  # tiles of equal size, in whole words of the bitmap
        tiles, columns = -(-packed.n_columns // TILE_COLUMNS), packed.columns
        tile_columns = 32 * -(-packed.n_columns // (32 * tiles))
    fixed = (*pointers(device, packed.word_offsets, packed.words, columns), tiles, tile_columns)
    max_rows = runtime.MAX_BLOCKS // tiles
    for start in range(0, count, max_rows):
        part = pointers(device, rows[start:], out.indptr[start:], out.indices, out.data)
        kernel(min(max_rows, count - start) * tiles, tile_columns // 4, fixed + part)


def _load(file: str, name: str, matrix: Csr, *more_types: torch.dtype) -> runtime.Kernel:
    """The kernel whose template arguments are the matrix's types, then these."""
    types = ", ".join(C_TYPE[t] for t in (matrix.indices.dtype, matrix.data.dtype, *more_types))
    return runtime.load(file, f"{name}<{types}>", matrix.device)


def _source(matrix: Csr, form: Form, real: torch.dtype) -> tuple[tuple[int, ...], object]:
    """A kernel's leading arguments, the matrix's and the form's, and what owns their memory."""
    device, (flags, *operands) = matrix.device, form.operands(real)
    vectors = [vector if isinstance(vector, Tensor) else None for vector in operands]
    arrays = pointers(device, matrix.indptr, matrix.indices, matrix.data)
    return (*arrays, flags, *pointers(device, *vectors)), (matrix, operands)


def _team(matrix: Csr) -> int:
    """Threads for a row: a power of two that leaves each a few entries of a typical one."""
    typical = matrix.nnz // max(1, matrix.n_rows)
    return min(max(_WARP, 1 << (typical // 4).bit_length()), runtime.THREADS)


def _blocks(n_threads: int) -> int:
    """The grid of a kernel whose blocks go on to further rows if there are too few of them."""
    return min(-(-n_threads // runtime.THREADS), runtime.MAX_BLOCKS)


def pointers(device: torch.device, *tensors: Tensor | None) -> tuple[int, ...]:
    """The addresses of contiguous tensors on `device`, with 0 for None."""
    for tensor in tensors:
        if tensor is not None and (tensor.device != device or not tensor.is_contiguous()):
            raise ValueError(
                f"a kernel on {device} got a strided tensor, or one on {tensor.device}"
            )
    return tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
