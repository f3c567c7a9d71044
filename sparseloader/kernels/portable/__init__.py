"""The kernels in plain torch operations: for any device, and the reference for the other two.

Temporaries take about 50 bytes for each entry touched, so callers pass blocks of rows.
"""

from .gather import gather
from .moments import moments
from .products import gram, matmul, matmul_transposed
from .rank import rank
from .select_columns import select_columns
from .take import take
from .unpack import unpack
from .values import values

gather_packed = None
NAME = "portable"
LAUNCH_BYTES = 32 << 20

__all__ = [
    "gather",
    "gram",
    "matmul",
    "matmul_transposed",
    "moments",
    "rank",
    "select_columns",
    "take",
    "unpack",
    "values",
]
