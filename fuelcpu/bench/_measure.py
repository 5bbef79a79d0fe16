"""Times one case beside its peers, and compares each result with the reference."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight, ops, reference
from fuelcpu._core.interop import as_array
from fuelcpu.bench._case import Case, Job
from fuelcpu.bench._limits import Limits
from fuelcpu.ops._runner import product_flops

_ROUNDS = 3
# Errors beyond these are not rounding.
_LARGEST_ERROR = {"f64": 1e-12, "f32": 1e-5, "f16": 2**-10, "bf16": 2**-7, "f8e4m3": 2**-3}


class Peer(Protocol):
    """Another library to time beside ours, such as NumPy. A module with these two functions is one."""

    def start(self, threads: int) -> str:
        """Sets the library's number of threads, and returns its version."""

    def prepare(self, case: Case, job: Job, dtype: str) -> Callable[[], Any] | None:
        """Returns a call that computes the case with this library, or None if the library cannot."""


class Measurement(NamedTuple):
    """The results of one case. `--json` prints these fields."""

    op: str
    variant: str
    dtype: str
    sizes: dict[str, int]
    shapes: list[list[int]]
    seconds: float
    spread: float
    """The range of the timing rounds' medians, as a fraction of `seconds`, which is the least of them."""
    flops: float
    bytes: int
    rate: float
    rate_unit: str
    limit: str
    share_of_limit: float
    error: float
    correct: bool
    peers: dict[str, dict[str, float]]
    """Each peer's `seconds` and `error`, by its name."""
    numpy_seconds: float | None


def _wait_for_idle_threads() -> None:
    """Waits for the process to go idle. A library's threads spin after its turn, and would slow the next library."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _median_seconds(call: Callable[[], object], duration: float, reset: Callable[[], object]) -> float:
    if duration:
        _wait_for_idle_threads()
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while not samples or time.perf_counter() < deadline:
        reset()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _values(result: Any) -> Any:
    result = result[0] if isinstance(result, tuple | list) else result
    result = result.unpack() if isinstance(result, PackedWeight) else result
    return ops.dequantize(result) if isinstance(result, QuantizedWeight) else as_array("result", result)


def relative_error(result: Any, expected: Any) -> float:
    """Returns the largest absolute difference, divided by the largest expected magnitude."""
    got, expected = _values(result), _values(expected)
    if "float" in got.dtype.name and got.itemsize < 4:
        expected = reference.cast(expected, got.dtype)
    got, expected = got.astype(np.float64).ravel(), expected.astype(np.float64, copy=False).ravel()
    with np.errstate(invalid="ignore"):
        errors = np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, np.abs(got - expected))
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected)) or 1
    return float(np.nan_to_num(errors.max(initial=0) / scale, nan=np.finfo(float).max))


def our_call(case: Case, job: Job) -> tuple[Callable[[], Any], Callable[[], object]]:
    """Returns the call to time, and a function to run before each call, which restores an in-place case's input."""
    function, operands = case.function or getattr(ops, case.op), list(job.operands)
    if (at := case.sample.packed_operand) is not None:
        operands[at] = ops.pack(operands[at])
    if not case.in_place:
        return partial(function, *operands, **job.options), lambda: None
    target = operands[0].copy()
    return partial(function, target, out=target, **job.options), partial(ops.contiguize, operands[0], out=target)


def measure(
    case: Case, dtype: str, sizes: Sequence[int], duration: float, limits: Limits, peers: Mapping[str, Peer]
) -> Measurement:
    job = case.job(dtype, sizes)
    call, reset = our_call(case, job)
    flops, _, result = product_flops(call), reset(), call()
    expected = (case.reference or getattr(reference, case.op))(*job.operands, **job.options)
    error = relative_error(result, expected)
    calls = {
        name: theirs for name, peer in peers.items() if not case.in_place and (theirs := peer.prepare(case, job, dtype))
    }
    errors = {name: relative_error(theirs(), expected) for name, theirs in calls.items()}

    ours, times = [], {name: list[float]() for name in calls}
    for _ in range(_ROUNDS):
        ours.append(_median_seconds(call, duration / _ROUNDS, reset))
        for name, theirs in calls.items():
            times[name].append(_median_seconds(theirs, duration / _ROUNDS, reset))

    seconds, moved = min(ours), job.moved_bytes(result)
    least, limit = limits.least_seconds(flops, case.arithmetic_in(dtype), moved)
    rate, unit = (flops, "GFLOP/s") if limit in limits.arithmetic else (moved, "GB/s")
    # A loss is f32 whatever the logits are.
    correct = error <= _LARGEST_ERROR["f32" if case.op == "cross_entropy" else dtype] + case.lossy
    return Measurement(
        case.op, case.variant, dtype, dict(zip(case.sizes, sizes, strict=True)), [list(x.shape) for x in job.arrays],
        seconds, max(ours) / seconds - 1, flops, moved, rate / seconds / 1e9, unit, limit, least / seconds, error,
        correct, {name: {"seconds": min(times[name]), "error": errors[name]} for name in calls},
        min(times["numpy"]) if "numpy" in times else None,
    )  # fmt: skip
