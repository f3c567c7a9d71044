"""The CUDA back end: kernels of our own where no library does the job, and torch for the rest."""

from ..portable import gram, histogram, matmul, matmul_transposed, select_columns
from .availability import problem
from .launchers import gather, moments, sparse_rows, take, tokens, unpack, values
from .linear import linear, linear_gradient
from .parts import gather_parts, read_parts
from .thin import thin

gather_packed = None  # each tile of a row would have to decode all of it
NAME = "cuda"
LAUNCH_BYTES = 32 << 20  # about what a GPU writes in the time that the host needs for a launch

__all__ = [
    "gather",
    "gather_parts",
    "gram",
    "histogram",
    "linear",
    "linear_gradient",
    "matmul",
    "matmul_transposed",
    "moments",
    "problem",
    "read_parts",
    "select_columns",
    "sparse_rows",
    "take",
    "thin",
    "tokens",
    "unpack",
    "values",
]
