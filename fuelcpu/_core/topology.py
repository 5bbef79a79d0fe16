"""Chooses the default thread count: one for each physical core of one NUMA node, leaving out efficiency cores.

A job waits for its slowest thread, and a second hardware thread adds little to a core whose vector units are busy. On
macOS the count comes from native/system/darwin.c.
"""

import os
import struct
import sys
from collections import Counter
from collections.abc import Collection, Iterator

from fuelcpu._core.cgroups import read_bytes

_LEAST_CAPACITY = 0.6
"""The share of the fastest core's capacity that a core needs in order to count.

Arm's little cores have under half, and its middle ones over two thirds.
"""

_CORE, _NUMA_NODE, _EVERY_RELATION = 0, 1, 0xFFFF


def _listed(path: str) -> set[int]:
    """Reads a sysfs file that lists CPUs or nodes, such as "0-3,8"."""
    ranges = (part.split(b"-") for part in read_bytes(os.fsencode(path)).strip().split(b",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def linux_cores(allowed: Collection[int], root: str = "") -> int:
    """Counts the fast physical cores among the `allowed` CPUs, on the NUMA node that has most of those CPUs.

    Where sysfs gives no information, the CPUs count as separate, equal cores on one node.
    """
    system, cpus = f"{root}/sys/devices/system", set(allowed)
    cpus = cpus - _listed(f"{root}/sys/devices/cpu_atom/cpus") or cpus
    nodes = (cpus & _listed(f"{system}/node/node{node}/cpulist") for node in _listed(f"{system}/node/has_cpu"))
    left, capacities = max(nodes, key=len, default=None) or cpus, list[int]()
    while left:
        folder = f"{system}/cpu/cpu{left.pop()}"
        left -= _listed(f"{folder}/topology/thread_siblings_list")
        capacities.append(int(read_bytes(os.fsencode(f"{folder}/cpu_capacity")) or 1))
    return sum(capacity >= _LEAST_CAPACITY * max(capacities) for capacity in capacities)


def _windows_records(table: bytes) -> Iterator[tuple[int, int, int, int]]:
    """The relation, efficiency class, processor group and mask of each core and NUMA node."""
    at = 0
    while at < len(table):
        relation, size, efficiency_class = struct.unpack_from("<IIxB", table, at)
        if relation in (_CORE, _NUMA_NODE):
            mask, group = struct.unpack_from("<QH", table, at + 32)
            yield relation, efficiency_class, group, mask
        at += size


def windows_cores(table: bytes, own_mask: int = 0) -> int:
    """Counts the fastest cores of the NUMA node that has most of them.

    `table` comes from GetLogicalProcessorInformationEx, and `own_mask` is the process's affinity mask if that is
    restricted. The table lists each node with only its first processor group, so the counted cores are all in one
    group, as a process is before Windows 11.
    """
    records = [*_windows_records(table)]
    cores = [record[1:] for record in records if record[0] == _CORE and (not own_mask or record[3] & own_mask)]
    fastest = max((efficiency_class for efficiency_class, _, _ in cores), default=0)
    nodes = [(group, mask) for relation, _, group, mask in records if relation == _NUMA_NODE]
    counts = Counter(
        node for rank, group, mask in cores for node in nodes if rank == fastest and node[0] == group and node[1] & mask
    )
    return max(counts.values(), default=0)


def _ask_windows() -> tuple[bytes, int]:
    import ctypes

    kernel, size = ctypes.WinDLL("kernel32"), ctypes.c_uint32()  # type: ignore[attr-defined]
    kernel.GetLogicalProcessorInformationEx(_EVERY_RELATION, None, ctypes.byref(size))
    table, own, system = ctypes.create_string_buffer(size.value), ctypes.c_uint64(), ctypes.c_uint64()
    is_filled = kernel.GetLogicalProcessorInformationEx(_EVERY_RELATION, table, ctypes.byref(size))
    kernel.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(system))
    return table.raw[: size.value * bool(is_filled)], own.value * (own.value != system.value)


def best_thread_count(budget: int) -> int:
    """Returns the default thread count. `budget` is how many logical CPUs the process may keep busy."""
    if sys.platform == "win32":
        return min(windows_cores(*_ask_windows()) or budget, budget)
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        # With fewer than the budget, OpenMP has bound this thread to some of the process's.
        return min(linux_cores(allowed if len(allowed) >= budget else range(os.cpu_count() or 1)), budget)
    return budget
