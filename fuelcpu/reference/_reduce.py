"""Reductions."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, is_integral, op, plain, running_sums, total, wide

Axes = int | tuple[int, ...] | None


@op
def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    if is_integral(x):
        return plain(x).sum(axis, keepdims=keepdims)
    return total(wide(x), axis, keepdims)


def _count(x: Any, axis: Axes, keepdims: bool) -> Any:
    return np.ones_like(wide(x)).sum(axis, keepdims=keepdims)


@op
def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    count = _count(x, axis, keepdims)
    usual = sum(wide(x), axis, keepdims) / count
    return np.where(np.isfinite(usual), usual, sum(wide(x) * 2.0**-64, axis, keepdims) / count * 2.0**64)


@op
def var(x: Any, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Any:
    distances = wide(x) - mean(x, axis, True)
    squares = sum((distances - mean(distances, axis, True)) ** 2, axis, keepdims)
    return squares / np.maximum(_count(x, axis, keepdims) - correction, 0)


@op
def std(x: Any, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Any:
    return np.sqrt(var(x, axis, keepdims, correction))


@op
def max(x: Any, axis: Axes = None, keepdims: bool = False, nan: str = "skip") -> Any:
    if is_integral(x):
        return plain(x).max(axis, keepdims=keepdims, initial=np.iinfo(plain(x).dtype).min)
    x = np.where(np.isnan(wide(x)) & (nan == "skip"), -np.inf, wide(x))
    return x.max(axis, keepdims=keepdims, initial=-np.inf)


@op
def min(x: Any, axis: Axes = None, keepdims: bool = False, nan: str = "skip") -> Any:
    return ~max(~plain(x), axis, keepdims) if is_integral(x) else -max(-wide(x), axis, keepdims, nan)


@op
def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    return wide(x).any(axis, keepdims=keepdims)


@op
def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    return wide(x).all(axis, keepdims=keepdims)


def _axes_to(x: Any, shape: Any) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate((1,) * (wide(x).ndim - len(shape)) + tuple(shape)) if size == 1)


@op
def sum_to(x: Any, shape: Any) -> Any:
    return sum(wide(x), _axes_to(x, shape)).reshape(shape)


@op
def max_to(x: Any, shape: Any) -> Any:
    return max(wide(x), _axes_to(x, shape)).reshape(shape)


@op
def max_to_backward(x: Any, grad: Any) -> Any:
    grad = wide(grad)
    ties = wide(x) == max_to(x, grad.shape)
    return np.where(ties, grad / sum_to(ties, grad.shape), 0.0)


@op
def cumsum(x: Any, axis: int = -1) -> Any:
    if is_integral(x):
        return plain(x).cumsum(axis)
    return running_sums(wide(x), axis)


def _first_maximum(x: Array, axis: int, nan: str) -> Any:
    if nan == "skip":
        x = x == np.fmax.reduce(x, axis, keepdims=True)
    return np.argmax(x, axis).astype(np.uint32)


@op
def argmax(x: Any, axis: int = -1, nan: str = "skip") -> Any:
    return _first_maximum(plain(x) if is_integral(x) else wide(x), axis, nan)


@op
def argmin(x: Any, axis: int = -1, nan: str = "skip") -> Any:
    return _first_maximum(~plain(x) if is_integral(x) else -wide(x), axis, nan)
