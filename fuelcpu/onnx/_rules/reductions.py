"""Reductions, running totals, rankings and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, F64, I64, X, is_float, moved, sliced, with_axis, without_axes
from fuelcpu.onnx._known import are_known_integers, items_of, known
from fuelcpu.onnx._rules.arithmetic import divided
from fuelcpu.onnx._rules.common import axes_of, axis_of, full, positions, to, widened
from fuelcpu.onnx._rules.table import Number, Numbers, Raw, Site, translates

Axes = tuple[int, ...]
Reducer = Callable[[X, Axes], X]
"""A reduction that keeps the reduced axes with size 1, and may return a wider type."""


def _floats(x: X) -> X:
    return widened(x) if is_float(x.dtype) else to(x, F64)


def _sum(x: X, axes: Axes) -> X:
    return ops.sum(x, axes, True) if axes else x


def _mean(x: X, axes: Axes) -> X:
    count = math.prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return ops.mean(x, axes, True) if count else ops.mul(_sum(x, axes), math.nan)
    return divided(total := _sum(x, axes), to(count, total.dtype))


def _extreme(kernel: Callable[..., X], of_flags: Callable[..., X]) -> Reducer:
    return lambda x, axes: of_flags(x, axes, True) if x.dtype == BOOL else kernel(x, axes, True, "propagate")


def _product(x: X, axes: Axes) -> X:
    """Multiplies the two halves of each axis until one element is left. So each length needs a plan of its own."""
    x = widened(x)
    for axis in axes:
        if not x.shape[axis]:
            x = full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1, x.dtype)
        while (size := int(x.shape[axis])) > 1:
            halves = ops.mul(sliced(x, axis, 0, size // 2), sliced(x, axis, size // 2, size // 2 * 2))
            x = ops.concat([halves, sliced(x, axis, size - 1, size)], axis) if size % 2 else halves
    return x


def _log_sum_exp(x: X, axes: Axes) -> X:
    top = ops.max(x := _floats(x), axes, True)
    top = ops.where(ops.eq(ops.abs(top), math.inf), 0.0, top)
    return ops.add(ops.log(_sum(ops.exp(ops.sub(x, top)), axes)), top)


def _reduction(name: str, reducer: Reducer, on_numbers: Any = None) -> None:
    @translates(name)
    def rule(site: Site, x: Raw, axes: Numbers = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = (*axes_of(axes or (() if noop_with_empty_axes else range(x.ndim)), x.ndim),)
        if on_numbers and x.size and x.dtype == I64 and are_known_integers([x]) and len(chosen) == 1:
            total = on_numbers.reduce(items_of(x), chosen[0], keepdims=True)
            if abs(np.asarray(total).max()) < 2**63:
                return known(total if keepdims else total.squeeze(chosen), I64)
        made = to(reducer(site.as_value(x), chosen), x.dtype)
        return made if keepdims else without_axes(made, chosen)


_reduction("ReduceSum", _sum, np.add)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", _extreme(ops.max, ops.any), np.maximum)
_reduction("ReduceMin", _extreme(ops.min, ops.all), np.minimum)
_reduction("ReduceProd", _product, np.multiply)
_reduction("ReduceL1", lambda x, axes: _sum(ops.abs(x), axes))
_reduction("ReduceL2", lambda x, axes: ops.sqrt(_sum(ops.sqr(_floats(x)), axes)))
_reduction("ReduceSumSquare", lambda x, axes: _sum(ops.mul(wide := widened(x), wide), axes))
_reduction("ReduceLogSum", lambda x, axes: ops.log(_sum(_floats(x), axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _reversed(x: X, axis: int) -> X:
    return sliced(x, axis, None, None, -1)


@translates("ArgMax ArgMin")
def _arg_extreme(site: Site, x: X, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> X:
    find, axis = ops.argmax if site.node.op == "ArgMax" else ops.argmin, axis_of(axis, x.ndim)
    places = to(find(_reversed(x, axis) if select_last_index else x, axis, "propagate"), I64)
    places = ops.sub(to(x.shape[axis] - 1, I64), places) if select_last_index else places
    return with_axis(places, axis) if keepdims else places


def _shifted(x: X, axis: int, count: int, fill: int) -> X:
    kept = sliced(x, axis, 0, x.shape[axis] - count)
    return ops.pad(kept, [(count * (at == axis), 0) for at in range(x.ndim)], value=fill)


@translates("CumSum CumProd")
def _cumulative(site: Site, x: X, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> X:
    axis, dtype, multiplies = axis_of(axis, x.ndim), x.dtype, site.node.op == "CumProd"
    x = _reversed(x, axis) if reverse else x
    x = _shifted(x, axis, 1, int(multiplies)) if exclusive and x.size else x
    if multiplies:
        x = widened(x)
        for doubling in range(max(int(x.shape[axis]) - 1, 0).bit_length()):
            x = ops.mul(x, _shifted(x, axis, 1 << doubling, 1))
    x = to(x if multiplies else ops.cumsum(x, axis), dtype)
    return _reversed(x, axis) if reverse else x


def _top_indices(keys: X, k: Any, largest: int) -> X:
    """Returns the indices of the k largest or smallest keys along the last axis. NaN counts as the greatest."""
    return ops.top_k(keys, k, "propagate")[1] if largest else ops.top_k(ops.neg(keys), k)[1]


@translates("TopK")
def _top_k(site: Site, x: X, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[X, X]:
    rows = moved(x, axis := axis_of(axis, x.ndim), -1)
    if is_float(x.dtype) or x.itemsize < 8:
        places = _top_indices(rows if is_float(x.dtype) else to(rows, F64), k, largest)
    else:
        # No float holds 64 bits. Ties keep their order, so the low halves are ranked first.
        order = _top_indices(to(ops.bitwise_and(rows, 2**32 - 1), F64), rows.shape[-1], largest)
        high = to(ops.bitwise_right_shift(ops.gather(rows, order, -1), 32), F64)
        places = ops.gather(order, _top_indices(high, k, largest), -1)
    return moved(ops.gather(rows, places, -1), -1, axis), moved(to(places, I64), -1, axis)


def _hardmax(x: X, axis: int) -> X:
    best = with_axis(to(ops.argmax(x, axis), I64), axis)
    return to(ops.eq(best, positions(x.shape[axis], axis, x.ndim)), x.dtype)


def softmax_like(kernel: Any, x: X, axis: int | None, opset: int) -> X:
    """Applies Softmax, LogSoftmax or Hardmax. Before opset 13, these flatten the axis with all that follow it."""
    flattens = opset < 13
    axis = axis_of((1 if flattens else -1) if axis is None else axis, x.ndim)
    if flattens and axis < x.ndim - 1:
        return kernel(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:]))), axis).reshape(x.shape)
    return kernel(x, axis)


@translates("Softmax LogSoftmax Hardmax")
def _softmax(site: Site, x: X, *, axis: int | None = None) -> X:
    kernels: dict[str, Any] = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax}
    return softmax_like(kernels[site.node.op], x, axis, site.node.opset)
