"""`load`: from any source to a store on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import CapacityError, naming
from ..folder.reading import Folder
from ..folder.rows import OnDisk
from ..store.devices import DeviceLike, resolve_device
from ..store.layouts.interface import Layout
from ..store.layouts.packing import pack
from ..store.layouts.plain import stream_plain
from ..store.matrix import Matrix
from ..store.store import CSRStore
from ..store.views.steps import Chain
from . import fitting
from .opening import Options, as_folder, is_packed, open_source
from .readers.store_folder import as_source, load_tier
from .source import Source, choose_obsm


def load(
    source: Any,
    *,
    device: DeviceLike = None,
    matrix: str = "X",
    join: str | None = None,
    columns: Any = None,
    missing: str = "error",
    obs: Any = None,
    var: Any = None,
    obsm: str | Sequence[str] | Mapping[str, Any] | None = None,
    modality: str | None = None,
    genome: str | None = None,
    feature_types: str | Sequence[str] | None = None,
    transpose: bool = False,
    zero_based: bool | None = None,
    n_columns: int | None = None,
    packed: bool | None = None,
    mmap: bool = False,
    shard: bool | tuple[int, int] | None = None,
) -> CSRStore:
    """Read a matrix and its annotations into a store, in the narrowest types that are exact.

    Parameters
    ----------
    source
        A file, a store folder, a list of those or of stores, an AnnData, a scipy or cupyx sparse
        matrix, a numpy array, a 2-D torch tensor of any layout, or a store. It is never modified.
        A file's format is told from its content. A shard stays a shard, and a store on disk stays
        there if only its annotations are to change. Otherwise the matrix is copied.
    device
        By default the current CUDA device if there is one, else the CPU.
    matrix
        ``"X"``, ``"raw"`` (with its own `var`) or ``"layers/NAME"``, the same for every file.
    join
        ``"inner"`` or ``"outer"``, for files whose columns differ. By default the same names in
        any order are aligned, and anything else is refused.
    columns
        Keep these columns, in this order, while reading: names, numbers or a mask.
    missing
        ``"error"``, or ``"zero"`` to give each absent name of `columns` an empty column.
    obs, var
        Frames or dicts of annotations, `[rows]` and `[columns]`, in place of the source's own.
    obsm
        Names of per-row arrays to carry along, or a dict of arrays `[rows, ...]`. By default a
        store or its folder keeps all that it has, and any other source only those of a store that
        it is joined with.
    modality
        Which modality of an h5mu file.
    genome, feature_types
        Which genome and which feature types of a 10x matrix. By default all features.
    transpose
        Swap the rows and columns of a Matrix Market file.
    zero_based, n_columns
        The index base and width of svmlight files. By default both are found from all files.
    packed
        Keep the rows bit-packed. By default a store or its folder keeps its own layout, and any
        other source is plain.
    mmap
        Leave the rows of a store folder on disk.
    shard
        Load only one rank's share of a store folder: True under `torch.distributed`, or
        ``(rank, world_size)``.

    Raises
    ------
    FormatError
        If the source is damaged or of no known format.
    MemoryError
        If it can't fit the device. The message names the tiers that can hold it.

    Examples
    --------
    >>> counts = np.array([[0.0, 3.0, 1.0], [2.0, 0.0, 0.0]])
    >>> store = sl.load(counts, device="cpu", obs={"label": ["a", "b"]}, columns=[1, 0])
    >>> store[:], store.data.dtype
    (tensor([[3., 0.],
            [0., 2.]]), torch.uint8)
    """
    given = dict(locals())  # so that the signature is the only list of the readers' options here
    for name in ("source", "device", "packed", "mmap", "shard"):
        del given[name]
    options = Options.of(given)
    is_sharded = shard is not None and shard is not False
    if not is_sharded and _stays_on_disk(source, options, device, packed, bool(mmap)):
        return _annotated(source, options)
    folder = as_folder(source, options)
    if mmap or is_sharded:
        return _load_tier(folder, options, device, bool(mmap), shard, packed)
    target = resolve_device(device)
    packed = is_packed(source, folder) if packed is None else bool(packed)
    if folder is not None and columns is None and packed == (folder.layout == "packed"):
        opened = options.annotate(as_source(folder, options.request().obsm))
        value_type = folder.value_type
    else:
        opened, value_type, folder = open_source(source, options), torch.uint8, None
    try:
        layout = _build(opened, packed, target) if folder is None else folder.load(target)
    except CapacityError as error:  # its own advice knows less
        error.advice = fitting.advice(opened.shape, opened.stored, value_type, target, packed)
        raise
    if not isinstance(source, CSRStore):
        return CSRStore(Matrix(layout), opened.obs, opened.var, opened.obsm)
    copy = Matrix(layout, shard=source._matrix.shard)
    is_cut = source._chain.is_cut or not source._matrix.form.is_identity  # as by materialize()
    return CSRStore(copy, opened.obs, opened.var, opened.obsm, Chain(is_cut=is_cut))


def _stays_on_disk(
    source: Any, options: Options, device: DeviceLike, packed: bool | None, mmap: bool
) -> bool:
    """Whether `source` is a store on disk, of which only the annotations are to change."""
    if not isinstance(source, CSRStore) or not isinstance(source._matrix.layout, OnDisk):
        return False
    layout = source._matrix.layout
    return (
        (mmap or any(given is not None for given in (options.obs, options.var, options.obsm)))
        and (options.matrix == "X" and options.columns is None and not options.for_readers)
        and (packed is None or bool(packed) == layout.is_packed)
        and (device is None or resolve_device(device) == layout.loader_device)
    )


def _annotated(store: CSRStore, options: Options) -> CSRStore:
    with naming("the CSRStore"):
        obsm = choose_obsm(options.request().obsm, store._obsm)
    tables = store._obs.copy(), store._var.copy()
    new = options.annotate(Source("the CSRStore", store.shape, lambda: iter(()), 0, *tables, obsm))
    return store._with(store._matrix, obs=new.obs, var=new.var, obsm=new.obsm)


def _build(source: Source, packed: bool, device: torch.device) -> Layout:
    if packed:
        return pack(source.blocks, source.shape[1], device)
    return stream_plain(source.blocks, source.shape, source.stored, device)


def _load_tier(
    folder: Folder | None,
    options: Options,
    device: DeviceLike,
    mmap: bool,
    shard: Any,
    packed: bool | None,
) -> CSRStore:
    if folder is None:
        raise ValueError(
            "mmap= and shard= read one store folder. Make one first with `sparseloader convert` "
            "or sparseloader.convert(source, folder)."
        )
    if mmap and options.columns is not None:
        raise ValueError(
            "columns= would copy the rows into memory, and mmap=True leaves them on disk. Choose "
            "them when converting, with `sparseloader convert --columns`, or call select_columns()."
        )
    whole = options.annotate(as_source(folder, options.request().obsm))
    store = load_tier(folder, whole, device, mmap, shard, packed)
    return (
        store
        if options.columns is None
        else store.select_columns(options.columns, missing=options.missing)
    )
