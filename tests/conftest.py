import pytest

import fuelcpu
from fuelcpu import _runtime


def pytest_addoption(parser):
    parser.addoption("--isa", action="append", help="test only this instruction set; all supported ones by default")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", metafunc.config.getoption("isa") or fuelcpu.supported_isas(), indirect=True)


@pytest.fixture
def isa(request):
    """Runs the test once on each instruction set."""
    previous = fuelcpu.isa()
    _runtime.use_isa(request.param)
    yield request.param
    _runtime.use_isa(previous)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    previous = fuelcpu.get_num_threads()
    yield
    fuelcpu.set_num_threads(previous)
