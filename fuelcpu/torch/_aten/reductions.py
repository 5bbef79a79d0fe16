"""Reductions, and ops that rank or count."""

import math
from functools import partial
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import (
    BOOL,
    F32,
    F64,
    I64,
    X,
    at_least_1d,
    is_float,
    moved,
    with_axis,
    without_axes,
    working,
)
from fuelcpu._core.dtypes import Dtype
from fuelcpu.torch._aten.arrays import full, to
from fuelcpu.torch._aten.pointwise import both, div, eq, ge, le, mul, sub, where
from fuelcpu.torch._aten.table import Site, expect, translates


def _axes(x: X, given: Any) -> list[int]:
    """Normalises a reduction's axes. In PyTorch, no axes means all, and a scalar may be reduced along axis 0."""
    listed = [given] if isinstance(given, int) else given or range(x.ndim)
    return [axis % x.ndim for axis in listed] if x.shape else []


def reduce(op: Any, x: X, given: Any = None, keep: bool = True, **options: Any) -> X:
    return op(x, tuple(sorted(axes)), keep, **options) if (axes := _axes(x, given)) else x


def _terms(x: X, dtype: Dtype) -> X:
    """Converts the terms of a sum to `dtype`, unless both are integers.

    Our integer sums have 64 bits, so casting the sum wraps just as casting the terms would.
    """
    return x if dtype.kind in "iu" and not is_float(x.dtype) else to(x, dtype)


@translates("sum.,dim_IntList")
def _sum(site: Site, x: X, axes: Any = None, keep: bool = False) -> X:
    return to(reduce(ops.sum, _terms(x, site.dtype), axes, keep), site.dtype)


@translates("mean.,dim")
def _mean(site: Site, x: X, axes: Any = None, keep: bool = False) -> X:
    """The terms are not rounded to the result's type, even if that is a narrow float."""
    return to(reduce(ops.mean, x if x.dtype == site.dtype else to(x, working(site.dtype)), axes, keep), site.dtype)


def _logic(op: Any, site: Site, x: X, axes: Any = None, keep: bool = False) -> X:
    flags = to(x, BOOL)
    return to(flags if isinstance(axes, list) and not axes else reduce(op, flags, axes, keep), site.dtype)


def _extreme(largest: bool, site: Site, x: X, axes: Any = None, keep: bool = False) -> X:
    if x.dtype == BOOL:
        return reduce(ops.any if largest else ops.all, x, axes, keep)
    return reduce(ops.max if largest else ops.min, x, axes, keep, nan="propagate")


def _arg_extreme(largest: bool, site: Site, x: X, axis: int | None, keep: bool) -> X:
    find = ops.argmax if largest else ops.argmin
    if axis is None or not x.shape:
        return (to(find(x.reshape(-1), 0, "propagate"), I64)).reshape((1,) * x.ndim * keep)
    places = to(find(x, axis, "propagate"), I64)
    return with_axis(places, axis) if keep else places


def _extreme_and_index(largest: bool, site: Site, x: X, axis: int, keep: bool) -> tuple[X, X]:
    return _extreme(largest, site, x, axis, keep), _arg_extreme(largest, site, x, axis, keep)


for _name in ("any", "all"):
    translates(f"{_name}.,dim,dims")(partial(_logic, getattr(ops, _name)))
for _name in ("max", "min"):
    translates(f"{_name} a{_name}")(partial(_extreme, _name == "max"))
    translates(f"arg{_name}")(partial(_arg_extreme, _name == "max"))
    translates(f"{_name}.dim")(partial(_extreme_and_index, _name == "max"))


def _variance_or_std(
    op: Any, with_mean: bool, site: Site, x: X, axes: Any, correction: Any = 1, keepdim: bool = False
) -> X:
    correction = 1 if correction is None else correction
    spread = reduce(op, x, axes, keepdim, correction=correction) if x.shape else op(x, correction=correction)
    return (spread, reduce(ops.mean, x, axes, keepdim)) if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    translates(f"{_name}.correction")(partial(_variance_or_std, getattr(ops, _name[:3]), "mean" in _name))


@translates("linalg_vector_norm")
def vector_norm(site: Site, x: X, order: float, axes: Any, keep: bool) -> X:
    expect(order in (1, 2, math.inf, -math.inf), "its order is not 1, 2 or infinite")
    x = to(x, working(site.dtype))
    if order == 2:
        return to(ops.sqrt(reduce(ops.sum, ops.sqr(x), axes, keep)), site.dtype)
    sizes = ops.abs(x)
    return to(
        reduce(ops.sum, sizes, axes, keep) if order == 1 else _extreme(order > 0, site, sizes, axes, keep), site.dtype
    )


@translates("logsumexp")
def _log_sum_exp(site: Site, x: X, axes: Any, keep: bool) -> X:
    top = _extreme(True, site, x := to(x, working(site.dtype)), axes, True)
    shift = where(eq(ops.abs(top), math.inf), 0, top)
    result = ops.add(ops.log(reduce(ops.sum, ops.exp(sub(x, shift)), axes)), shift)
    return to(result if keep else without_axes(result, _axes(x, axes)), site.dtype)


@translates("cumsum")
def _cumsum(site: Site, x: X, axis: int) -> X:
    return (to(ops.cumsum(at_least_1d(_terms(x, site.dtype)), axis), site.dtype)).reshape(x.shape)


def _top_indices(keys: X, count: int, largest: bool) -> X:
    """Returns the indices of the top `count` keys on the last axis. Ties keep their order, and NaN is greatest."""
    if keys.dtype == I64:
        return ops.top_k(keys if largest else ops.sub(-1, keys), count)[1]
    keys = keys if is_float(keys.dtype) else to(keys, F64)
    return ops.top_k(keys, count, "propagate")[1] if largest else ops.top_k(ops.neg(keys), count)[1]


@translates("topk")
def _top(site: Site, x: X, count: int, axis: int, largest: bool, ordered: bool = True) -> tuple[X, ...]:
    expect(x.shape, "it has no axes")
    places = _top_indices(rows := moved(x, axis, -1), count, largest)
    return moved(ops.gather(rows, places, -1), -1, axis), moved(to(places, I64), -1, axis)


@translates("sort.,stable")
def _sort(site: Site, x: X, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[X, ...]:
    return _top(site, x, at_least_1d(x).shape[dim], dim, descending)


@translates("histc")
def _histogram(site: Site, x: X, bins: int, low: float, high: float) -> X:
    expect(low < high and x.dtype in (F32, F64), "its range comes from the data, or it is on narrow floats")
    x = x.reshape(-1)
    counted = both(ge(x, low), le(x, high))
    places = ops.clamp(to(div(mul(sub(x, low), bins), high - low), I64), 0, bins - 1)
    return to(ops.index_add(full((bins,), 0, F64), places, to(counted, F64), 0), site.dtype)
