import os
import tempfile
from pathlib import Path

import pytest

import fuelcpu
from fuelcpu._core import runtime

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported, here or in a child process.
# PyTorch would otherwise read graphs that earlier runs have stored.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = (_graphs := tempfile.TemporaryDirectory()).name


def pytest_addoption(parser):
    parser.addoption("--isa", action="append", help="test only this instruction set; all supported ones by default")
    parser.addoption("--few-lengths", action="store_true", help="try only a sample of the tail lengths, as under qemu")
    parser.addoption("--only-levels", action="store_true", help="run only the tests that ask for `every_level`")
    parser.addoption("--fuzz-trials", type=int, default=12, help="how many changed calls each byte kernel gets")
    parser.addoption("--fuzz-seed", type=int, default=0)
    parser.addoption("--recordings", type=Path, help="the folder for the tests that are marked `recordings`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("only_levels"):
        items[:] = [item for item in items if "every_level" in item.fixturenames]


def pytest_generate_tests(metafunc):
    if "recording" in metafunc.fixturenames:
        folder = metafunc.config.getoption("recordings")
        paths = sorted(folder.glob("*.npz")) if folder else []
        if folder and not paths:
            raise pytest.UsageError(f"{folder} has no .npz files")
        metafunc.parametrize("recording", paths, ids=lambda path: path.stem)
    if "isa" in metafunc.fixturenames:
        isas = metafunc.config.getoption("isa") or fuelcpu.supported_isas()
        # The finer levels of one build differ only in the products, whose tests ask for `every_level`.
        if "every_level" not in metafunc.fixturenames:
            isas = [*{name.replace("avxvnni", "avx2")[:4]: name for name in isas}.values()]
        metafunc.parametrize("isa", isas, indirect=True)


@pytest.fixture
def every_level(isa):
    return isa


@pytest.fixture
def isa(request):
    """Runs the test once on each instruction set."""
    runtime.use_isa(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _restore_runtime():
    threads, isa = fuelcpu.get_num_threads(), fuelcpu.isa()
    yield
    fuelcpu.set_num_threads(threads)
    runtime.use_isa(isa)
