"""Indexing and movement. The `write_*` functions return a new array, and leave `dest` alone."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, moved, op, plain


def _indices(indices: Any) -> Array:
    return plain(indices).astype(np.intp)


@op
def contiguize(x: Any) -> Any:
    return moved(x)


@op
def index_select(x: Any, indices: Any, axis: int = 0) -> Any:
    return np.take(moved(x), _indices(indices), axis)


def write_slice(dest: Any, source: Any, start: Any) -> Array:
    result, source = moved(dest), moved(source)
    result[tuple(slice(first, first + size) for first, size in zip(start, source.shape, strict=True))] = source
    return result
