"""What every reader gives, what it may be asked, and how its failures are reported."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import FormatError, listing
from ..kernels.csr import Csr
from ..store.annotations import Table
from ..store.devices import require

# These say something about the machine, and nothing about the file's content.
_SYSTEM_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EMFILE, errno.ENOMEM}
_BYTES_A_ROW = 24


class ChoiceError(FormatError, KeyError):
    """A file lacks the part that was asked for: a bad file to some callers, a bad key to others."""

    __str__ = FormatError.__str__  # KeyError would quote the message


class ClaimError(FormatError, MemoryError):
    """A size that memory can't hold, and that nothing but a header vouches for."""


@dataclass(frozen=True)
class Request:
    """Which part of a file to read, and how. The fields are `load`'s arguments."""

    matrix: str = "X"
    obsm: tuple[str, ...] | None = None
    modality: str | None = None
    genome: str | None = None
    feature_types: tuple[str, ...] | None = None
    transpose: bool = False
    zero_based: bool | None = None
    n_columns: int | None = None
    #: Where entries that don't come in row order are sorted; by default the temporary folder.
    scratch: Path | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """A matrix that has been looked at but not read. It holds no open file."""

    name: str
    shape: tuple[int, int]
    #: Each call reads the rows afresh, in order, as canonical blocks. They may be the source's
    #: own memory, so whoever keeps them copies them.
    blocks: Callable[[], Iterator[Csr]]
    #: How many entries the source stores, where that is known: `nnz` can only be less.
    stored: int | None
    obs: Table
    var: Table
    obsm: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """One matrix of a file: the `Request` fields that choose it, and how it is kept."""

    choice: dict[str, Any]
    stored_as: str
    dtype: str | None = None
    obsm: tuple[str, ...] = ()
    #: How many entries its header claims, where `Source.stored` can't vouch for that.
    claimed: int | None = None


def numbered(name: str, shape: tuple[int, int], blocks: Any, stored: int | None) -> Source:
    """The source of a matrix with no annotations."""
    tables = Table.of("obs", None, shape[0]), Table.of("var", None, shape[1])
    return Source(name, shape, blocks, stored, *tables)


def require_claim(n_bytes: int, claim: str) -> None:
    """Refuse a header's `claim` that the file's content doesn't back, unless it fits the host."""
    try:
        require(n_bytes, torch.device("cpu"), f"{claim}, which", "Is its shape stated correctly?")
    except MemoryError as error:
        raise ClaimError(str(error)) from None


def require_rows(*sources: Source) -> None:
    """Refuse more rows than the host can index. Empty rows take no room in some formats."""
    for source in sources:
        if source.shape[0] > (source.stored or 0):
            claim = f"{source.name}: it claims {source.shape[0]:,} rows"
            require_claim(_BYTES_A_ROW * source.shape[0], claim)
    n_rows = sum(source.shape[0] for source in sources)
    what = f"{sources[0].name}: indexing {n_rows:,} rows"
    require(_BYTES_A_ROW * n_rows, torch.device("cpu"), what, "Use a machine with more memory.")


def choose(what: str, wanted: Any, available: Iterable[Any]) -> None:
    available = list(available)
    if wanted not in available:
        raise ChoiceError(f"there is no {what} {wanted!r}. Available: {listing(available, 50)}")


def choose_obsm(wanted: Sequence[str] | None, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The named arrays; all of them for None."""
    for name in wanted or ():
        choose("obsm array", name, arrays)
    return {name: arrays[name] for name in (arrays if wanted is None else wanted)}


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Name the file in a `FormatError`, and make one of whatever a parser raises."""
    try:
        yield
    except FormatError as error:
        if error.source is None and not str(error).startswith(f"{name}: "):
            error.source = str(name)
        raise
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:  # parsers and codecs have no common exception
        if isinstance(error, OSError) and error.errno in _SYSTEM_ERRORS:
            raise
        cause = f"{type(error).__name__}: {error}"
        raise FormatError(f"{name}: it is damaged or malformed ({cause})") from error
