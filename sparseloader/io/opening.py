"""From the arguments of `load` and `convert` to one `Source`. Arguments are checked here."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import listing
from ..folder.reading import Folder
from ..store.layouts.packed import Packed
from ..store.names import are_names
from ..store.store import CSRStore
from . import formats
from .aligning import given_names, selected
from .joining import joined
from .readers import Reader, checked_names, memory
from .source import Request, Source, require_rows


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
    #: The readers' own options that were given, checked.
    for_readers: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        shared, own = [field.name for field in fields(cls)][:-1], formats.reader_options()
        if unknown := [name for name in given if name not in shared and name not in own]:
            known = listing([*shared, *own], 50)
            raise TypeError(f"convert() takes no {listing(unknown)}. Its options: {known}")
        checked = {n: own[n].checked(v) for n, v in given.items() if n in own and v is not None}
        return cls(
            **{name: value for name, value in given.items() if name in shared},
            for_readers={name: value for name, value in checked.items() if value is not None},
        )

    def __post_init__(self) -> None:
        if not isinstance(self.matrix, str):
            raise TypeError(f"matrix must be 'X', 'raw' or 'layers/NAME', not {self.matrix!r}")
        if self.join not in (None, "inner", "outer"):
            raise ValueError(f"join must be 'inner', 'outer' or None, not {self.join!r}")
        if self.missing not in ("error", "zero"):
            raise ValueError(f"missing must be 'error' or 'zero', not {self.missing!r}")

    def request(self, scratch: Path | None = None) -> Request:
        by_name = self.obsm is not None and not isinstance(self.obsm, Mapping)
        return Request(self.matrix, checked_names("obsm", self.obsm) if by_name else None, scratch)

    def annotate(self, source: Source) -> Source:
        """The source with the annotations that were given in place of its own."""
        n_rows, n_columns = source.shape
        obs = source.obs if self.obs is None else source.obs.replaced_by(self.obs, n_rows)
        var = source.var if self.var is None else source.var.replaced_by(self.var, n_columns)
        given = self.obsm if isinstance(self.obsm, Mapping) else {}
        obsm = {**source.obsm, **memory.per_row_arrays(given, n_rows)}
        for name, array in given.items():
            if isinstance(array, pd.DataFrame | pd.Series):
                named = obs if self.obs is not None and are_names(obs.frame.index) else source.obs
                named.check_order(array, f"obsm[{name!r}]")
        return replace(source, obs=obs, var=var, obsm=obsm)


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
        if not is_path(item) and not isinstance(item, CSRStore):
            raise TypeError(
                f"a list must hold paths or stores, not {type(item).__name__} objects. "
                "For nested lists of numbers, use numpy.array()."
            )
    return [as_path(item) for item in source if is_path(item)]


def as_folder(source: Any, options: Options) -> Folder | None:
    """The source opened as a store folder, if it is one."""
    if not is_path(source) or as_path(source).is_file():
        return None
    reader, path = formats.identify(as_path(source))
    if reader is not formats.STORE:
        return None
    formats.check_request([(reader, path)], options.request(), options.for_readers)
    return Folder.open(path)


def is_packed(source: Any, folder: Folder | None) -> bool:
    if isinstance(source, CSRStore):
        return isinstance(source._matrix.layout, Packed)
    return folder is not None and folder.layout == "packed"


def open_source(source: Any, options: Options, scratch: Path | None = None) -> Source:
    request, columns = options.request(scratch), options.columns
    found = [formats.identify(path, scratch) for path in paths_of(source)]
    if not found:
        formats.refuse_options([*options.for_readers], f"the {type(source).__name__}")
    if isinstance(source, list | tuple):
        sources = _open_list(source, found, request, options)
        require_rows(*sources)
        if options.join is None and options.var is None and given_names(columns):
            # The names say how to align the files, whatever other columns they have.
            sources, columns = [selected(s, columns, options.missing) for s in sources], None
        opened = joined(sources, options.join, request.obsm is not None)
    elif found:
        opened = formats.read_files(found, request, options.for_readers)[0]
    else:
        opened = memory.read(source, request)
    require_rows(opened)
    opened = options.annotate(opened)
    return opened if columns is None else selected(opened, columns, options.missing)


def _open_list(
    items: Sequence[Any], found: list[tuple[Reader, Path]], request: Request, options: Options
) -> list[Source]:
    """A source for each store, and for each path that `formats.identify` found."""
    stores = {
        at: replace(memory.read(item, request), name=f"store {at}")
        for at, item in enumerate(items)
        if not is_path(item)
    }
    if request.obsm is None:
        kept = [name for store in stores.values() for name in store.obsm]
        kept += [n for r, path in found if r is formats.STORE for n in r.parts(path)[0].obsm]
        request = replace(request, shared_obsm=tuple(dict.fromkeys(kept)))
    files = iter(formats.read_files(found, request, options.for_readers) if found else ())
    sources = [stores[at] if at in stores else next(files) for at in range(len(items))]
    given = options.obsm if isinstance(options.obsm, Mapping) else ()
    return [replace(s, obsm={k: v for k, v in s.obsm.items() if k not in given}) for s in sources]
