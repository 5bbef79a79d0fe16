"""Installs the committed project as users would, and uses it from elsewhere."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.packaging

USE = "import fuelcpu; from fuelcpu import byte_kernels, dispatch; print(fuelcpu.ops.add([1], [2]), fuelcpu.__file__)"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_sdist_builds_a_portable_wheel_that_works_anywhere(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=ROOT)
    (sdist,), (built,) = tmp_path.glob("fuelcpu-*.tar.gz"), tmp_path.glob("fuelcpu-*-cp311-abi3-*.whl")
    assert sdist.stat().st_size < 2e6
    run(sys.executable, "-m", "abi3audit", "--strict", built, cwd=tmp_path)
    run(sys.executable, "-m", "auditwheel", "repair", built, cwd=tmp_path)
    (wheel,) = tmp_path.glob("wheelhouse/*manylinux*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert wheel.stat().st_size < 10e6
    assert {"fuelcpu/byte_kernels.pyi", "fuelcpu/py.typed"} <= names
    assert [name for name in names if ".so" in name or ".pyc" in name] == ["_fuelcpu_native.abi3.so"]

    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", wheel, cwd=tmp_path)
    assert run(python, "-c", USE, cwd=tmp_path).startswith(f"[3.] {tmp_path}")
    assert run(python, "-c", USE, cwd=ROOT).startswith(f"[3.] {ROOT}")
    assert "softmax" in run(tmp_path / "venv/bin/fuelcpu-bench", "softmax", "--seconds", "0", cwd=tmp_path)
