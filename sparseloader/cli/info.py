"""`sparseloader info` and `verify`, which report on a file and change nothing."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

_PLACES = {"gpu": "GPU", "gpus": "each GPU", "host": "host", "disk": "disk"}
_LISTED_PARTS = 20
_StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-options",
        "--storage-option",
        help="For URLs: NAME=VALUE, as in anon=true, or a JSON object. Repeatable.",
    ),
]


def info(
    path: Annotated[str, typer.Argument(help="A file, folder or URL of any supported format.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    storage_options: _StorageOptions = None,
) -> None:
    """Show the matrices and annotations of a file, store or corpus, and which memory they fit."""
    from ..io.describing import describe

    description = describe(_located(path, storage_options))
    print(json.dumps(description, indent=2) if as_json else report(description))
    if any("error" in matrix for matrix in description["matrices"]):
        raise typer.Exit(1)


def verify(
    store: Annotated[str, typer.Argument(help="A store folder or a corpus, or its URL.")],
    storage_options: _StorageOptions = None,
) -> None:
    """Check every byte of a store folder, or of each part of a corpus."""
    from ..errors import FormatError, listing
    from ..folder.manifest import file_entries
    from ..folder.reading import Folder
    from ..io import formats
    from ..io.corpus import open_parts

    place = _located(store, storage_options)
    is_file = isinstance(place, Path) and place.is_file()
    reader, readable = (None, place) if is_file else formats.identify(place)
    if reader is formats.STORE:
        folders, manifests = {"": Folder.open(readable)}, "manifest"
        folders[""].verify()
    elif reader is formats.CORPUS:
        failed: dict[str, FormatError] = {}  # one run names all that must be copied again
        folders = open_parts(readable, failed)
        manifests = f"manifests of its {len(folders):,} parts"
        for name, folder in folders.items():
            try:
                folder.verify()
            except FormatError as error:
                failed[name] = error
        if names := sorted(failed):
            for name in names:
                print(f"error: {printable(str(failed[name]))}", file=sys.stderr)
            raise FormatError(
                f"{len(names):,} of its {len({*folders, *names}):,} parts failed: "
                f"{listing(names, 50)}. The first: {failed[names[0]]}",
                source=place,
            )
    else:
        raise ValueError(f"{place} is not a store folder. `sparseloader convert` makes one.")
    sizes = [f["bytes"] for one in folders.values() for f in file_entries(one.manifest).values()]
    found = f"The {manifests} and all {sum(sizes):,} bytes of {len(sizes):,} files are intact."
    print(printable(f"{place}: OK. {found}"))


def _located(path: str, flags: list[str] | None) -> Any:
    from ..errors import spelling_flags
    from ..io.opening import locations_of
    from .lists import storage_options

    with spelling_flags():
        return locations_of(path, storage_options(flags))[0]


def printable(text: str) -> str:
    """`text` with every control character but the newline written as its escape."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def report(description: dict[str, Any]) -> str:
    """`describe`'s result as text. It is printed plainly, so no name is taken for markup."""
    from ..store.devices import format_bytes

    size = description["disk_bytes"]
    lines = [f"{description['path']}: {description['format']}"]
    lines[0] += "" if size is None else f", {format_bytes(size)} on disk"
    if parts := description.get("parts"):
        lines += ["", f"{len(parts):,} part{'s' * (len(parts) > 1)}", *_part_lines(parts)]
    for matrix in description["matrices"]:
        title = ", ".join(f"{name}={value!r}" for name, value in matrix["choice"].items())
        details = [matrix["error"]] if "error" in matrix else _details(matrix)
        lines += ["", title or "matrix", *(f"  {line}" for line in details)]
    return "\n".join(printable(line).replace("\n", r"\n") for line in lines)


def _part_lines(parts: list[dict[str, Any]]) -> list[str]:
    shown = parts[:_LISTED_PARTS]
    width = max(len(part["name"]) for part in shown)
    lines = [
        "  {name:<{width}}  {shape[0]:,} x {shape[1]:,}, {nnz:,} non-zeros, {stored_as} "
        "{value_type}".format(**part, width=width)
        for part in shown
    ]
    n_more = len(parts) - len(shown)
    return lines + [f"  and {n_more:,} more, which --json lists"] * bool(n_more)


def _details(matrix: dict[str, Any]) -> list[str]:
    from ..errors import listing
    from ..store.devices import format_bytes

    def about(name: str) -> str:
        return "about " if name in matrix["estimated"] else ""

    lines = [
        "{:,} x {:,}".format(*matrix["shape"]) + f", {about('nnz')}{matrix['nnz']:,} non-zeros, "
        f"stored as {matrix['stored_as']} {matrix['stored_type']}",
        f"values load as {matrix['value_type']}"
        + (", by an estimate" if about("value_type") else ""),
        *(
            f"{kind}: {listing(matrix[kind], 50)}"
            for kind in ("obs", "var", "obsm")
            if matrix[kind]
        ),
    ]
    for tier in matrix["tiers"]:
        where, size, verdict = _PLACES[tier["place"]], "any size", "fits"
        if tier["place"] != "disk":
            layout = "packed" if tier["packed"] else "plain"
            where, size = (
                f"{where}, {layout}",
                about(f"{layout}_bytes") + format_bytes(tier["bytes"]),
            )
            if tier["fits"] is None:
                verdict = "free memory unknown" if tier["place"] == "host" else "no GPU here"
            else:
                verdict = "fits in" if tier["fits"] else "too large for"
                verdict += f" {format_bytes(tier['free_bytes'])} free"
        lines.append(f"{where:<17}{size:<15}{verdict:<28}{tier['how']}")
    return lines
