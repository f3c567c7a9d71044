import pytest

from tests.cuda.emulator import ORDERS, emulate


@pytest.fixture(params=ORDERS)
def launches(request):
    """Runs the CUDA back end on the CPU, in each thread order, and lists its launches."""
    with emulate(request.param) as launches:
        yield launches
