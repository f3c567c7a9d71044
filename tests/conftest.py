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


def _has_gpu(config):
    return torch.cuda.is_available() or config.pluginmanager.has_plugin("tests.cuda.simulated_gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu(item.config):
        pytest.skip("needs a CUDA device")


def pytest_collection_modifyitems(config, items):
    if not _has_gpu(config):  # hundreds of skips would hide the ones that matter
        items[:] = [
            item
            for item in items
            if not (item.get_closest_marker("gpu") and "device" in item.fixturenames)
        ]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU, and the GPU where there is one, real or simulated."""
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
