"""The thread count and the OpenMP team belong to the call."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import run_python

pytestmark = [pytest.mark.peers, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]


def test_concurrent_calls_start_no_workers_and_leave_the_default_alone():
    printed = run_python("""
        import os, sys, threading, time, torch, fuelcpu
        from concurrent.futures import ThreadPoolExecutor

        fuelcpu.set_num_threads(8)
        torch.set_num_threads(1)
        ours, x = torch.compile(lambda x: (x @ x).tanh() @ x, backend="fuelcpu"), torch.randn(200, 200)
        ours(x)
        sys.setswitchinterval(1e-5)
        defaults = set()
        with ThreadPoolExecutor(3) as pool:
            barrier = threading.Barrier(3)
            [*pool.map(lambda _: barrier.wait(), range(3))]
            before = len(os.listdir("/proc/self/task"))
            for future in [pool.submit(ours, x) for _ in range(300)]:
                future.result()
                defaults.add(fuelcpu.get_num_threads())
            print(len(os.listdir("/proc/self/task")) - before, *defaults)
    """)
    assert printed == "0 8"


@pytest.mark.skipif(not shutil.which("cc"), reason="it builds a stand-in for an OpenMP runtime")
def test_a_preloaded_openmp_is_the_one_that_is_borrowed(tmp_path):
    """PyTorch then calls the preloaded one too. This one counts its teams, each of which is the caller alone."""
    (tmp_path / "runtime.c").write_text("""
        int teams;
        void GOMP_parallel(void (*member)(void *), void *argument, unsigned threads, unsigned flags) {
            teams++;
            member(argument);
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "runtime.so", "runtime.c"], cwd=tmp_path, check=True)
    source = """
        import ctypes, torch

        torch.set_num_threads(2)
        ours, x = torch.compile(lambda x: x @ x, backend="fuelcpu"), torch.ones(300, 300)
        ours(x)
        teams = ctypes.c_int.in_dll(ctypes.CDLL(None), "teams")
        teams.value = 0
        y = ours(x)
        print(teams.value > 0, (y.numpy() == 300).all())
    """
    assert run_python(source, env=os.environ | {"LD_PRELOAD": str(tmp_path / "runtime.so")}) == "True True"
