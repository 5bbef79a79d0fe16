"""How fast this machine can multiply and read, with the threads and the instruction set in use."""

import time
from typing import NamedTuple

import numpy as np

import fuelcpu
from fuelcpu import CpuStorageBytes
from fuelcpu.dispatch._kernels import KERNELS
from fuelcpu.dispatch._kernels.call import call_kernel

_PROBE = next(kernel for kernel in KERNELS if kernel.op == "probe")
_WORKING_SETS = [1 << power for power in range(16, 29, 2)]


class Limits(NamedTuple):
    """This machine's measured peaks: the two roofs of the roofline model."""

    arithmetic: dict[str, float]
    """Billions of operations a second, in "f32", "f64" and "int8"."""
    bandwidth: list[tuple[int, float]]
    """Pairs of a working set's size in bytes and the GB/s at which it is read, from the first cache to memory."""

    def least_seconds(self, flops: float, arithmetic: str, moved: int) -> tuple[float, str]:
        """Returns the least time that a call can take under the tighter limit, and that limit's name."""
        sizes, rates = np.transpose(self.bandwidth)
        rate = float(np.interp(np.log(max(moved, 1)), np.log(sizes), rates))
        reading = moved / rate / 1e9, "cache" if rate > 1.25 * rates[-1] else "memory"
        return max(reading, (flops / self.arithmetic[arithmetic] / 1e9, arithmetic))


def probe(dtype: str, data: bytes | memoryview, parts: int, rounds: int) -> np.ndarray:
    """Runs the C probe loop in `parts` parallel parts. It reads `data`, or only multiplies if `data` is empty.

    Returns a row for each part, with the work that was done and the loop's result.
    """
    out = np.empty((parts, 2))
    storages = {"data": CpuStorageBytes.borrow(data), "out": CpuStorageBytes.borrow(out)}
    sizes = {"parts": parts, "part_bytes": len(data) // parts, "rounds": rounds}
    call_kernel("probe", _PROBE, (dtype,), storages, sizes)
    return out


def _best_rate(dtype: str, data: bytes | memoryview, rounds: int, duration: float) -> float:
    rates: list[float] = []
    deadline = time.perf_counter() + duration
    while len(rates) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        work = probe(dtype, data, fuelcpu.get_num_threads(), rounds)[:, 0].sum()
        rates.append(float(work / (time.perf_counter() - start) / 1e9))
    return max(rates)


def measure_limits(duration: float) -> Limits:
    """Measures each limit for about `duration` seconds."""
    threads, memory = fuelcpu.get_num_threads(), CpuStorageBytes.alloc(_WORKING_SETS[-1]).bytes_mut()
    np.asarray(memory).fill(1)  # Untouched pages would all be one page of zeros.
    kinds = {"f32": "f32", "f64": "f64", "int8": "i8"}
    arithmetic = {name: _best_rate(dtype, b"", 1 << 21, duration) for name, dtype in kinds.items()}
    parts = [(size, memory[: max(size // threads // 256, 1) * 256 * threads]) for size in _WORKING_SETS]
    return Limits(arithmetic, [(size, _best_rate("f32", data, len(memory) // size, duration)) for size, data in parts])
