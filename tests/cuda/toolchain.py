"""Finding the tools that the kernel checks need, and building C++ with a cache."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "emulator"


def missing(reason):
    """Skip for want of a tool, except in CI, where the checks must run."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}; with CI=true the kernel checks may not be skipped", pytrace=False)
    pytest.skip(reason)


@cache
def compiler():
    """The path of g++, and its version."""
    path = shutil.which("g++")
    if sys.platform != "linux" or path is None:
        missing("the emulator needs g++ on Linux")
    return path, subprocess.check_output([path, "--version"], text=True)


def require_nvrtc():
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except Exception as error:  # failures to import CuPy and to find NVRTC share no type
        missing(f"CuPy with NVRTC is needed ({type(error).__name__}: {error})")


def cuda_tool(name):
    """The path of a program from NVIDIA's wheels or toolkit."""
    wheels = [str(path) for entry in sys.path for path in Path(entry).glob("nvidia/*/bin")]
    path = shutil.which(name, path=os.pathsep.join([*wheels, os.environ.get("PATH", "")]))
    return path or missing(f"{name} is needed: install nvidia-cuda-{name}")


def build(source, *options):
    """Compile C++ text. The result is kept under a hash of all that went into it."""
    path, version = compiler()
    headers = sorted(Path(__file__).parent.glob("emulator/*.h"))
    inputs = [version, source, *map(str, options), *(header.read_text() for header in headers)]
    target = BUILD / hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    if not target.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            made = Path(folder, "made")
            command = [path, "-std=c++17", "-fPIC", f"-I{headers[0].parent}", "-o", made]
            command += ["-x", "c++", "-", "-x", "none", *options]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"g++ failed:\n{done.stderr}")
            made.rename(target)
    return target
