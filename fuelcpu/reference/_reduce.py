"""Reductions."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, wide


def _first_maximum(x: Array, axis: int, nan: str) -> Any:
    if nan == "skip":
        x = x == np.fmax.reduce(x, axis, keepdims=True)
    return np.argmax(x, axis).astype(np.uint32)


@op
def argmax(x: Any, axis: int = -1, nan: str = "skip") -> Any:
    return _first_maximum(wide(x), axis, nan)
