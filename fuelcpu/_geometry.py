"""Shapes and strides as the C routines want them. `ops` and the kernel list share this."""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]
Fields = dict[str, Any]


def dense_strides(shape: Sequence[int], item: int = 1) -> Shape:
    """Row-major strides. Those of an empty shape are never used, and are 0 so that they cannot overflow."""
    return tuple(item * math.prod(shape[axis + 1 :]) * all(shape) for axis in range(len(shape)))


def around_axis(shape: Sequence[int], axis: int) -> Fields:
    return {"outer": math.prod(shape[:axis]), "length": shape[axis], "inner": math.prod(shape[axis + 1 :])}


def ranked(shape: Sequence[int]) -> Fields:
    return {"rank": len(shape), "shape": shape}


def broadcast_mask(shape: Sequence[int], rank: int) -> int:
    """A bit for each of `rank` axes on which `shape`, extended on the left, has size 1."""
    padded = (1,) * (rank - len(shape)) + tuple(shape)
    return sum(1 << axis for axis, size in enumerate(padded) if size == 1)


def linear_fields(m: int, n: int, k: int) -> Fields:
    """A dense [m, k] times the transpose of a dense [n, k]."""
    return {"m": m, "n": n, "k": k, "a": {"row": k, "column": 1}, "b": {"row": 1, "column": k}}
