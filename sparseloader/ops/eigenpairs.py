"""The largest eigenpairs of a symmetric positive semi-definite matrix, given whole or as a map."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import scipy.linalg
import torch
from torch import Tensor

#: A residual under this share of its eigenvalue ends the iteration. The eigenvalue's own error
#: is of the order of its square.
_TOLERANCE = 3e-3
_MAX_PASSES = 100
#: The basis holds this many blocks, and restarts from the best half.
BASIS_BLOCKS = 6


def of_matrix(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest eigenvalues, falling, and their vectors as columns. Overwrites `matrix`."""
    size = len(matrix)
    if matrix.device.type == "cuda":
        values, vectors = torch.linalg.eigh(matrix)
    else:  # LAPACK can leave out the vectors that aren't wanted
        pairs = scipy.linalg.eigh(
            matrix.cpu().numpy().T, subset_by_index=(size - k, size - 1), overwrite_a=True
        )
        values, vectors = (torch.from_numpy(array).to(matrix.device) for array in pairs)
    return values[-k:].flip(0), vectors[:, -k:].flip(1)


def of_map(
    apply: Callable[[Tensor], Tensor], start: Tensor, k: int, agree: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """As `of_matrix`, by a restarted block Krylov iteration from the columns of `start`.

    Each pass extends an orthonormal basis by the residuals of its best vectors. That needs far
    fewer passes than power iteration on the flat spectra of noisy data. `start` is
    `[size, block]`, with ``k <= block <= size / BASIS_BLOCKS``. `agree` sums a tensor over the
    processes that call `apply` together, so that all stop at once.
    """
    (size, block), used, fresh = start.shape, 0, start
    basis, images = start.new_empty(2, BASIS_BLOCKS * block, size).mT
    for _ in range(_MAX_PASSES):
        for _ in range(2):  # the second round mends what rounding did to tiny residuals
            known = basis[:, :used]
            fresh = _orthonormal(fresh - known @ (known.T @ fresh))
        basis[:, used : used + block], images[:, used : used + block] = fresh, apply(fresh)
        used += block
        keep = min(used, BASIS_BLOCKS // 2 * block)
        values, rotation = of_matrix(basis[:, :used].T @ images[:, :used], keep)
        vectors = basis[:, :used] @ rotation[:, :block]
        fresh = images[:, :used] @ rotation[:, :block] - vectors * values[:block]
        noise = torch.finfo(start.dtype).eps ** 0.75 * values[0].abs()
        unsettled = fresh[:, :k].norm(dim=0) > _TOLERANCE * values[:k].abs() + noise
        if not bool(agree(unsettled.sum())):
            break
        if used == basis.shape[1]:
            basis[:, :keep], images[:, :keep], used = basis @ rotation, images @ rotation, keep
    else:
        warnings.warn(
            f"PCA stopped after {_MAX_PASSES} passes, with {int(unsettled.sum())} of {k} "
            "components still approximate",
            RuntimeWarning,
            stacklevel=3,
        )
    return values[:k], vectors[:, :k]


def _orthonormal(vectors: Tensor) -> Tensor:
    """Other devices may have no QR decomposition."""
    return torch.linalg.qr(vectors if vectors.is_cuda else vectors.cpu()).Q.to(vectors.device)
