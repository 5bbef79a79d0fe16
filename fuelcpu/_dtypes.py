"""Between NumPy's dtypes and the short names."""

from typing import Any, TypeAlias

import numpy as np

from fuelcpu._dtype_names import NUMPY_NAMES
from fuelcpu._errors import FuelTypeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Dtype: TypeAlias = np.dtype[Any]

_SHORT_NAMES = {long: short for short, long in NUMPY_NAMES.items()}


def as_dtype(dtype: Any) -> Dtype:
    """Takes a short name or anything that `np.dtype` takes. The short name wins: "u8" is one byte, not eight."""
    if isinstance(dtype, str):
        dtype = NUMPY_NAMES.get(dtype, dtype)
        if dtype.startswith(("bfloat", "float8_")):
            import ml_dtypes  # noqa: F401  # It teaches NumPy these names, and is slow to import.
    try:
        result: Dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise FuelTypeError(f"dtype is {dtype!r}, expected a NumPy dtype or one of {', '.join(NUMPY_NAMES)}") from None
    return result


def short_name(dtype: Dtype) -> str:
    """The short name, or NumPy's for a type that has none."""
    return _SHORT_NAMES.get(dtype.name, dtype.name)
