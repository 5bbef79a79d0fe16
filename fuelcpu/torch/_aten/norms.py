"""Softmax and the norms, with their gradients."""

import math
from functools import partial
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, F64, X, at_least_1d, expanded, moved, working
from fuelcpu._core.sizes import always_equal
from fuelcpu.torch._aten.arrays import to
from fuelcpu.torch._aten.pointwise import add, div, eq, mul, scaled, sub, where, wide
from fuelcpu.torch._aten.reductions import reduce
from fuelcpu.torch._aten.table import Site, expect, translates


def _on_last_axis(op: Any, axis: int, x: X, *others: X) -> X:
    rows = [moved(at_least_1d(each), axis, -1) for each in (x, *others)]
    return moved(op(*rows), -1, axis).reshape(x.shape)


def _softmax(op: Any, site: Site, x: X, axis: int, _: bool = False) -> X:
    x = to(x, site.dtype)
    is_outer = x.ndim > 1 and axis % x.ndim < x.ndim - 1 and not always_equal(x.strides[axis], x.itemsize)
    return op(x, axis) if is_outer else _on_last_axis(op, axis, x)


for _name in ("softmax", "log_softmax"):
    translates(f"_{_name}")(partial(_softmax, getattr(ops, _name)))
    translates(f"_{_name}_backward_data")(
        partial(
            lambda op, s, grad, y, axis, _: to(_on_last_axis(op, axis, y, grad), s.dtype),
            getattr(ops, f"{_name}_backward"),
        )
    )


@translates("_safe_softmax")
def _safe_softmax(site: Site, x: X, axis: int, dtype: Any) -> X:
    hidden = eq(reduce(ops.max, x := to(x, site.dtype), axis, nan="propagate"), -math.inf)
    return where(hidden, 0, _softmax(ops.softmax, site, x, axis))


def _as_rows(x: X, normalised: Any) -> X:
    return x if x is None or len(normalised) == 1 else x.reshape((*x.shape[: x.ndim - len(normalised)], -1))


def _cast_results(site: Site, *results: X) -> list[X]:
    """Casts each result that the graph reads to its expected dtype, and gives None for the others."""
    return [to(x, site.dtypes[at]) if at in site.used else None for at, x in enumerate(results)]


def _statistics(site: Site, x: X, axes: Any, eps: float, shape: Any) -> list[X]:
    """Returns the mean and the reciprocal standard deviation, which are a norm's second and third results."""
    if not site.used & {1, 2}:
        return [None, None]
    variance, mean = (reduce(op, wide(x), axes) for op in (ops.var, ops.mean))
    return [to(y.reshape(shape), site.dtypes[1]) for y in (mean, ops.rsqrt(add(variance, eps)))]


@translates("native_layer_norm")
def _layer_norm(site: Site, x: X, normalised: list[int], weight: X, bias: X, eps: float) -> list[X]:
    rows, weight, bias = (_as_rows(each, normalised) for each in (x, weight, bias))
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        rows = wide(rows)
    y = to(ops.layer_norm(rows, weight, bias, eps), site.dtype).reshape(x.shape)
    return [y, *_statistics(site, rows, -1, eps, rows.shape[:-1] + (1,) * len(normalised))]


@translates("fuelcpu::layer_norm_backward")
def _layer_norm_backward(site: Site, grad: X, x: X, normalised: list[int], weight: X, eps: float) -> list[X]:
    rows, grad, weight = (_as_rows(each, normalised) for each in (x, grad, weight))
    weighted = grad
    if weight is not None:
        # The product may overflow f16 where the result does not.
        dtype = F32 if grad.dtype == np.float16 else grad.dtype
        factors = dtype if weight.dtype == grad.dtype else weight.dtype
        weighted = to(mul(to(grad, factors), to(weight, factors)), dtype)
    of_x = ops.layer_norm_backward(to(rows, weighted.dtype), weighted, eps).reshape(x.shape)
    others = (y.reshape(normalised) for y in ops.layer_norm_backward_weights(rows, grad, eps))
    return _cast_results(site, of_x, *others)


def _by_channel(vector: X, x: X) -> X:
    return to(vector, working(x.dtype)).reshape((-1, *[1] * (x.ndim - 2)))


@translates("native_group_norm")
def _group_norm(site: Site, x: X, weight: X, bias: X, batch: int, _: int, __: int, groups: int, eps: float) -> list[X]:
    runs = x.reshape((batch, groups, -1)) if site.used & {1, 2} else None
    return [ops.group_norm(x, groups, weight, bias, eps), *_statistics(site, runs, -1, eps, (batch, groups))]


@translates("_native_batch_norm_legit_no_training", takes_empty=True)
def _batch_norm(site: Site, x: X, weight: X, bias: X, mean: X, variance: X, momentum: float, eps: float) -> list[X]:
    expect(x.size, "it is empty")
    nothing = expanded(to(0, site.dtypes[1]), (0,))
    return [ops.batch_norm(x, mean, variance, weight, bias, eps), nothing, nothing]


@translates("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def _batch_norm_training(site: Site, x: X, weight: X, bias: X, *rest: Any) -> list[X]:
    *running, training, momentum, eps = rest
    count = x.size // x.shape[1]
    expect(training and count > 1, "it has no batch to take statistics of")
    y, mean, variance = ops.batch_norm_training(x, weight, bias, eps)
    fresh = mean, mul(variance, to(div(to(count, F64), count - 1), variance.dtype))
    updated = [
        add(scaled(wide(old), 1 - momentum), mul(new, momentum)) for old, new in zip(running, fresh, strict=False)
    ]
    return _cast_results(site, y, mean, ops.rsqrt(add(variance, eps)), *updated)


@translates("native_batch_norm_backward", takes_empty=True)
def _batch_norm_backward(site: Site, grad: X, x: X, weight: X, *rest: Any) -> list[X]:
    running_mean, running_variance, mean, inverse_deviation, training, eps, _ = rest
    expect(x.size, "it is empty")
    if training:
        variance = ops.recip(ops.sqr(wide(inverse_deviation)))
        return _cast_results(site, *ops.batch_norm_backward(x, grad, wide(mean), variance, weight, 0.0))
    grad, axes = wide(grad), [0, *range(2, x.ndim)]
    scale = ops.rsqrt(add(_by_channel(running_variance, x), eps))
    of_weight = mul(grad, mul(sub(wide(x), _by_channel(running_mean, x)), scale))
    of_x = mul(grad, scale if weight is None else mul(scale, _by_channel(weight, x)))
    return _cast_results(site, of_x, reduce(ops.sum, of_weight, axes, False), reduce(ops.sum, grad, axes, False))


@translates("_weight_norm_interface")
def _weight_norm(site: Site, direction: X, length: X, axis: int) -> list[X]:
    others = [each for each in range(direction.ndim) if each != axis]
    squares = ops.sqr(direction := wide(direction))
    norm = ops.sqrt(reduce(ops.sum, squares, others) if others else squares)
    return _cast_results(site, mul(direction, div(wide(length), norm)), norm)
