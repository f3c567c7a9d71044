"""`sparseloader info` and `verify`, which report on a file and change nothing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

_PLACES = {"gpu": "GPU", "gpus": "each GPU", "host": "host", "disk": "disk"}


def info(
    path: Annotated[Path, typer.Argument(help="A file or folder of any supported format.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show the matrices and annotations of a file or store, and which memory they fit."""
    from ..io.describing import describe

    description = describe(path.expanduser())
    print(json.dumps(description, indent=2) if as_json else report(description))
    if any("error" in matrix for matrix in description["matrices"]):
        raise typer.Exit(1)


def verify(store: Annotated[Path, typer.Argument(help="A store folder.")]) -> None:
    """Check every byte of a store folder."""
    from ..folder.manifest import file_entries
    from ..io.opening import Options, as_folder

    folder = as_folder(store, Options())
    if folder is None:
        raise ValueError(f"{store} is not a store folder. `sparseloader convert` makes one.")
    folder.verify()
    files = file_entries(folder.manifest).values()
    n_bytes = sum(file["bytes"] for file in files)
    print(
        printable(
            f"{store}: OK. The manifest and all {n_bytes:,} bytes of {len(files)} files are intact."
        )
    )


def printable(text: str) -> str:
    """`text` with every control character but the newline written as its escape."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def report(description: dict[str, Any]) -> str:
    """`describe`'s result as text. It is printed plainly, so no name is taken for markup."""
    from ..store.devices import format_bytes

    size = description["disk_bytes"]
    lines = [f"{description['path']}: {description['format']}"]
    lines[0] += "" if size is None else f", {format_bytes(size)} on disk"
    for matrix in description["matrices"]:
        title = ", ".join(f"{name}={value!r}" for name, value in matrix["choice"].items())
        details = [matrix["error"]] if "error" in matrix else _details(matrix)
        lines += ["", title or "matrix", *(f"  {line}" for line in details)]
    return "\n".join(printable(line).replace("\n", r"\n") for line in lines)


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
