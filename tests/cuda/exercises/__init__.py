"""One module for each shipped `.cu` file, under its name. Every check finds them by itself.

A module has `INSTANCES`, name expressions that between them cover each template argument, and
``exercise(device)``, which runs the CUDA back end on a small input and checks the result. The
input must reach every branch and need every barrier, with as few instantiations as will do.
"""

from importlib import import_module
from pathlib import Path

from sparseloader.kernels import cuda

FILES = sorted(path.name for path in Path(cuda.__file__).parent.glob("*.cu"))


def for_file(file):
    return import_module(f"{__name__}.{file.removesuffix('.cu')}")
