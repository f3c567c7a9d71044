"""Whether CuPy can run the kernels here, and what to do if it can't."""

from __future__ import annotations

import torch

from . import runtime


def problem(device: torch.device) -> str | None:
    """Why the CUDA kernels can't run on `device`, with the remedy; None if they can."""
    if torch.version.cuda is None:
        return "this build of torch is not for NVIDIA's CUDA."
    extra = f"cu{torch.version.cuda.partition('.')[0]}"
    remedy = f"Install sparseloader's `{extra}` extra, as in `pip install '.[{extra}]'`."
    try:
        runtime.load("take.cu", "take<unsigned char>", device)
    except Exception as error:  # CuPy's failures to import, find NVRTC or compile share no type
        return f"CuPy is not usable ({type(error).__name__}: {error}). {remedy}"
    return None
