"""Whether CuPy can run the kernels here, and what to do if it can't."""

from __future__ import annotations

from contextlib import suppress
from importlib import metadata

import torch

from . import runtime

_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_CUDA_VERSIONS = ("12", "13")
_OLDEST_CUPY = 14


def problem(device: torch.device) -> str | None:
    """Why the CUDA kernels can't run on `device`, with the remedy; None if they can."""
    if torch.version.cuda is None:
        return "this build of torch is not for NVIDIA's CUDA."
    try:
        runtime.rehearse(device)
    except Exception as error:  # CuPy's failures to import, find NVRTC or compile share no type
        remedy = installation_fix(torch.version.cuda, cupy_builds())
        if remedy is None and isinstance(error, OSError):
            remedy = "If CuPy can't write its cache, set CUPY_CACHE_DIR to a writable folder."
        remedy = remedy or "`python -c 'import cupy; cupy.show_config()'` shows what CuPy finds."
        return f"CuPy is not usable ({type(error).__name__}: {error}). {remedy}"
    return None


def cupy_builds() -> dict[str, str]:
    """The installed builds of CuPy, with their versions."""
    builds = {}
    for name in _BUILDS:
        with suppress(metadata.PackageNotFoundError):
            builds[name] = metadata.version(name)
    return builds


def installation_fix(cuda_version: str, builds: dict[str, str]) -> str | None:
    """What to change so that these builds of CuPy suit a torch built for `cuda_version`."""
    major = cuda_version.partition(".")[0]
    if major not in _CUDA_VERSIONS:
        supported = " or ".join(_CUDA_VERSIONS)
        return f"torch is built for CUDA {cuda_version}: install one built for CUDA {supported}."
    right = f"cupy-cuda{major}x"
    install = f"sparseloader's `cu{major}` extra, or `pip install '{right}>={_OLDEST_CUPY}'`."
    if not builds:
        return f"Install {install}"
    (name, version), *others = builds.items()
    if others:
        cause = "Several builds of CuPy are installed, and they overwrite each other"
    elif name not in (right, "cupy"):  # conda's and home-made builds don't name their CUDA
        cause = f"{name} doesn't match torch, which is built for CUDA {cuda_version}"
    elif int(version.partition(".")[0]) < _OLDEST_CUPY:
        cause = f"CuPy {version} is too old"
    else:
        return None
    return f"{cause}. Run `pip uninstall {' '.join(builds)}`, then install {install}"
