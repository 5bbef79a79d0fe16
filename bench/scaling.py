"""Makes each size of each case ten times larger, and reports those that then cost more than their work implies.

The time is held against the machine's limits, which allow for leaving a cache. It needs Linux, for the peak memory.

python bench/scaling.py [OP ...] --dtype f16
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from cliffs import CLIFF, chosen_cases
from contest import status_bytes

import fuelcpu
from fuelcpu.bench._case import Case
from fuelcpu.bench._limits import Limits, measure_limits
from fuelcpu.bench._measure import our_call
from fuelcpu.ops._runner import product_flops

NEAR_LIMIT = 2  # The limit is for reading alone, and a write costs a read as well.
MOST_SCRATCH = 16 << 20


def stepped(limits: Limits) -> Limits:
    """A cache ends somewhere between two measured sizes, so all between them get the larger one's rate."""
    pairs = pairwise(limits.bandwidth)
    return limits._replace(bandwidth=[(at, rate) for (low, _), (high, rate) in pairs for at in (low + 1, high)])


def cost(case: Case, dtype: str, sizes: Sequence[int], limits: Limits) -> tuple[float, int]:
    """The time over the least possible, and the peak memory beyond the operands and results."""
    job = case.job(dtype, sizes)
    call, _ = our_call(case, job)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, result = status_bytes("VmRSS"), call()
    scratch = (
        status_bytes("VmHWM") - before - sum(x.nbytes for x in (result if isinstance(result, tuple) else [result]))
    )
    least, _ = limits.least_seconds(product_flops(call), case.arithmetic_in(dtype), job.moved_bytes(result))
    del result
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.02:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) / least, scratch


def main() -> None:
    (cases, dtype), tried = chosen_cases(__doc__), 0
    limits = stepped(measure_limits(0.2))
    for case in cases:
        usual = [*case.sizes.values()]
        base, _ = cost(case, dtype, usual, limits)
        for axis, name in enumerate(case.sizes):
            # A side grows the area, and channels the weight, by its square.
            factor = 3 if name in ("side", "channels") else 10
            sizes = [size * factor if at == axis else size for at, size in enumerate(usual)]
            with suppress(fuelcpu.FuelError):  # Not every size is legal.
                slowness, scratch = cost(case, dtype, sizes, limits)
                tried += 1
                if slowness > max(CLIFF * base, NEAR_LIMIT) or scratch > MOST_SCRATCH:
                    print(
                        f"{case.title}: {sizes} is {slowness / base:.2f} times as far from its limit as {usual}", end=""
                    )
                    print(f", and takes {max(scratch, 0) >> 20} MiB of scratch")
    print(f"{tried} larger shapes were timed")


if __name__ == "__main__":
    main()
