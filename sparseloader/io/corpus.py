"""A folder of store folders: which of its entries are parts, and what is said of the others.

No subfolder that may hold rows is taken for a part, or left out, in silence. Reading a corpus
writes nothing and takes no lock, so it can't disturb a conversion into it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import FormatError, listing, warn
from ..folder.locations import Location, entries
from ..folder.manifest import names_the_format, read_manifest
from ..folder.reading import Folder

#: The names that `folder/replacing.py` gives to a store being built, and to one being replaced.
_PARTIAL = re.compile(r"(?s)\.(.+)\.partial-[0-9a-f]{16}")
_PREVIOUS = re.compile(r"(?s)\.(.+)\.previous")
#: What file systems, archives and Python leave in any folder.
_LITTER = {"lost+found", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_MATRIX_FILE = re.compile(
    r"(?is)([^.].*?)\.(h5ad|h5mu|h5|loom|npz|mtx|svm|svmlight|libsvm|zarr\.zip)(\.gz|\.bz2|\.xz)?"
)
_LEAVE_OUT = "To leave it out, move it to another folder."
#: Parts at a URL that are opened at a time.
_AT_ONCE = 32


def holds_parts(folder: Location, subfolders: Iterable[str]) -> bool:
    """Whether a folder has a store in it, whole or not, and isn't where `convert` builds one."""
    return not _PARTIAL.fullmatch(folder.name) and any(
        _PARTIAL.fullmatch(name) or _is_or_was_a_store(folder / name)
        for name in subfolders
        if name not in _LITTER
    )


def open_parts(corpus: Location, failed: dict[str, FormatError] | None = None) -> dict[str, Folder]:
    """The parts of a corpus, in order of name. One that can't be opened is an error, unless there
    is `failed` to put it in."""
    members = entries(corpus)
    places, unfinished, hidden = {}, set(), []
    for name in (name for name, is_folder in members.items() if is_folder and name not in _LITTER):
        if not name.startswith("."):
            places[name] = corpus / name
        elif partial := _PARTIAL.fullmatch(name):
            unfinished.add(partial[1])
        elif previous := _PREVIOUS.fullmatch(name):
            if previous[1] not in members and names_the_format(corpus / name):
                places[previous[1]] = corpus / name
        elif _is_or_was_a_store(corpus / name):
            hidden.append(name)
    if not places:
        cause = f"{listing(sorted(unfinished))} is being converted, or its conversion was killed"
        cause = cause if unfinished else f"names that start with a dot are none: {listing(hidden)}"
        raise FormatError(f"it has no whole part: {cause}.", source=corpus)
    if isinstance(corpus, Path):
        _check_links(corpus, members)
    names = sorted(places)

    def opened(name: str) -> Folder | None:
        try:
            return _opened(corpus, places[name])
        except FormatError as error:
            if failed is None:
                raise
            failed[name] = error
            return None

    if isinstance(corpus, Path):
        folders = list(map(opened, names))
    else:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            folders = list(pool.map(opened, names))

    _warn_of_unfinished(corpus, unfinished, names)
    if hidden:
        warn(
            f"{corpus}: {listing(hidden)} is left out, since a part's name can't start with a dot. "
            "Rename it to make it a part, or move it to another folder."
        )
    _warn_of_files(corpus, [name for name, is_folder in members.items() if not is_folder], names)
    return {name: folder for name, folder in zip(names, folders, strict=True) if folder}


def warn_of_other_stores(folder: Path, matrix: str, sides: Container[int]) -> None:
    """For a folder that is read as `matrix`: warn of stores in it that weren't made from that."""

    def is_its_copy(store: Path) -> bool:
        try:
            return read_manifest(store)["shape"][0] in sides
        except FormatError:
            return False

    stores = [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    if others := [s.name for s in stores if _is_or_was_a_store(s) and not is_its_copy(s)]:
        warn(
            f"{folder} is read as a 10x folder, since it has {matrix} and its lists of names, and "
            f"the stores in it are left out: {listing(others)}. To read those as a corpus, move "
            f"{matrix} to another folder."
        )


def _is_or_was_a_store(folder: Location) -> bool:
    """A store that is copied arrives file by file, and its manifest may come last."""
    try:
        return names_the_format(folder) or "indptr.npy" in entries(folder)
    except ConnectionError:
        raise
    except OSError:  # no folder, or one that may not be listed
        return False


def _opened(corpus: Location, part: Location) -> Folder:
    try:
        return Folder.open(part)
    except FormatError as error:
        members = entries(part)
        if _is_or_was_a_store(part):
            problem = f"{error.args[0]} If it is still being copied, wait for that. {_LEAVE_OUT}"
        elif holds_parts(part, filter(members.get, members)):
            problem = (
                "it is a corpus itself, and the parts of a corpus must be store folders. Move its "
                f"parts up into {corpus}, or give a list of folders, which may be corpora."
            )
        else:
            problem = (
                f"it is in a corpus, but is not a store folder. It holds: {listing(members)}. "
                f"Move it to another folder. If it is a study, convert it from there into {corpus}."
            )
        raise FormatError(problem, source=error.source) from None


def _check_links(corpus: Path, members: Mapping[str, bool]) -> None:
    """A link to a store is a part. One that leads nowhere, or to another part, is a mistake."""
    real = os.path.realpath(corpus)
    seen: dict[str, str] = {}
    for name, is_folder in members.items():
        if name.startswith("."):
            continue
        place = os.path.join(real, name)
        if os.path.islink(place):
            if not os.path.exists(place):
                raise FormatError(
                    f"it is a link to {os.readlink(place)}, which isn't there. Mend or remove it.",
                    source=corpus / name,
                )
            place = os.path.realpath(place)
        if is_folder and seen.setdefault(place, name) != name:
            raise FormatError(
                f"{seen[place]!r} and {name!r} are the same folder, whose rows would count twice. "
                "Remove the link.",
                source=corpus,
            )


def _warn_of_unfinished(corpus: Location, unfinished: set[str], parts: list[str]) -> None:
    if not unfinished:
        return
    renewed = unfinished.intersection(parts)
    fates = {"left out": unfinished - renewed, "read as it was before": renewed}
    said = "; ".join(f"{listing(sorted(some))} is {fate}" for fate, some in fates.items() if some)
    warn(
        f"{corpus}: a conversion into it is under way, or was killed: {said}. Wait for it, or run "
        "it again. To give up on a killed one, remove its hidden folder, .NAME.partial-*."
    )


def _warn_of_files(corpus: Location, files: list[str], parts: list[str]) -> None:
    """A matrix file may lie beside the part that was made from it, under the same name."""
    stems = {*parts, *(name.rpartition(".")[0] for name in parts)}
    matches = (_MATRIX_FILE.fullmatch(name) for name in files)
    if stray := [match[0] for match in matches if match and match[1] not in stems]:
        warn(
            f"{corpus}: {listing(stray)} is left out, since only store folders are parts. Convert "
            "it into a folder of the same name without the suffix, or move it to another folder."
        )
