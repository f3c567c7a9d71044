"""What a back end provides. Callers check their arguments; back ends trust them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .csr import Csr
from .form import Form
from .histogram import Histograms
from .packed import PackedRows
from .parts import Parts
from .thinning import Thinning
from .tokens import TokenArrays, TokenRules

#: ``run(rows, out)`` writes ``out[k] = y[rows[k]]``. `rows` is int64, and a negative one counts
#: from the end; one out of range gives zeros. `out` is `[len(rows), n_columns]`, contiguous and
#: not empty. It never waits for the device.
Gather = Callable[[Tensor, Tensor], None]

#: ``run(rows, offsets, columns, values)`` writes the stored entries of ``y[rows]``, end to end.
#: `rows` is int64 and in range. `offsets` is int64 `[len(rows) + 1]`, gives each row its length
#: or none, and may start anywhere: row `k` is written from ``offsets[k] - offsets[0]`` on.
#: `columns`, which is int64, and `values` are ``offsets[-1] - offsets[0]`` long. It never waits for
#: the device.
SparseRows = Callable[[Tensor, Tensor, Tensor, Tensor], None]

#: ``run(rules, key, rows, row_ids, out)`` writes the tokens of ``y[rows]``. `rows` is int64, and
#: one past the end is empty. Draws depend on `key` and the int64 `row_ids`. It never waits.
Tokenize = Callable[[TokenRules, int, Tensor, Tensor, TokenArrays], None]


class Backend(Protocol):
    """A module of kernels. All tensors are contiguous and on one device.

    `real`, float32 or float64, is the type in which the form is worked out.
    """

    NAME: str
    #: Small batches are gathered together, up to this many bytes, where a launch costs more
    #: than it takes to write them.
    LAUNCH_BYTES: int

    def gather(self, matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
        """Prepare to write dense rows of `dtype`."""

    #: The same straight from packed rows, or None where they are better unpacked first.
    gather_packed: Callable[[PackedRows, Form, torch.dtype, torch.dtype], Gather] | None

    #: The same from parts whose maps neither add up nor repeat, or None where they are read first.
    gather_parts: Callable[[Parts, Form, torch.dtype, torch.dtype], Gather] | None

    def read_parts(self, parts: Parts, rows: Tensor, out: Csr, lengths: Tensor) -> None:
        """Write `rows`, which are in range, as canonical rows, and their int64 `lengths`.

        Row `k` starts at ``out.indptr[k]``. That gives it room for its stored entries and for each
        repeated column, or else none, and it is left empty. Floats are added up in float64.
        """

    def sparse_rows(
        self, matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype
    ) -> SparseRows:
        """Prepare to write rows' stored entries, with values of `dtype`."""

    def take(
        self, offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor
    ) -> None:
        """Copy rows of a ragged array: row `i` is ``array[offsets[i]:offsets[i + 1]]``.

        `rows` are in range, and `out_offsets` gives each at most its length. `out` may be longer.
        """

    def unpack(self, packed: PackedRows, rows: Tensor, out: Csr) -> None:
        """Decode `rows`, which are in range, into `out`, whose `indptr` fits their lengths."""

    def tokens(self, matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tokenize:
        """Prepare to write tokens with values of `dtype`. They are compared as `real`."""

    def thin(self, matrix: Csr, rows: Tensor | None, how: Thinning, out: Csr) -> Csr:
        """What a binomial draw leaves of the counts of `rows`, or of all rows in order.

        The counts are integers of up to 32 bits. `out.indptr` gives each row its length or none.
        The result has an `indptr` of its own and the arrays of `out`, which may go on after its
        last row. Where `rows` is None, `out` may be `matrix`. Only the portable one waits.
        """

    def values(self, matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
        """The transformed value of every stored entry: `[nnz]` of `dtype`."""

    def select_columns(self, matrix: Csr, columns: Tensor) -> Csr:
        """The matrix whose column `k` is ``columns[k]``: int64, may repeat, -1 for an empty one."""

    def moments(self, matrix: Csr, form: Form, axis: int, center: Tensor | None) -> Tensor:
        """Sums over the stored entries of each column (`axis` 0) or row (1), in `accumulator_type`.

        The result is `[4, columns or rows]`: the sums of ``y - center``, of its square, of
        ``y != 0`` and of 1. `center` has one value for each sum.
        """

    def histogram(self, matrix: Csr, copies: Tensor | None, out: Histograms) -> None:
        """Add each entry to its column's histogram, once or `copies` times, which is int64 `[nnz]`.

        `matrix.data` is of `accumulator_type`, and may hold zeros.
        """

    # Products add to `out`. The matrix has between 1 and 2**31 entries, of the type of `out`:
    # float32 or float64. On the CPU, a row of `dense` is one value or whole 64-byte lines.

    def matmul(self, matrix: Csr, dense: Tensor, out: Tensor) -> None:
        """``out += matrix @ dense``."""

    def matmul_transposed(self, matrix: Csr, dense: Tensor, out: Tensor) -> None:
        """``out += matrix.T @ dense``."""

    def gram(self, matrix: Csr, out: Tensor) -> None:
        """``out += matrix.T @ matrix``, on and above the diagonal. The rest of `out` is scratch."""

    # A linear layer, with a weight `[outputs, columns]` of any size but none, and such a matrix.

    def linear(self, matrix: Csr, weight: Tensor) -> Tensor:
        """``matrix @ weight.T``."""

    def linear_gradient(self, matrix: Csr, gradient: Tensor, out: Tensor) -> None:
        """``out = gradient.T @ matrix``, whatever `out` held."""
