"""The largest ranks and sizes, and running out of memory."""

import os
import sys

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError, ops
from fuelcpu._core.native import lib
from tests.harness import run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_the_largest_rank():
    x = np.ones((2, 2, 1, 1) * (lib.FC_MAX_RANK // 4), np.float32)
    assert ops.sum(x.T, tuple(range(0, x.ndim, 2))).max() == 2 ** (x.ndim // 4)
    with pytest.raises(FuelError, match=f"expected at most {x.ndim}"):
        ops.contiguize(x[None].T)


def test_an_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        ops.pad([1.0], [(0, 2**55)])
    with pytest.raises(MemoryError):
        CpuStorageBytes.alloc(2**58)
    assert ops.add([1.0], 2) == 3


@linux
@pytest.mark.measures_memory
def test_it_works_again_after_hitting_a_memory_cap():
    program = """
        import resource, numpy as np
        from fuelcpu import ops
        x = np.ones((1 << 14, 1), np.float32)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
        try:
            ops.matmul(x, x.T)
        except MemoryError:
            print(ops.matmul(x[:512], x[:512].T).sum())
    """
    assert run_python(program) == "262144.0"


@linux
@pytest.mark.measures_memory
def test_a_memory_cap_may_leave_room_for_a_workers_stack_and_little_else():
    program = """
        import os, resource, time, numpy as np, fuelcpu
        x, out = np.ones((2, 1 << 20), np.float32)
        fuelcpu.set_num_threads(1)
        fuelcpu.ops.add(x, x, out=out)
        fuelcpu.set_num_threads(2)
        def status_with(room):
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
            try:
                for _ in range(10):
                    fuelcpu.ops.add(x, x, out=out), time.sleep(0.001)
            except MemoryError:
                pass
            os._exit(0)
        print({status_with((1 << 20) + (pages << 12)) for pages in range(-2, 24)})
    """
    # The child would reuse the stacks and the heaps of OpenBLAS's threads.
    assert run_python(program, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}) == "{0}"


# The greediest op takes 59 KiB with AVX2. With 208, a call just stays on its own thread.
# Later Pythons need more stack for their own parser. Both sizes are under the 192 KiB that our kernels need.
@pytest.mark.measures_memory
@pytest.mark.parametrize("kibibytes", [48 if sys.version_info < (3, 14) else 128, 208])
def test_every_op_works_on_a_small_stack(kibibytes, isa):
    program = f"""
        import itertools, os, threading, fuelcpu, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from tests.harness import Inputs
        from tests.ops.test_against_reference import CASES, call
        fuelcpu.set_num_threads(1)
        threading.stack_size(max({kibibytes} << 10, os.sysconf("SC_THREAD_STACK_MIN") if hasattr(os, "sysconf") else 0))
        with ThreadPoolExecutor(1) as small:
            for case in CASES:
                for dtype, length in itertools.product(case.dtypes, (9, 129)):
                    small.submit(call, case, case.operands(Inputs(dtype), length), length).result()
            for name, rows in itertools.product(("q4_0", "q4_k", "nf4"), (1, 70)):
                x = np.ones((rows, 256), np.float32)
                small.submit(lambda: fuelcpu.ops.linear(x, fuelcpu.ops.pack(fuelcpu.ops.quantize(x, name)))).result()
            compiled = fuelcpu.compile(lambda x: fuelcpu.ops.sum(fuelcpu.ops.matmul(x, x.T) + 1), pure=True)
            print(small.submit(compiled, np.ones((64, 64))).result())
    """
    assert run_python(program, env={**os.environ, "FUELCPU_ISA": isa}) == "266240.0"


@linux
@pytest.mark.measures_memory
def test_memory_stays_flat_over_100000_calls():
    program = """
        import contextlib, numpy as np, fuelcpu
        from fuelcpu import ops
        x = np.ones((8, 8), np.float32)
        compiled = fuelcpu.compile(lambda x: ops.softmax(ops.matmul(x, x)), pure=True)
        def pages_after(rounds):
            for step in range(rounds):
                ops.add(x.T, step), ops.linear(x, x), compiled(x)
                with contextlib.suppress(IndexError):
                    ops.index_select(x, [8])
            return int(open("/proc/self/statm").read().split()[1])
        print(-pages_after(2000) + pages_after(25000))
    """
    assert int(run_python(program)) < 128


def test_more_than_2_to_the_31_elements():
    # Untouched pages cost nothing, so this needs almost no memory.
    x = np.zeros((2, 2**30 + 64), np.float16)
    x[-1, -3] = 5
    assert ops.argmax(x.reshape(-1)) == x.size - 3
    assert ops.sum(x, 1).tolist() == [0, 5]
    assert ops.index_select(x.reshape(-1), [x.size - 3]) == 5
    assert ops.contiguize(x[::-1, -3]).tolist() == [5, 0]
