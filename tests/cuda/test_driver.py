"""From `SparseLoader` down through real CuPy, in a process that has a stand-in driver."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.cuda import exercises
from tests.cuda.driver import scenarios
from tests.cuda.toolchain import compiler, require_nvrtc

pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def on_stand_in():
    compiler()
    require_nvrtc()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *call: process.submit(scenarios.run, *call).result()


@pytest.mark.parametrize("file", exercises.FILES)
def test_kernel(on_stand_in, file):
    on_stand_in(scenarios.exercise, file)


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_scenario(on_stand_in, scenario):
    on_stand_in(scenario)
