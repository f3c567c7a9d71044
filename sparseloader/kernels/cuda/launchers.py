"""Grids, shared memory and arguments for the kernels in the `.cu` files.

CuPy checks neither the count nor the types of a kernel's arguments: it packs each Python int as
64 bits. So every parameter is a pointer or a long long, and tensors are checked here.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr
from ..form import Form, Operands
from ..interface import Gather
from . import runtime

#: The most output that one block builds. Eight such blocks fit a multiprocessor since sm_80.
TILE_BYTES = 16 << 10
_VECTOR_BYTES = 16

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
    types = ", ".join(C_TYPE[t] for t in (matrix.indices.dtype, matrix.data.dtype, dtype, real))
    kernel = runtime.load("gather.cu", f"gather<{types}>", device)

    # Tiles of equal size, in whole vectors.
    row_vectors = max(1, -(-n_columns * dtype.itemsize // _VECTOR_BYTES))
    tile_vectors = -(-row_vectors // -(-row_vectors * _VECTOR_BYTES // tile_bytes))
    tiles = -(-row_vectors // tile_vectors)
    tile_columns = tile_vectors * _VECTOR_BYTES // dtype.itemsize
    shared_bytes = (tile_vectors + 1) * _VECTOR_BYTES
    max_rows = runtime.MAX_BLOCKS // tiles

    operands, fill = Operands.of(form, real), form.fill()
    fill = None if fill is None else fill.to(dtype).contiguous()
    arrays = (matrix.indptr, matrix.indices, matrix.data)
    factors = (*operands.vectors, fill)
    sizes = (matrix.n_rows, n_columns, tile_columns)
    fixed = runtime.prepared(
        (*pointers(device, *arrays), operands.flags, *pointers(device, *factors), *sizes)
    )

    # `_owners` keeps alive the memory that `fixed` points into.
    def run(rows: Tensor, out: Tensor, _owners: object = (arrays, factors)) -> None:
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


def pointers(device: torch.device, *tensors: Tensor | None) -> tuple[int, ...]:
    """The addresses of contiguous tensors on `device`, with 0 for None."""
    for tensor in tensors:
        if tensor is not None and (tensor.device != device or not tensor.is_contiguous()):
            raise ValueError(
                f"a kernel on {device} got a strided tensor, or one on {tensor.device}"
            )
    return tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
