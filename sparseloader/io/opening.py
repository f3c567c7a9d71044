"""From the arguments of `load` and `convert` to one `Source`. Arguments are checked here."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..folder.reading import Folder
from ..kernels.csr import Csr
from ..store.annotations import Table
from ..store.layouts.packed import Packed
from ..store.store import CSRStore
from . import formats
from .columns import selected
from .joining import joined
from .readers import memory, svmlight
from .source import Request, Source, blaming, choose, choose_obsm, require_rows

_MEANT_FOR = {
    "modality": "h5mu files",
    "genome": "10x files",
    "feature_types": "10x files",
    "transpose": "Matrix Market files",
    "zero_based": "svmlight files",
    "n_columns": "svmlight files",
}


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments that `load` and `convert` share, as given. `load` describes them."""

    matrix: str = "X"
    join: str | None = None
    columns: Any = None
    missing: str = "error"
    obs: Any = None
    var: Any = None
    obsm: Any = None
    modality: str | None = None
    genome: str | None = None
    feature_types: str | Sequence[str] | None = None
    transpose: bool = False
    zero_based: bool | str | None = None
    n_columns: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.matrix, str):
            raise TypeError(f"matrix must be 'X', 'raw' or 'layers/NAME', not {self.matrix!r}")
        if self.join not in (None, "inner", "outer"):
            raise ValueError(f"join must be 'inner', 'outer' or None, not {self.join!r}")
        if self.missing not in ("error", "zero"):
            raise ValueError(f"missing must be 'error' or 'zero', not {self.missing!r}")
        if self.zero_based not in (None, "auto", True, False):
            raise ValueError(f"zero_based must be True, False or None, not {self.zero_based!r}")
        if self.n_columns is not None and operator.index(self.n_columns) < 0:
            raise ValueError(f"n_columns can't be negative, and is {self.n_columns}")

    def request(self, scratch: Path | None = None) -> Request:
        return Request(
            matrix=self.matrix,
            obsm=None if isinstance(self.obsm, Mapping) else _names("obsm", self.obsm),
            modality=self.modality,
            genome=self.genome,
            feature_types=_names("feature_types", self.feature_types),
            transpose=bool(self.transpose),
            zero_based=None if self.zero_based in (None, "auto") else bool(self.zero_based),
            n_columns=None if self.n_columns is None else operator.index(self.n_columns),
            scratch=scratch,
        )

    def annotate(self, source: Source) -> Source:
        """The source with the annotations that were given in place of its own."""
        n_rows, n_columns = source.shape
        given = memory.per_row_arrays(self.obsm, n_rows) if isinstance(self.obsm, Mapping) else {}
        return replace(
            source,
            obs=source.obs if self.obs is None else Table.of("obs", self.obs, n_rows),
            var=source.var if self.var is None else Table.of("var", self.var, n_columns),
            obsm={**source.obsm, **given},
        )


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def as_path(path: Any) -> Path:
    if not is_path(path):
        raise TypeError(f"a path must be a string or a Path, not {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(os.fsdecode(path)).expanduser()


def paths_of(source: Any) -> list[Path]:
    """The files and folders that a source names."""
    if not isinstance(source, list | tuple):
        return [as_path(source)] if is_path(source) else []
    if not source:
        raise ValueError("the list of files is empty")
    for item in source:
        if not is_path(item):
            raise TypeError(
                f"a list must hold paths, not {type(item).__name__} objects. "
                "For nested lists of numbers, use numpy.array()."
            )
    return [as_path(item) for item in source]


def as_folder(source: Any, options: Options) -> Folder | None:
    """The source opened as a store folder, if it is one."""
    if not is_path(source) or as_path(source).is_file():
        return None
    kind, path = formats.identify(as_path(source))
    if kind is not formats.STORE:
        return None
    _check_request(options.request(), [(kind, path)])
    return Folder.open(path)


def is_packed(source: Any, folder: Folder | None) -> bool:
    if isinstance(source, CSRStore):
        return isinstance(source._matrix.layout, Packed)
    return folder is not None and folder.layout == "packed"


def open_source(source: Any, options: Options, scratch: Path | None = None) -> Source:
    request, paths = options.request(scratch), paths_of(source)
    columns = options.columns
    if not paths:
        opened = _in_memory(source, request)
    elif is_path(source):
        opened = _files(paths, request)[0]
    else:
        sources = _files(paths, request)
        require_rows(*sources)
        if options.join is None and options.var is None and _are_names(columns):
            # The names say how to align the files, whatever other columns they have.
            sources, columns = [selected(s, columns, options.missing) for s in sources], None
        opened = joined(sources, options.join)
    require_rows(opened)
    opened = options.annotate(opened)
    return opened if columns is None else selected(opened, columns, options.missing)


def _files(paths: list[Path], request: Request) -> list[Source]:
    found = [formats.identify(path, request.scratch) for path in paths]
    _check_request(request, found)
    together = [path for kind, path in found if kind is formats.SVMLIGHT]
    surveyed = iter(svmlight.read_all(together, request) if together else ())
    return [
        next(surveyed) if kind is formats.SVMLIGHT else kind.read(path, request)
        for kind, path in found
    ]


def _check_request(request: Request, found: list[tuple[formats.Format, Path]]) -> None:
    _check_applies(request, frozenset().union(*(kind.takes for kind, _ in found)), str(found[0][1]))
    for kind, path in found:
        with blaming(path):
            if "matrix" not in kind.takes:
                choose("matrix", request.matrix, ["X"])
            if "obsm" not in kind.takes:
                choose_obsm(request.obsm, {})


def _check_applies(request: Request, takes: frozenset[str], name: str) -> None:
    """Refuse an argument that would be ignored."""
    for field in fields(Request):
        is_given = getattr(request, field.name) is not field.default
        if is_given and field.name in _MEANT_FOR and field.name not in takes:
            raise ValueError(
                f"{field.name}= is for {_MEANT_FOR[field.name]}, and {name} is not one"
            )


def _in_memory(source: Any, request: Request) -> Source:
    _check_applies(request, frozenset(), f"the {type(source).__name__}")
    if memory.is_anndata(source):
        return memory.read_anndata(source, request)
    if not isinstance(source, CSRStore):
        return memory.read(source, request)
    matrix = source._matrix
    matrix.require_sparse("Saving or loading a view")

    def blocks() -> Iterator[Csr]:
        for block in matrix.sparse_blocks("Saving or loading a view"):
            yield Csr(block.indptr.cpu(), block.indices.cpu(), block.data.cpu(), block.n_columns)

    with blaming("the CSRStore"):
        choose("matrix", request.matrix, ["X"])
        obsm = choose_obsm(request.obsm, source.obsm)
    tables = Table("obs", source.obs.copy()), Table("var", source.var.copy())
    return Source("the CSRStore", source.shape, blocks, source.nnz, *tables, obsm)


def _names(argument: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(given) if np.iterable(given) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a name or a list of names, not {type(given).__name__}")
    return names


def _are_names(columns: Any) -> bool:
    return isinstance(columns, str) or (
        np.iterable(columns) and any(isinstance(name, str) for name in columns)
    )
