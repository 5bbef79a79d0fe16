"""Elementwise ops and casts."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, scalar, wide

# Short name: NumPy's name, fraction bits, smallest normal exponent, largest value.
_FORMATS = {
    "f64": ("float64", 52, -1022, np.finfo(np.float64).max),
    "f32": ("float32", 23, -126, (2 - 2.0**-23) * 2.0**127),
    "bf16": ("bfloat16", 7, -126, (2 - 2.0**-7) * 2.0**127),
    "f16": ("float16", 10, -14, 65504.0),
    "f8e4m3": ("float8_e4m3fn", 3, -6, 448.0),
    "f8e5m2": ("float8_e5m2", 2, -14, 57344.0),
}


def _pair(a: Any, b: Any) -> tuple[Array, Array]:
    first, second = (scalar(x, other) if isinstance(x, int | float) else wide(x) for x, other in ((a, b), (b, a)))
    return first, second


def _sigmoid(x: Array, factor: Any = 1.0) -> Any:
    """Far below zero it takes the exponential in two halves, since factor * e^x can be normal where e^x is not."""
    return np.where(x < -700, factor * np.exp(x / 2) * np.exp(x / 2), factor / (1 + np.exp(-x)))


@op
def add(a: Any, b: Any) -> Any:
    return np.add(*_pair(a, b))


@op
def mul(a: Any, b: Any) -> Any:
    return np.multiply(*_pair(a, b))


@op
def silu(x: Any) -> Any:
    return _sigmoid(wide(x), wide(x))


@op
def silu_mul(gate: Any, up: Any) -> Any:
    gate, up = _pair(gate, up)
    return silu(gate) * up


@op
def cast(x: Any, dtype: Any, saturate: bool = True) -> Any:
    """The float64 value of each element once it is rounded to `dtype`."""
    known = {alias: short for short, (long, *_) in _FORMATS.items() for alias in (short, long)}
    name = known.get(dtype) or known[np.dtype(dtype).name]
    _, fraction_bits, lowest, largest = _FORMATS[name]
    x = wide(x)
    step = np.maximum(np.frexp(x)[1] - 1, lowest) - fraction_bits
    rounded = np.ldexp(np.rint(np.ldexp(x, -step)), step)
    beyond = largest if saturate and name.startswith("f8") else np.nan if name == "f8e4m3" else np.inf
    return np.where(np.abs(rounded) > largest, np.copysign(beyond, x), rounded)


@op
def relu(x: Any) -> Any:
    return np.where(wide(x) < 0, 0.0, wide(x))
