"""`sparseloader doctor`."""

from itertools import chain
from typing import Annotated

import typer


def doctor(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N or mps.", show_default="all")
    ] = None,
) -> None:
    """Print versions, devices and back ends, check the kernels, and name the fix for a fault."""
    from ..bench.report import environment
    from ..store.devices import resolve_device
    from . import diagnosis

    devices = diagnosis.devices() if device is None else [resolve_device(device)]
    for package, version in environment(resolve_device("cpu"))["versions"].items():
        _print(package, version)
    faults = 0
    for finding in chain(diagnosis.installation(), *map(diagnosis.examine, devices)):
        _print(finding.subject, f"FAILED: {finding.text}" if finding.is_fault else finding.text)
        faults += finding.is_fault
    print(f"\n{faults} of the checks failed." if faults else "\nAll checks passed.")
    if faults:
        raise typer.Exit(1)


def _print(subject: str, text: str) -> None:
    print(f"{subject:<23}{text}", flush=True)
