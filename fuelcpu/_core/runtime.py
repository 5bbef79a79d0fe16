"""The thread count and the instruction set, and their defaults."""

import itertools
import os
from collections.abc import Mapping

from fuelcpu._core import cgroups, scalars, topology
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.native import ffi, lib


def get_num_threads() -> int:
    """Returns the most threads that a call from this thread uses, counting the calling thread."""
    return int(lib.fc_get_num_threads())


def set_num_threads(n: int) -> None:
    """Sets the process-wide default for the most threads that a call uses. Results do not depend on it."""
    with error_prefix("set_num_threads"):
        lib.fc_set_num_threads(scalars.integer("n", n, 1, lib.FC_MAX_THREADS))


class using_threads:
    """Inside `with`, this thread's calls use `count` threads. Other threads and the process's default are untouched.

    A count of 0 stands for that default. If `openmp` is the address of an OpenMP runtime's `GOMP_parallel`, the
    threads are that runtime's. Make a new one for each `with`.
    """

    __slots__ = ("_before", "_choice")

    def __init__(self, count: int, openmp: int = 0) -> None:
        self._choice = count, openmp

    def __enter__(self) -> None:
        self._before = lib.fc_choose_threads(self._choice)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        lib.fc_choose_threads(self._before)


def _isa_name(index: int) -> str:
    return str(ffi.string(lib.fc_isa_name(index)).decode())


def _isas_with(features: int) -> dict[str, int]:
    built = itertools.takewhile(lib.fc_isa_name, itertools.count())
    return {_isa_name(index): index for index in built if lib.fc_isa_runs_with(index, features)}


def supported_isas() -> list[str]:
    """Returns the names of the instruction sets that this CPU can run, narrowest first."""
    return list(_isas_with(lib.fc_cpu_features()))


def isa() -> str:
    """Returns the name of the instruction set in use, such as "avx2"."""
    return _isa_name(lib.fc_get_isa())


def rounding_pays() -> bool:
    """Whether matrix products are faster in bf16 than in f32 on this CPU."""
    return bool(lib.fc_rounding_pays())


def int16_pays() -> bool:
    """Whether matrix products are faster in int16 than in f32 on this CPU."""
    return bool(lib.fc_int16_pays())


def use_isa(name: str) -> None:
    """Switches the instruction set. This is private, because weights packed before a switch are unusable after it."""
    supported = _isas_with(lib.fc_cpu_features())
    lib.fc_set_isa(supported[scalars.one_of("FUELCPU_ISA", name, supported)])


def core_budget(root: str = "") -> int:
    """Returns how many logical CPUs the process may keep busy, given its affinity and its cgroup quotas."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([lib.fc_count_own_cores() or visible, *cgroups.quotas(root)])


def default_threads(environment: Mapping[str, str], cores: int) -> int:
    if ours := environment.get("FUELCPU_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) < 1:
            raise FuelValueError(f"FUELCPU_NUM_THREADS is {ours!r}, expected a positive integer")
        return int(ours)
    # OpenMP's variable may list nested levels, and a value that we cannot use is not ours to refuse.
    theirs = environment.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(theirs) if theirs.isdecimal() and int(theirs) else cores


_cores = core_budget()
lib.fc_set_core_budget(_cores)
set_num_threads(min(default_threads(os.environ, topology.best_thread_count(_cores)), lib.FC_MAX_THREADS))
use_isa(os.environ.get("FUELCPU_ISA", "").strip().lower() or supported_isas()[-1])
