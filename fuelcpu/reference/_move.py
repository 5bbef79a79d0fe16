"""Indexing and movement. The `write_*` functions return a new array, and leave `dest` alone."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, exported, moved, op, plain, wide

_NUMPY_PAD_MODES: dict[str, Any] = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _indices(indices: Any) -> Array:
    return plain(indices).astype(np.intp)


@op
def contiguize(x: Any) -> Any:
    return moved(x)


@op
def arange(count: int, dtype: Any = "i64", start: float = 0, step: float = 1) -> Any:
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    if "f" in name:
        return start + np.arange(count, dtype=np.float64) * step
    return (start + np.arange(count, dtype=np.int64) * step).astype(np.int32 if "32" in name else np.int64)


@op
def index_select(x: Any, indices: Any, axis: int = 0) -> Any:
    return np.take(moved(x), _indices(indices), axis)


@exported
def write_slice(dest: Any, source: Any, start: Any) -> Array:
    result, source = moved(dest), moved(source)
    result[tuple(slice(first, first + size) for first, size in zip(start, source.shape, strict=True))] = source
    return result


@exported
def write_slice_rotating(dest: Any, source: Any, position: int, axis: int = 0, modulus: int | None = None) -> Array:
    result, slices = moved(dest), np.moveaxis(moved(source), axis, 0)
    for step, values in enumerate(slices):
        np.moveaxis(result, axis, 0)[(int(position) + step) % (modulus or result.shape[axis])] = values
    return result


@exported
def write_rows(dest: Any, source: Any, indices: Any) -> Array:
    result, source, indices = moved(dest), moved(source), _indices(indices)
    for at in np.ndindex(indices.shape):
        result[indices[at]] = source[at]
    return result


@op
def gather(x: Any, indices: Any, axis: int) -> Any:
    return np.take_along_axis(moved(x), _indices(indices), axis)


@op
def index_add(base: Any, indices: Any, src: Any, axis: int) -> Any:
    result = wide(base)
    np.add.at(np.moveaxis(result, axis, 0), _indices(indices), np.moveaxis(wide(src), axis, 0))
    return result


@op
def scatter_add(base: Any, indices: Any, src: Any, axis: int) -> Any:
    result, places = wide(base), np.indices(_indices(indices).shape)
    places[axis] = _indices(indices)
    np.add.at(result, tuple(places), wide(src))
    return result


@op
def flip(x: Any, axis: int) -> Any:
    return np.flip(moved(x), axis)


@op
def roll(x: Any, shift: int, axis: int) -> Any:
    return np.roll(moved(x), shift, axis)


@op
def concat(arrays: Any, axis: int = 0) -> Any:
    return np.concatenate([moved(array) for array in arrays], axis)


def _diagonals(x: Array) -> Any:
    return np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]


@op
def triu(x: Any, diagonal: int = 0) -> Any:
    return masked_fill(x, _diagonals(moved(x)) < diagonal, 0)


@op
def tril(x: Any, diagonal: int = 0) -> Any:
    return masked_fill(x, _diagonals(moved(x)) > diagonal, 0)


@op
def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    result = moved(x)
    result[np.broadcast_to(plain(mask) != 0, result.shape)] = value
    return result


@op
def pad(x: Any, padding: Any, mode: str = "constant", value: Any = 0) -> Any:
    if moved(x).ndim == 0:
        return moved(x)
    return np.pad(
        moved(x), padding, _NUMPY_PAD_MODES[mode], **({"constant_values": value} if mode == "constant" else {})
    )


@op
def pad_backward(grad: Any, padding: Any, mode: str = "constant") -> Any:
    """What `fuelcpu.ops.pad_backward` computes, in float64. It pads an array of indices to see where each one goes."""
    grad = wide(grad)
    shape = [size - before - after for size, (before, after) in zip(grad.shape, padding, strict=True)]
    count = int(np.prod(shape))
    origins = pad(np.arange(count).reshape(shape), padding, mode, value=count)
    return np.bincount(origins.ravel(), grad.ravel(), count + 1)[:count].reshape(shape).astype(np.float64)


@op
def embedding_backward(grad: Any, indices: Any, rows: int, padding_index: int | None = None) -> Any:
    table = np.zeros((rows, wide(grad).shape[-1]))
    np.add.at(table, plain(indices).astype(np.int64), wide(grad))
    if padding_index is not None:
        table[padding_index] = 0
    return table


@op
def nonzero(x: Any, size: int | None = None) -> Any:
    places = np.argwhere(plain(x) != 0).astype(np.int64)[:size]
    return places if size is None else np.concatenate([places, np.full((size - len(places), places.shape[1]), -1)])
