"""Ops that read or write by index, and padding. An index may be negative, and one out of range fails the run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import I64, X, expanded, is_float, moved, sliced, writable_copy
from fuelcpu._core.errors import FuelIndexError
from fuelcpu._core.sizes import always_at_least, has_sizes, sample_of
from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._known import is_known, items_of, known
from fuelcpu.onnx._rules.common import axes_of, axis_of, expect, positions, to
from fuelcpu.onnx._rules.table import Number, Numbers, Raw, Site, translates

_REDUCTIONS = {"reduction": ("none", "add", "max", "min")}


def wrap_negative(indices: X, size: Any) -> X:
    indices = to(indices, I64)
    return ops.where(ops.lt(indices, 0), ops.add(indices, size), indices)


@translates("Gather")
def _gather(site: Site, x: Raw, indices: Raw, *, axis: int = 0) -> Any:
    size = x.shape[axis := axis_of(axis, x.ndim)]
    expect(indices.dtype.kind in "iu", f"the indices are {indices.dtype}, expected integers")
    if type(indices) is np.ndarray and is_known(x):
        return known(np.take(items_of(x), indices, axis), x.dtype)
    x = site.as_value(x)
    if is_known(indices) and indices.size == 1:
        (index,) = items_of(indices).flat
        if not -size <= index < size:
            raise FuelIndexError(f"the index {sample_of(index)} is outside an axis of {sample_of(size)}")
        return x[(*[slice(None)] * axis, index, *[None] * indices.ndim)]
    elements = site.elements(indices)
    counts_from_front = type(elements) is np.ndarray and elements.min(initial=0) >= 0
    indices = site.as_value(indices)
    return ops.index_select(x, indices if counts_from_front else wrap_negative(indices, size), axis)


@translates("GatherElements")
def _gather_elements(site: Site, x: X, indices: X, *, axis: int = 0) -> X:
    axis = axis_of(axis, x.ndim)
    cropped = x[(*(slice(None if at == axis else size) for at, size in enumerate(indices.shape)),)]
    return ops.gather(cropped, wrap_negative(indices, x.shape[axis]), axis)


def _flat_indices(indices: Sequence[X], sizes: Sequence[Any], shape: Sequence[Any]) -> X:
    """Combines one non-negative index for each axis into an index into those axes flattened.

    If any index is out of range, so is the result.
    """
    places = indices[0] if indices else to(0, I64)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        fits = ops.logical_and(ops.ge(index, 0), ops.lt(index, size))
        places = ops.where(fits, ops.add(ops.mul(places, size), index), -1)
    return expanded(places, (*shape,))


def _nd_indices(x: X, indices: X, batch: int) -> tuple[X, int]:
    """Returns the flat indices for the index tuples of GatherND or ScatterND, and how many of x's axes they span."""
    count = batch + int(indices.shape[-1])
    expect(count <= x.ndim, f"an index has {count} parts, expected at most {x.ndim}")
    parts = [positions(x.shape[axis], axis, indices.ndim - 1) for axis in range(batch)]
    parts += [wrap_negative(indices[..., at], size) for at, size in enumerate(x.shape[batch:count])]
    return _flat_indices(parts, x.shape[:count], indices.shape[:-1]), count


def _flatten_leading(x: X, count: int) -> X:
    return x.reshape((math.prod(x.shape[:count]), *x.shape[count:]))


@translates("GatherND")
def _gather_nd(site: Site, x: X, indices: X, *, batch_dims: int = 0) -> X:
    places, count = _nd_indices(x, indices, batch_dims)
    return ops.index_select(_flatten_leading(x, count), places)


def scattered(x: X, count: int, places: X, updates: X, reduction: str = "none") -> X:
    """Returns x with `updates` written or reduced at `places`, which index its first `count` axes flattened."""
    rows = updates.reshape((places.size, *x.shape[count:]))
    if not rows.size:
        return x
    if reduction == "none":
        ops.write_rows(_flatten_leading(copy := writable_copy(x), count), rows, places.reshape((places.size,)))
        return copy
    if not is_float(x.dtype):
        raise Unsupported("fuelcpu lacks scatters that reduce integers")
    if reduction != "add":
        return ops.scatter_reduce(
            _flatten_leading(x, count), places.reshape((places.size,)), rows, 0, reduction
        ).reshape(x.shape)
    return ops.index_add(_flatten_leading(x, count), places.reshape((places.size,)), rows, 0).reshape(x.shape)


@translates("ScatterND", only=_REDUCTIONS)
def _scatter_nd(site: Site, x: X, indices: X, updates: X, *, reduction: str = "none") -> X:
    places, count = _nd_indices(x, indices, 0)
    return scattered(x, count, places, updates, reduction)


@translates("ScatterElements Scatter", only=_REDUCTIONS)
def _scatter_elements(site: Site, x: X, indices: X, updates: X, *, axis: int = 0, reduction: str = "none") -> X:
    parts = [positions(size, at, x.ndim) for at, size in enumerate(indices.shape)]
    parts[axis := axis_of(axis, x.ndim)] = wrap_negative(indices, x.shape[axis])
    return scattered(x, x.ndim, _flat_indices(parts, x.shape, indices.shape), updates, reduction)


def write_to_cache(cache: X, update: X, starts: X, axis: int, wraps: bool = False) -> X:
    """Returns the cache with each example's update written along `axis`, from that example's own start."""
    parts = [positions(size, at, axis + 1) for at, size in enumerate(update.shape[: axis + 1])]
    parts[axis] = ops.add(parts[axis], to(starts, I64).reshape((-1, *[1] * axis)))
    parts[axis] = ops.rem(parts[axis], cache.shape[axis]) if wraps else parts[axis]
    return scattered(cache, axis + 1, _flat_indices(parts, cache.shape[: axis + 1], update.shape[: axis + 1]), update)


@translates("TensorScatter", only={"mode": ("linear", "circular")})
def _tensor_scatter(site: Site, cache: X, update: X, starts: X = None, *, axis: int = -2, mode: str = "linear") -> X:
    return write_to_cache(cache, update, starts or to(0, I64), axis_of(axis, cache.ndim), mode == "circular")


@translates("ReverseSequence")
def _reverse_sequence(site: Site, x: X, lengths: X, *, batch_axis: int = 1, time_axis: int = 0) -> X:
    times, lengths = positions(x.shape[time_axis], time_axis, 2), to(lengths, I64).reshape((-1, 1)[: 2 - batch_axis])
    parts = [positions(x.shape[batch_axis], batch_axis, 2)] * 2
    parts[time_axis] = ops.where(ops.lt(times, lengths), ops.sub(ops.sub(lengths, 1), times), times)
    return ops.index_select(_flatten_leading(x, 2), _flat_indices(parts, x.shape[:2], x.shape[:2]))


@translates("Trilu ms:Trilu")
def _triangle(site: Site, x: X, k: Number = None, *, upper: int = 1) -> X:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else k)


def _padded_by_index(x: X, axis: int, before: Any, after: Any, reflects: bool) -> X:
    size = x.shape[axis]
    period = max(2 * size - 2, 1) if reflects else size
    places = ops.rem(ops.arange(before + size + after, I64, -before), period)
    return moved(
        ops.index_select(
            moved(x, axis, 0), ops.minimum(places, ops.sub(to(period, I64), places)) if reflects else places
        ),
        0,
        axis,
    )


@translates("Pad", only={"mode": ("constant", "reflect", "edge", "wrap")})
def _pad(site: Site, x: X, pads: Numbers, value: Number = None, axes: Numbers = None, *, mode: str = "constant") -> X:
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    expect(len(pads) == 2 * len(axes), f"there are {len(pads)} pads, expected {2 * len(axes)}")
    margins = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before < 0 or after < 0:
            expect(before + after + x.shape[axis] >= 0, "its pads take away more than there is")
            size = before + after + x.shape[axis]
            x = sliced(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
            before = min(max(before, 0), size)
            after = size - before - x.shape[axis]
        is_wide = mode == "reflect" and not (before < x.shape[axis] and after < x.shape[axis])
        if (mode == "wrap" or is_wide) and (before or after):
            x = _padded_by_index(x, axis, before, after, mode == "reflect")
        else:
            margins[axis] = before, after
    if not has_sizes(margins) and always_at_least(0, sum(map(sum, margins))):
        return x
    if mode == "constant":
        return ops.pad(x, margins, value=int(value) if has_sizes(value) else value or 0)
    return ops.pad(x, margins, "reflect" if mode == "reflect" else "replicate")
