"""The largest ranks and sizes, and running out of memory."""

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
def test_memory_stays_flat_over_100000_calls():
    program = """
        import contextlib, numpy as np, fuelcpu
        from fuelcpu import ops
        x = np.ones((8, 8), np.float32)
        compiled = fuelcpu.compile(lambda x: ops.softmax(ops.matmul(x, x)))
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
