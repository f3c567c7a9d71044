"""The `sparseloader` command. A command imports torch only when it runs, so help is instant."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..errors import FormatError
from . import bench, convert, doctor, info

app = typer.Typer(
    help="Shuffled dense minibatches from a sparse matrix that stays on the GPU.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # in 80 columns, rich's tables cut long flags short
    pretty_exceptions_enable=False,
)
for _command in (convert.convert, info.info, info.verify, bench.bench, doctor.doctor):
    app.command()(_command)

# What bad input, a bad file or a missing extra raises. Anything else is a bug, with a traceback.
_USER_ERRORS = (ValueError, TypeError, LookupError, MemoryError, OSError, ImportError)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sparseloader {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {info.printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(arguments, prog_name="sparseloader")
    except _USER_ERRORS as error:
        is_quoted = isinstance(error, KeyError) and not isinstance(error, FormatError)
        message = error.args[0] if is_quoted and error.args else error
        sys.exit(f"error: {info.printable(str(message))}")
