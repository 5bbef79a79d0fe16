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


def test_a_wheel_built_from_a_git_url_works_anywhere(tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, pip = tmp_path / "venv/bin/python", tmp_path / "venv/bin/pip"
    run(pip, "wheel", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("fuelcpu-*-abi3-*.whl")
    assert wheel.stat().st_size < 10e6
    assert {"fuelcpu/byte_kernels.pyi", "fuelcpu/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())

    run(pip, "install", wheel, cwd=tmp_path)
    assert run(python, "-c", USE, cwd=tmp_path).startswith(f"[3.] {tmp_path}")
    assert run(python, "-c", USE, cwd=ROOT).startswith(f"[3.] {ROOT}")
    assert "softmax" in run(tmp_path / "venv/bin/fuelcpu-bench", "softmax", "--seconds", "0", cwd=tmp_path)
