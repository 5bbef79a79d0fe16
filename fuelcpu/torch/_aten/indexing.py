"""Ops that read or write by index. A bad index stops the plan, and PyTorch then raises its own error."""

from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import (
    I64,
    X,
    at_least_1d,
    expanded,
    inverse,
    is_value,
    moved,
    scratch,
    sliced,
    with_axis,
    without_axes,
)
from fuelcpu.torch._aten.arrays import full, to
from fuelcpu.torch._aten.movement import writable
from fuelcpu.torch._aten.pointwise import (
    MEAN_LOSS,
    NO_REDUCTION,
    add,
    both,
    div,
    fill_value,
    ge,
    lt,
    mul,
    ne,
    scaled,
    where,
    wide,
)
from fuelcpu.torch._aten.table import Site, expect, translates


@translates("embedding")
def _embedding(site: Site, table: X, indices: X, *_: Any) -> X:
    return ops.index_select(table, indices)


@translates("embedding_dense_backward")
def _embedding_backward(site: Site, grad: X, indices: X, rows: int, padding: int, by_frequency: bool) -> X:
    expect(not by_frequency, "it scales by frequency")
    return ops.embedding_backward(grad, indices, rows, padding if padding >= 0 else None)


@translates("index_select")
def _index_select(site: Site, x: X, axis: int, indices: X) -> X:
    picked = ops.index_select(at_least_1d(x), at_least_1d(indices), axis)
    return picked if x.shape else picked.reshape(())


def _cropped(x: X, shape: Any, but: int | None = None) -> X:
    for axis, size in enumerate(shape):
        x = x if but is not None and axis == but % x.ndim else sliced(x, axis, 0, size)
    return x


@translates("gather")
def _gather(site: Site, x: X, axis: int, indices: X, sparse_grad: bool = False) -> X:
    places = at_least_1d(indices)
    return ops.gather(_cropped(at_least_1d(x), places.shape, axis), places, axis).reshape(indices.shape)


def _flat_places(indices: list[X], sizes: list[int], wraps: bool) -> X:
    """Where several indices point in their axes joined, or -1 if one is out of range."""
    indices = [to(index, I64) for index in indices]
    if wraps:
        indices = [where(lt(index, 0), add(index, size), index) for index, size in zip(indices, sizes, strict=True)]
    if len(indices) == 1:
        return indices[0]
    places, valid = to(0, I64), to(True, np.dtype(bool))
    for index, size in zip(indices, sizes, strict=True):
        places, valid = add(mul(places, size), index), both(valid, both(ge(index, 0), lt(index, size)))
    return where(valid, places, -1)


def _advanced(x: X, given: list[X]) -> tuple[list[int], int, int, X]:
    """The order that puts the indexed axes together, where they then start, their count, and the places in them."""
    axes = [axis for axis, index in enumerate(given) if index is not None]
    expect(all(given[axis].dtype.kind == "i" for axis in axes), "it indexes by a mask")
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [axis for axis in range(x.ndim) if axis not in axes]
    order[start:start] = axes
    return order, start, len(axes), _flat_places([given[axis] for axis in axes], [x.shape[axis] for axis in axes], True)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(site: Site, x: X, given: list[X]) -> X:
    order, start, count, places = _advanced(x, given)
    x = x.transpose(order)
    return ops.index_select(x.reshape((*x.shape[:start], -1, *x.shape[start + count :])), places, start)


@translates("index_put _unsafe_index_put")
def _index_put(site: Site, x: X, given: list[X], values: X, accumulate: bool) -> X:
    if len(given) == 1 and given[0].dtype.kind == "b" and values.size == 1 and not accumulate:
        mask = given[0].reshape(given[0].shape + (1,) * (x.ndim - given[0].ndim))
        return where(mask, to(values, x.dtype).reshape(()), x)
    order, start, count, places = _advanced(x, given)
    before, after = (tuple(x.shape[axis] for axis in axes) for axes in (order[:start], order[start + count :]))
    shape = (*before, *places.shape, *after)
    values = expanded(without_axes(to(values, x.dtype), range(max(values.ndim - len(shape), 0))), shape)
    values, places = values.reshape((*before, -1, *after)), places.reshape(-1)
    if count == 1 and not accumulate:
        return _index_copy(site, x, start, places, values)
    x = x.transpose(order)
    flat = x.reshape((*before, -1, *after))
    if accumulate:
        flat = ops.index_add(flat, places, values, start)
    else:
        flat = _index_copy(site._replace(in_place=False), flat, start, places, values)
    return flat.reshape(x.shape).transpose(inverse(order))


@translates("index_copy")
def _index_copy(site: Site, x: X, axis: int, indices: X, source: X) -> X:
    x = writable(site, x)
    ops.write_rows(moved(at_least_1d(x), axis, 0), moved(at_least_1d(source), axis, 0), at_least_1d(indices))
    return x


@translates("index_fill.int_Scalar,int_Tensor")
def _index_fill(site: Site, x: X, axis: int, indices: X, value: Any) -> X:
    """Unlike `index_copy`, it takes negative indices."""
    shape = [*at_least_1d(x).shape]
    places = _flat_places([at_least_1d(indices)], [shape[axis]], True)
    shape[axis] = indices.size
    element = to(value, x.dtype) if is_value(value) else fill_value(value, x.dtype)
    return _index_copy(site, x, axis, places, expanded(element, (*shape,)))


@translates("index_add")
def _index_add(site: Site, x: X, axis: int, indices: X, source: X, alpha: float = 1) -> X:
    return ops.index_add(at_least_1d(x), at_least_1d(indices), scaled(at_least_1d(source), alpha), axis).reshape(
        x.shape
    )


def _scatter_places(x: X, axis: int, indices: X) -> X:
    shape = at_least_1d(indices).shape
    along = [ops.arange(size).reshape((size,) + (1,) * (len(shape) - at - 1)) for at, size in enumerate(shape)]
    along[axis] = at_least_1d(indices)
    return _flat_places(along, [*at_least_1d(x).shape], False).reshape(-1)


@translates("scatter.src,value")
def _scatter(site: Site, x: X, axis: int, indices: X, source: Any) -> X:
    shape = at_least_1d(indices).shape
    values = _cropped(at_least_1d(source), shape) if is_value(source) else expanded(fill_value(source, x.dtype), shape)
    ops.write_rows((copy := scratch(x)).reshape(-1), values.reshape(-1), _scatter_places(x, axis, indices))
    return copy


@translates("scatter_add")
def _scatter_add(site: Site, x: X, axis: int, indices: X, source: X) -> X:
    values = _cropped(at_least_1d(source), at_least_1d(indices).shape).reshape(-1)
    return ops.index_add(x.reshape(-1), _scatter_places(x, axis, indices), values, 0).reshape(x.shape)


def _classes(scores: X, targets: X, weights: X, ignored: int) -> tuple[X, X, X]:
    """Which examples count, their classes with an axis for those, and their weights."""
    counts = ne(targets := to(targets, I64), ignored)
    classes = where(counts, targets, 0)
    weights = to(counts, scores.dtype) if weights is None else where(counts, ops.index_select(weights, classes), 0)
    return counts, with_axis(classes, min(scores.ndim - 1, 1)), wide(weights)


@translates("nll_loss_forward nll_loss2d_forward")
def _likelihood(site: Site, scores: X, targets: X, weights: X, reduction: int, ignored: int) -> tuple[X, X]:
    counts, classes, weights = _classes(scores, targets, weights, ignored)
    picked = ops.gather(scores, classes, min(scores.ndim - 1, 1)).reshape(targets.shape)
    losses = where(counts, mul(ops.neg(wide(picked)), weights), 0)
    if reduction == NO_REDUCTION and scores.ndim > 1:
        return to(losses, site.dtype), to(0, site.dtype)
    loss, total = ops.sum(losses), ops.sum(weights)
    return to(div(loss, total) if reduction == MEAN_LOSS else loss, site.dtype), to(total, site.dtype)


@translates("nll_loss_backward nll_loss2d_backward")
def _likelihood_backward(
    site: Site, grad: X, scores: X, targets: X, weights: X, reduction: int, ignored: int, total: X
) -> X:
    counts, classes, weights = _classes(scores, targets, weights, ignored)
    grad = div(wide(grad), wide(total)) if reduction == MEAN_LOSS else wide(grad)
    values = to(where(counts, mul(ops.neg(grad), weights), 0), site.dtype)
    zeros = full(scores.shape, 0, site.dtype)
    return _scatter(site, zeros, min(scores.ndim - 1, 1), classes, values.reshape(classes.shape))


def group_of_each_row(rows: int, ends: X) -> X:
    """For rows that are sorted by group. Those after the last end get the number of groups."""
    return ops.sum(ge(with_axis(ops.arange(rows), 1), to(ends, I64)), 1)
