"""The kernels in plain torch operations: for any device, and the reference for the other two.

Temporaries take about 50 bytes for each entry touched, so callers pass blocks of rows.
"""

from .blocks import gram, matmul, matmul_transposed, moments, select_columns, values
from .histogram import histogram
from .linear import linear, linear_gradient
from .parts import read_parts
from .rows import gather, sparse_rows, take, unpack
from .thin import thin
from .tokens import tokens

gather_packed = gather_parts = None
NAME = "portable"
LAUNCH_BYTES = 32 << 20

__all__ = [
    "gather",
    "gram",
    "histogram",
    "linear",
    "linear_gradient",
    "matmul",
    "matmul_transposed",
    "moments",
    "read_parts",
    "select_columns",
    "sparse_rows",
    "take",
    "thin",
    "tokens",
    "unpack",
    "values",
]
