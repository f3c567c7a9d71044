"""The CPU back end: numba kernels, cached on disk, on `torch.get_num_threads()` threads."""

from .compiler import problem
from .gather import gather
from .gather_packed import gather_packed
from .gather_parts import gather_parts
from .histogram import histogram
from .linear import linear, linear_gradient
from .moments import moments
from .products import gram, matmul, matmul_transposed
from .read_parts import read_parts
from .select_columns import select_columns
from .sparse_rows import sparse_rows, take, values
from .thin import thin
from .tokens import tokens
from .unpack import unpack

NAME = "cpu"
LAUNCH_BYTES = 4 << 20  # batches made early must still be in the cache when they are used

__all__ = [
    "gather",
    "gather_packed",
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
