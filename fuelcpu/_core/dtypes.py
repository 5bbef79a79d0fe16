"""The element types, by their short names and NumPy's."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from fuelcpu._core.errors import FuelTypeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Dtype: TypeAlias = np.dtype[Any]

NUMPY_NAMES = {
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "f16": "float16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}

ITEM_BYTES = {name: 1 if name.startswith("f8") else int(name.lstrip("bfiu")) // 8 for name in NUMPY_NAMES}

NARROW_FLOATS = ("bf16", "f16", "f8e4m3")
FLOATS = ("f32", "f64", *NARROW_FLOATS)
QUANTIZED_INPUTS = ("f32", "bf16", "f16")  # what a quantised weight can multiply
BATCH_NORM_INPUTS = ("f32", "bf16", "f16")
CASTABLE = (*FLOATS, "f8e5m2")
INTEGERS = tuple(name for name in NUMPY_NAMES if name not in CASTABLE)
NUMBERS = (*FLOATS, *INTEGERS)
_SHORT_NAMES = {long: short for short, long in NUMPY_NAMES.items()}


def working_type(name: str) -> str:
    """Returns the type in which arithmetic on this float type is done: f64 for f64, and otherwise f32."""
    return "f64" if name == "f64" else "f32"


def is_torch_dtype(value: Any) -> bool:
    return type(value).__name__ == "dtype" and type(value).__module__ == "torch"


def as_dtype(dtype: Any) -> Dtype:
    """Converts a short name, a PyTorch dtype or anything that `np.dtype` accepts to a NumPy dtype.

    A short name takes priority over NumPy's code of the same spelling, so "u8" is one byte.
    """
    if is_torch_dtype(dtype):
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str):
        dtype = NUMPY_NAMES.get(dtype, dtype)
        if dtype.startswith(("bfloat", "float8_")):
            import ml_dtypes  # noqa: F401  # It teaches NumPy these names, and is slow to import.
    try:
        result: Dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise FuelTypeError(f"dtype is {dtype!r}, expected a NumPy dtype or one of {', '.join(NUMPY_NAMES)}") from None
    return result


@lru_cache(256)  # NumPy computes a dtype's name in Python, which is slow.
def short_name(dtype: Dtype) -> str:
    """Returns a dtype's short name, such as "f32", or NumPy's name if it has no short one."""
    return _SHORT_NAMES.get(dtype.name, dtype.name)
