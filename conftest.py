"""Names that docstring examples use."""

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(np=np, pd=pd, sl=sl, torch=torch)
