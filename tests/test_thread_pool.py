"""The thread pool by itself, on 32 threads and under ThreadSanitizer."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

SOURCES = ["pool", "workers", "threads", "scratch", "interrupt", "system/linux", "system/posix"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux and gcc")
def test_every_item_runs_once_and_two_callers_share_the_cores(tmp_path):
    files = [ROOT / "tests/pool_stress.c", *(ROOT / f"native/{name}.c" for name in SOURCES)]
    flags = ["-O1", "-g", "-fsanitize=thread", "-D_GNU_SOURCE", f"-I{ROOT}"]
    subprocess.run(["gcc", *flags, *files, "-o", tmp_path / "stress"], check=True, env={"PATH": "/usr/bin:/bin"})
    # With addresses that are more random than it expects, ThreadSanitizer cannot start.
    fixed = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0 else []
    done = subprocess.run(
        [*fixed, tmp_path / "stress"], capture_output=True, text=True, timeout=120, env={"PATH": "/usr/bin:/bin"}
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "16+0 8+8 ")
