"""`sparseloader verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .text import printable


def verify(store: Annotated[Path, typer.Argument(help="A store folder.")]) -> None:
    """Check every byte of a store folder."""
    from ..io.opening import Options, as_folder

    folder = as_folder(store, Options())
    if folder is None:
        raise ValueError(f"{store} is not a store folder. `sparseloader convert` makes one.")
    folder.verify()
    files = folder.manifest["files"].values()
    n_bytes = sum(file["bytes"] for file in files)
    print(
        printable(
            f"{store}: OK. The manifest and all {n_bytes:,} bytes of {len(files)} files are intact."
        )
    )
