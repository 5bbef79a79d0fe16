"""A thread may choose its own thread count."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fuelcpu
from fuelcpu._core.runtime import using_threads
from tests.harness import run_python


def test_a_choice_nests_and_is_the_threads_own():
    fuelcpu.set_num_threads(5)
    with using_threads(2), ThreadPoolExecutor(1) as pool:
        with using_threads(0):
            assert fuelcpu.get_num_threads() == 5
        fuelcpu.set_num_threads(3)
        assert (fuelcpu.get_num_threads(), pool.submit(fuelcpu.get_num_threads).result()) == (2, 3)
    assert fuelcpu.get_num_threads() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("stack_bytes", [0, 128 << 10])
def test_a_choice_decides_how_many_workers_start(stack_bytes):
    """With so small a stack, the call moves to another thread."""
    printed = run_python(f"""
        import os, threading, time, numpy as np, fuelcpu
        from fuelcpu._core.runtime import using_threads

        def call():
            x, before = np.ones((400, 400), np.float32), len(os.listdir("/proc/self/task"))
            for count in (1, 3):
                with using_threads(count):
                    fuelcpu.ops.matmul(x, x)
                time.sleep(0.1)  # A thread that has been joined may still be listed.
                print(len(os.listdir("/proc/self/task")) - before)

        fuelcpu.set_num_threads(8)
        threading.stack_size({stack_bytes})
        threading.Thread(target=call).start()
    """)
    assert printed.split() == ["0", "2"]
