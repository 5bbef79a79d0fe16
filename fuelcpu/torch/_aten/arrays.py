"""Numbers and conversions, by PyTorch's rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import size_as_value
from fuelcpu._compiler.arrays import F64, I64, X, constant, copy_into, expanded, is_float, is_value, working
from fuelcpu._core.dtypes import Dtype
from fuelcpu._core.sizes import Size
from fuelcpu.ops._tracing import tracing


def rounded(number: float, dtype: Dtype) -> float:
    """Rounds a number to a dtype as PyTorch does, which reaches a narrow type by way of f32."""
    with tracing(None):
        return float(ops.cast(ops.cast(np.array(float(number), F64), working(dtype)), dtype))


def full(shape: Sequence[int], value: Any, dtype: Dtype) -> X:
    return expanded(to(value, dtype), (*shape,))


def to(x: Any, dtype: Dtype) -> X:
    """Converts a traced value, a number or a symbolic size to a dtype, as PyTorch would."""
    if type(x) is Size:
        x = size_as_value(x)
    if not is_value(x):
        return constant(float(x) if is_float(dtype) else x, dtype)
    if x.dtype == dtype:
        return x
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = ops.cast(x, I64)  # PyTorch wraps here, where our direct cast would saturate.
    return ops.cast(x, dtype)


def assign(dest: X, source: X) -> None:
    copy_into(dest, to(source, dest.dtype))
