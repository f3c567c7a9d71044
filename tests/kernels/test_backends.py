import warnings

import pytest
import torch

from sparseloader import kernels
from sparseloader.kernels import cuda


def test_each_device_gets_its_back_end():
    assert kernels.backend_for(torch.device("cpu")).NAME == "cpu"
    assert kernels.backend_for(torch.device("meta")).NAME == "portable"


def test_cuda_without_cupy_warns_once_and_is_portable(monkeypatch):
    monkeypatch.setattr(cuda, "problem", lambda device: "install the cu99 extra")
    choose = kernels.backend_for.__wrapped__
    with pytest.warns(RuntimeWarning, match="portable.*cu99 extra"):
        assert choose(torch.device("cuda", 0)).NAME == "portable"
    with warnings.catch_warnings(action="error"):
        assert choose(torch.device("cuda", 1)).NAME == "portable"
