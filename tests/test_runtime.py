"""Processes, threads and the choice of instruction set."""

import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import subprocess
import sys
import tomllib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops
from fuelcpu._core import runtime
from fuelcpu._core.native import ffi, lib
from tests.harness import ROOT, run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux only")
x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86-64 Linux only")


def halved_smallest_normals():
    return ops.mul(np.full(1 << 18, 2.0**-126, np.float32), 0.5).view(np.uint32)


def test_subnormals_survive_in_the_host_and_in_kernels(isa):
    fuelcpu.set_num_threads(3)
    assert (halved_smallest_normals() == 0x00400000).all()
    with pytest.raises(FuelError):
        ops.index_select([1.0], [5])
    assert (sys.float_info.min / 2).hex() == "0x0.8000000000000p-1022"


@x86_linux
def test_kernels_ignore_and_restore_the_hosts_flush_to_zero():
    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing, after = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040), (ctypes.c_uint32 * 8)()
    libm.fesetenv(flushing)
    try:
        bits = halved_smallest_normals()
        libm.fegetenv(after)
    finally:
        libm.fesetenv(saved)
    assert (bits == 0x00400000).all()
    assert after[7] & 0x8040 == 0x8040


@linux
def test_a_forked_child_gets_its_own_pool():
    program = """
        import os, numpy as np, fuelcpu
        fuelcpu.set_num_threads(2)
        ones = np.ones((256, 256), np.float32)
        right = lambda: bool((fuelcpu.ops.linear(ones, ones) == 256).all())
        assert right()
        if (child := os.fork()) == 0:
            os._exit(0 if right() and len(os.listdir("/proc/self/task")) == 2 else 1)
        print(right(), os.waitpid(child, 0)[1])
    """
    assert run_python(program) == "True 0"


def test_concurrent_callers_keep_their_own_results():
    fuelcpu.set_num_threads(3)

    def caller(value):
        x = np.full((100_000, 3), value, np.float16)
        return all((ops.linear(x, np.eye(3, dtype=np.float16)) == value).all() for _ in range(10))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(caller, range(4)))


def test_the_thread_count_may_change_between_any_two_calls():
    x, rng = np.arange(1 << 16, dtype=np.float32), np.random.default_rng(0)
    for step, threads in enumerate(rng.integers(1, 9, 2000)):
        fuelcpu.set_num_threads(threads)
        assert (ops.add(x, step) == x + step).all()


def mounted(group, top, folder, system, quotas):
    """A process's `group`, the mount of its hierarchy, and the cores allowed in folders below that."""
    files = {
        "proc/self/cgroup": f"9:cpuset:/elsewhere\n{group}\n",
        "proc/self/mountinfo": "7 1 0:6 / /sets rw - cgroup cgroup rw,cpuset\n"
        f"8 1 0:7 {top} {folder} rw shared:9 master:2 - {system}\n",
        "sets/cpu.max": "100 100",
    }
    for path, cores in quotas.items():
        v1 = {f"{path}/cpu.cfs_quota_us": f"{cores * 100}\n", f"{path}/cpu.cfs_period_us": "100\n"}
        files |= {f"{path}/cpu.max": f"{cores * 100} 100\n"} if system == V2 else v1
    return files


V1, V2 = "cgroup cgroup rw,cpuacct,cpu", "cgroup2 none rw"


@linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "3:cpu,cpuacct:/x", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
          "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 4),
        (mounted("3:cpuacct,cpu:/x", "/", "/cpu,cpuacct", V1, {"cpu,cpuacct": -1, "cpu,cpuacct/x": 3}), 3),
        (mounted("3:cpu:/docker/id/sub", "/docker/id", "/c", V1, {"c": 4, "c/sub": 2}), 2),
        (mounted("0::/docker/id/sub", "/docker/id", "/c", V2, {"c": 3, "c/sub": 5}), 3),
        (mounted("0::/a b\\x2d/c:d", "/a\\040b\\134x2d", "/m\\040n", V2, {"m n/c:d": 2}), 2),
        (mounted("0::/caf\udce9\r", "/", "/c", V2, {"c": 2}), 2),
        (mounted("0::/docker/id2", "/docker/id", "/c", V2, {"c": 2}), 8),
        (mounted("0::/../outside", "/", "/c", V2, {"c": 2, "outside": 2}), 8),
        ({"proc/self/cgroup": "nonsense", "proc/self/mountinfo": "nonsense"}, 8),
    ],
)  # fmt: skip
def test_the_default_respects_a_containers_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(text))
    assert runtime.core_budget(str(tmp_path)) == expected


@linux
def test_the_default_respects_the_affinity_mask():
    program = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fuelcpu
        print(fuelcpu.get_num_threads())
    """
    assert run_python(program, env={k: v for k, v in os.environ.items() if not k.endswith("NUM_THREADS")}) == "1"


@x86_linux
@pytest.mark.parametrize("steps", ["openmp ours", "ours openmp", "limit openmp ours", "openmp limit ours"])
@pytest.mark.parametrize(
    "openmp", ["ctypes.CDLL('libgomp.so.1')", pytest.param("import torch", marks=pytest.mark.peers)]
)
def test_openmps_binding_is_not_taken_for_the_users_limit(steps, openmp):
    if "libgomp" in openmp and not ctypes.util.find_library("gomp"):
        pytest.skip("there is no libgomp")
    last = {max(os.sched_getaffinity(0))}
    lines = {"openmp": openmp, "ours": "import fuelcpu", "limit": f"os.sched_setaffinity(0, {last})"}
    program = f"""
        import ctypes, os, numpy as np
        {"; ".join(lines[step] for step in steps.split())}
        default, before = fuelcpu.get_num_threads(), set(os.listdir("/proc/self/task"))
        fuelcpu.set_num_threads(1024)  # With more threads than cores, a worker never changes its own mask.
        fuelcpu.ops.matmul(np.ones((2, 64, 64)), np.ones((2, 64, 64)))
        workers = set(os.listdir("/proc/self/task")) - before
        print(default, {{tuple(sorted(os.sched_getaffinity(int(x)))) for x in workers}}, len(os.sched_getaffinity(0)))
    """
    environment = {k: v for k, v in os.environ.items() if not k.endswith("NUM_THREADS")} | {"OMP_PROC_BIND": "true"}
    cores = tuple(sorted(last if "limit" in steps else os.sched_getaffinity(0)))
    assert run_python(program, env=environment) == f"{min(len(cores), runtime.core_budget())} { ({cores}) } 1"


def test_the_environment_sets_the_default():
    assert runtime.default_threads({"FUELCPU_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 2) == 5
    assert runtime.default_threads({"OMP_NUM_THREADS": "3,1"}, 2) == 3
    assert runtime.default_threads({"OMP_NUM_THREADS": "many"}, 2) == 2
    with pytest.raises(FuelError, match="FUELCPU_NUM_THREADS is '0'"):
        runtime.default_threads({"FUELCPU_NUM_THREADS": "0"}, 2)
    with pytest.raises(FuelError, match="set_num_threads: n is 0"):
        fuelcpu.set_num_threads(0)


@pytest.mark.parametrize("imports", ["fuelcpu, threadpoolctl", "threadpoolctl, fuelcpu"])
def test_threadpoolctl_limits_the_pool(imports):
    program = f"""
        import {imports}
        fuelcpu.set_num_threads(3)
        with threadpoolctl.threadpool_limits(1):
            print(fuelcpu.get_num_threads(), end=" ")
        print([pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "fuelcpu"])
    """
    assert run_python(program) == "1 [3]"


@x86_linux
@pytest.mark.parametrize(("xcr0", "expected"), [(0xE7, "avx512vnni"), (0x07, "avxvnni"), (0x03, "generic")])
def test_an_extension_needs_its_registers_enabled(xcr0, expected):
    report = ffi.new("fc_x86_report *", [0xFFFFFFFF] * 4 + [xcr0])
    assert list(runtime._isas_with(lib.fc_x86_features(report)))[-1] == expected


def test_the_environment_forces_an_instruction_set():
    program = "import fuelcpu; print(fuelcpu.isa())"
    assert run_python(program, env={**os.environ, "FUELCPU_ISA": "generic"}) == "generic"
    refused = subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, "FUELCPU_ISA": "mmx"}, capture_output=True, text=True
    )
    assert "FUELCPU_ISA is 'mmx', expected one of 'generic'" in refused.stderr


def test_importing_loads_nothing_heavy():
    loaded = run_python("import sys, fuelcpu.ops; print(*sys.modules)").split()
    assert "numpy" in loaded
    assert not {"ml_dtypes", "numba", "torch", "threadpoolctl"} & set(loaded)


def test_the_other_modules_load_on_first_use():
    assert (
        run_python("import fuelcpu; print(fuelcpu.reference.add([1], 2), hasattr(fuelcpu, 'nothing'))") == "[3.] False"
    )


def test_the_version_is_the_packages():
    assert fuelcpu.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_a_packed_weight_works_in_another_process(method):
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    w = ops.pack(ops.quantize(x, "q4_0"))
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        assert child.submit(ops.linear, x, w).result(120).tobytes() == ops.linear(x, w).tobytes()
