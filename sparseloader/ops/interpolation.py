"""`interpolate`: many curves on one grid.

It is a product with a matrix that has two entries in each column, one for the grid point on
either side. That matrix is kept as its two bands: two column numbers and a weight for each point.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.csr import accumulator_type
from ..store.arguments import dense_tensor
from ..store.devices import require
from ..store.matrix import Matrix
from ..store.store import CSRStore
from .blockwise import dense_blocks


def interpolate(x: Any, y: Any, points: Any) -> Tensor:
    """Every row of `y` interpolated linearly, as `numpy.interp` does for one.

    Parameters
    ----------
    x
        `[m]`: the grid, finite and never falling.
    y
        A store `[n, m]`, or a dense tensor or array `[..., m]`: the curves' values on the grid.
    points
        `[p]`, or any other shape: where to evaluate. Beyond the grid a curve keeps its end value.

    Returns
    -------
    Tensor
        `[..., p]` on the device and in the float type of `y`, and differentiable.

    Examples
    --------
    >>> sl.ops.interpolate([0, 1, 3], torch.tensor([[0., 2., 6.], [4., 0., 0.]]), [-1, 0.5, 2])
    tensor([[0., 1., 4.],
            [4., 2., 0.]])
    """
    curves = y._matrix if isinstance(y, CSRStore) else dense_tensor("y", y)
    real = accumulator_type(curves.device)
    grid = dense_tensor("x", x).to(curves.device, real).contiguous()
    places = dense_tensor("points", points).to(curves.device, real)
    if grid.ndim != 1 or not len(grid) or tuple(curves.shape[-1:]) != grid.shape:
        raise ValueError(
            f"x has shape {tuple(grid.shape)} and y has shape {tuple(curves.shape)}: x must be "
            "1-D, not empty, and as long as the rows of y"
        )
    if not bool(grid.isfinite().all() & (grid.diff() >= 0).all()):
        raise ValueError("x must be finite and never fall: sort it, and the columns of y with it")
    bands = _bands(grid, places.reshape(-1).contiguous())
    if isinstance(curves, Matrix):
        out = _blend_sparse(curves, *bands)
    else:
        out = _blend(curves if curves.is_floating_point() else curves.float(), *bands)
    return out.reshape((*curves.shape[:-1], *places.shape))


def _bands(grid: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The grid points on the left and right of each place, and the weight of the right one."""
    after = torch.searchsorted(grid, places, right=True)
    left, right = (after - 1).clamp(min=0), after.clamp(max=len(grid) - 1)
    inside = left != right
    offset = torch.where(inside | places.isnan(), places - grid[left], 0)
    return left, right, offset / torch.where(inside, grid[right] - grid[left], 1)


def _blend(curves: Tensor, left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    real = torch.promote_types(curves.dtype, torch.float32)
    low, high = (curves.index_select(-1, side).to(real) for side in (left, right))
    blend = torch.addcmul(low * (1 - weight).to(real), high, weight.to(real))
    # On a grid point the neighbour has no say, though zero times its NaN or infinity is NaN.
    return torch.where((weight == 0) & blend.isnan(), low, blend).to(curves.dtype)


def _blend_sparse(matrix: Matrix, left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    n_rows, n_points, dtype = matrix.shape[0], len(weight), matrix.value_type
    what = f"Interpolating {n_rows:,} rows at {n_points:,} points"
    require(n_rows * n_points * dtype.itemsize, matrix.device, what, "Take fewer rows at a time.")
    if 4 * n_points < matrix.shape[1]:  # most columns are never looked at
        used, (left, right) = torch.stack([left, right]).unique(return_inverse=True)
        matrix = matrix.select_columns(used.cpu().numpy())
    out = weight.new_empty(n_rows, n_points, dtype=dtype)
    for span, rows in dense_blocks(matrix, dtype, width=max(1, 4 * n_points)):
        out[span] = _blend(rows, left, right, weight)
    return out
