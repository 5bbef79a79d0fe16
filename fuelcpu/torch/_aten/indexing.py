"""Ops that read or write by index. A bad index stops the plan, and PyTorch then raises its own error."""

import math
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
    sliced,
    unbroadcast,
    with_axis,
    without_axes,
    writable_copy,
)
from fuelcpu._core.sizes import always_equal
from fuelcpu.torch._aten.arrays import full, to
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


def _unexpanded(indices: X, axis: int) -> X:
    """If the indices are a broadcast of one vector along `axis`, returns that vector. Otherwise returns them as is."""
    others = [at for at in range(indices.ndim) if at != axis % indices.ndim]
    if all(unbroadcast(indices).shape[at] == 1 for at in others):
        return without_axes(indices, others)
    return indices


@translates("gather")
def _gather(site: Site, x: X, axis: int, indices: X, sparse_grad: bool = False) -> X:
    places = at_least_1d(indices)
    x, places = _cropped(at_least_1d(x), places.shape, axis), _unexpanded(places, axis)
    return (ops.index_select if places.ndim == 1 else ops.gather)(x, places, axis).reshape(indices.shape)


def _flat_indices(indices: list[X], sizes: list[int], wraps: bool) -> X:
    """Combines one index for each axis into an index into those axes flattened.

    With several axes, the result is -1 where any index is out of range. With `wraps`, negative indices count from the
    end.
    """
    indices = [to(index, I64) for index in indices]
    if wraps:
        indices = [where(lt(index, 0), add(index, size), index) for index, size in zip(indices, sizes, strict=True)]
    if len(indices) == 1:
        return indices[0]
    places, valid = to(0, I64), to(True, np.dtype(bool))
    for index, size in zip(indices, sizes, strict=True):
        places, valid = add(mul(places, size), index), both(valid, both(ge(index, 0), lt(index, size)))
    return where(valid, places, -1)


def _advanced_indexing(x: X, given: list[X]) -> tuple[tuple[int, ...], int, X, list[int]]:
    """Reduces advanced indexing to an `index_select` along one axis.

    Returns x's shape with the axes from the first indexed one to the last flattened, the number of that axis, the
    indices into it, and the permutation that puts the result's axes in PyTorch's order. Axes between indexed ones are
    indexed in full, so x is never transposed.
    """
    axes = [axis for axis, index in enumerate(given) if index is not None]
    expect(all(given[axis].dtype.kind == "i" for axis in axes), "it indexes by a mask")
    first, end = axes[0], axes[-1] + 1
    gaps = [axis for axis in range(first, end) if axis not in axes]
    indices = {axis: given[axis].reshape((*given[axis].shape, *[1] * len(gaps))) for axis in axes}
    indices |= {axis: _broadcast_arange(x.shape[axis], len(gaps) - 1 - at) for at, axis in enumerate(gaps)}
    places = _flat_indices([indices[axis] for axis in range(first, end)], [*x.shape[first:end]], True)
    order = [*range(x.ndim - (end - first) + places.ndim)]
    if gaps:
        order[: first + places.ndim - len(gaps)] = *order[first : first + places.ndim - len(gaps)], *order[:first]
    return (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]), first, places, order


def _broadcast_arange(size: int, axes_after: int) -> X:
    return ops.arange(size).reshape((size, *[1] * axes_after))


@translates("index.Tensor _unsafe_index.Tensor")
def _index(site: Site, x: X, given: list[X]) -> X:
    joined, axis, places, order = _advanced_indexing(x, given)
    return ops.index_select(x.reshape(joined), places, axis).transpose(order)


@translates("index_put _unsafe_index_put")
def _index_put(site: Site, x: X, given: list[X], values: X, accumulate: bool) -> X:
    if len(given) == 1 and given[0].dtype.kind == "b" and values.size == 1 and not accumulate:
        mask = given[0].reshape(given[0].shape + (1,) * (x.ndim - given[0].ndim))
        return where(mask, to(values, x.dtype).reshape(()), x)
    joined, axis, places, order = _advanced_indexing(x, given)
    picked = (*joined[:axis], *places.shape, *joined[axis + 1 :])
    values = without_axes(to(values, x.dtype), range(max(values.ndim - len(picked), 0)))
    values = expanded(values, tuple(picked[at] for at in order)).transpose(inverse(order))
    values, places = values.reshape((*joined[:axis], places.size, *joined[axis + 1 :])), places.reshape(-1)
    if accumulate:
        return ops.index_add(x.reshape(joined), places, values, axis).reshape(x.shape)
    ops.write_rows(moved((copy := writable_copy(x)).reshape(joined), axis, 0), moved(values, axis, 0), places)
    return copy


@translates("index_copy")
def _index_copy(site: Site, x: X, axis: int, indices: X, source: X) -> X:
    x = writable_copy(x)
    ops.write_rows(moved(at_least_1d(x), axis, 0), moved(at_least_1d(source), axis, 0), at_least_1d(indices))
    return x


@translates("index_fill.int_Scalar,int_Tensor")
def _index_fill(site: Site, x: X, axis: int, indices: X, value: Any) -> X:
    """Unlike `index_copy`, this op takes negative indices."""
    shape = [*at_least_1d(x).shape]
    places = _flat_indices([at_least_1d(indices)], [shape[axis]], True)
    shape[axis] = indices.size
    element = to(value, x.dtype) if is_value(value) else fill_value(value, x.dtype)
    return _index_copy(site, x, axis, places, expanded(element, (*shape,)))


@translates("index_add")
def _index_add(site: Site, x: X, axis: int, indices: X, source: X, alpha: float = 1) -> X:
    return ops.index_add(at_least_1d(x), at_least_1d(indices), scaled(at_least_1d(source), alpha), axis).reshape(
        x.shape
    )


def _scatter_indices(x: X, axis: int, indices: X) -> X:
    shape = at_least_1d(indices).shape
    along = [_broadcast_arange(size, len(shape) - at - 1) for at, size in enumerate(shape)]
    along[axis] = at_least_1d(indices)
    return _flat_indices(along, [*at_least_1d(x).shape], False).reshape(-1)


@translates("scatter.src,value")
def _scatter(site: Site, x: X, axis: int, indices: X, source: Any) -> X:
    shape = at_least_1d(indices).shape
    values = _cropped(at_least_1d(source), shape) if is_value(source) else expanded(fill_value(source, x.dtype), shape)
    ops.write_rows((copy := writable_copy(x)).reshape(-1), values.reshape(-1), _scatter_indices(x, axis, indices))
    return copy


@translates("scatter_add scatter_reduce.two")
def _scatter_reduce(
    site: Site, x: X, axis: int, indices: X, source: X, way: str = "sum", include_self: bool = True
) -> X:
    base, places = at_least_1d(x), at_least_1d(indices)
    values = _cropped(at_least_1d(source), places.shape)
    if always_equal(_cropped(base, places.shape, axis).shape, base.shape):
        places = _unexpanded(places, axis)
    else:
        base, places, values, axis = base.reshape(-1), _scatter_indices(x, axis, indices), values.reshape(-1), 0
    return _index_reduce(site, base, axis, places, values, way, include_self).reshape(x.shape)


@translates("index_reduce")
def _index_reduce(site: Site, x: X, axis: int, indices: X, source: X, way: str, include_self: bool = True) -> X:
    expect(way != "prod", "it multiplies")
    base, indices, source = map(at_least_1d, (x, indices, source))
    if way == "sum" and include_self:
        return (ops.index_add if indices.ndim == 1 else ops.scatter_add)(base, indices, source, axis)
    return ops.scatter_reduce(base, indices, source, axis, way, include_self).reshape(x.shape)


def bag_options(mode: int, weights: X, has_last_offset: bool, padding: int) -> tuple[Any, ...]:
    return ("sum", "mean", "max")[mode], weights, has_last_offset, padding if padding >= 0 else None


@translates("_embedding_bag _embedding_bag_forward_only")
def _bags(site: Site, table: X, indices: X, offsets: X, _: bool, mode: int, __: bool, *options: Any) -> list[X]:
    expect(site.used <= {0}, "its bookkeeping is read")
    return [ops.embedding_bag(table, indices, offsets, *bag_options(mode, *options)), None, None, None]


@translates("fuelcpu::embedding_bag_backward")
def _bags_backward(site: Site, grad: X, table: X, indices: X, offsets: X, *options: Any) -> X:
    return ops.embedding_bag_backward(grad, table, indices, offsets, *bag_options(*options))


def _nll_targets(scores: X, targets: X, weights: X, ignored: int) -> tuple[X, X, X]:
    """Returns a mask of the examples that are not ignored, their classes shaped for `gather`, and their weights."""
    counts = ne(targets := to(targets, I64), ignored)
    classes = where(counts, targets, 0)
    weights = to(counts, scores.dtype) if weights is None else where(counts, ops.index_select(weights, classes), 0)
    return counts, with_axis(classes, min(scores.ndim - 1, 1)), wide(weights)


@translates("nll_loss_forward nll_loss2d_forward")
def _nll_loss(site: Site, scores: X, targets: X, weights: X, reduction: int, ignored: int) -> tuple[X, X]:
    counts, classes, weights = _nll_targets(scores, targets, weights, ignored)
    picked = ops.gather(scores, classes, min(scores.ndim - 1, 1)).reshape(targets.shape)
    losses = where(counts, mul(ops.neg(wide(picked)), weights), 0)
    if reduction == NO_REDUCTION and scores.ndim > 1:
        return to(losses, site.dtype), to(0, site.dtype)
    loss, total = ops.sum(losses), ops.sum(weights)
    return to(div(loss, total) if reduction == MEAN_LOSS else loss, site.dtype), to(total, site.dtype)


@translates("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    site: Site, grad: X, scores: X, targets: X, weights: X, reduction: int, ignored: int, total: X
) -> X:
    counts, classes, weights = _nll_targets(scores, targets, weights, ignored)
    grad = div(wide(grad), wide(total)) if reduction == MEAN_LOSS else wide(grad)
    values = to(where(counts, mul(ops.neg(grad), weights), 0), site.dtype)
    zeros = full(scores.shape, 0, site.dtype)
    return _scatter(site, zeros, min(scores.ndim - 1, 1), classes, values.reshape(classes.shape))


def group_of_each_row(rows: int, ends: X) -> X:
    """Returns each row's group, given where each group ends. Rows after the last end get the number of groups."""
    return ops.sum(ge(with_axis(ops.arange(rows), 1), to(ends, I64)), 1)
