"""Times one case, and compares its result with the reference."""

import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight, ops, reference
from fuelcpu.bench._cases import Case, Inputs


class Measurement(NamedTuple):
    op: str
    dtype: str
    shapes: list[list[int]]
    seconds: float
    rate: float
    rate_unit: str
    error: float
    numpy_seconds: float | None


def median_seconds(call: Callable[[], object], duration: float) -> float:
    call()
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def relative_error(result: Any, expected: Any) -> float:
    """The largest difference, over the largest expected magnitude."""
    got, expected = np.asarray(result).astype(np.float64), expected.astype(np.float64)
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    return float(np.abs(got[differs] - expected[differs]).max(initial=0) / scale)


def measure(case: Case, dtype: str, duration: float) -> Measurement:
    operands, function = case.operands(Inputs(dtype)), getattr(ops, case.op)
    expected = getattr(reference, case.op)(*operands, **case.options)
    call = partial(function, *((operands[0], ops.pack(operands[1])) if case.packs else operands), **case.options)
    result = call()
    if isinstance(result, tuple):
        result, expected = result[0], expected[0]
    values = result.unpack() if isinstance(result, PackedWeight) else result
    values = ops.dequantize(values) if isinstance(values, QuantizedWeight) else values
    is_narrow = "float" in values.dtype.name and values.itemsize < 4
    error = relative_error(values, reference.cast(expected, values.dtype) if is_narrow else expected)
    seconds = median_seconds(
        partial(call, out=result) if "out" in inspect.signature(function).parameters else call, duration
    )

    arrays = [array for operand in operands for array in (operand if isinstance(operand, list) else [operand])]
    moved = 2 * arrays[1].nbytes if result is arrays[0] else result.nbytes + sum(array.nbytes for array in arrays)
    rate, unit = (case.flops, "GFLOP/s") if case.flops else (moved, "GB/s")
    # NumPy has no fast arithmetic on the narrow floats, so it would be no yardstick for them.
    theirs = None
    if case.numpy and dtype in ("f32", "f64"):
        theirs = median_seconds(partial(case.numpy, *operands), duration)
        time.sleep(min(duration, 0.15))  # OpenBLAS's threads spin for a while, and would slow the next case.
    return Measurement(
        case.op, dtype, [list(a.shape) for a in arrays], seconds, rate / seconds / 1e9, unit, error, theirs
    )
