import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparseloader import kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=DEVICES if torch.cuda.is_available() else DEVICES[:1])
def device(request):
    """The CPU, and the GPU where there is one."""
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=["native", "portable"])
def backend(request, device, monkeypatch):
    """Makes every store on `device` use its own back end, and then the portable one."""
    if request.param == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda device: kernels.portable)
    return kernels.backend_for(device)


@pytest.fixture(scope="session")
def corpus():
    """The folder of real files that SPARSELOADER_CORPUS names, with its manifest.json."""
    folder = os.environ.get("SPARSELOADER_CORPUS")
    if not folder:
        pytest.skip("SPARSELOADER_CORPUS is not set")
    return Path(folder)
