"""Ops along the last axis."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, plain, scalar, wide


def _mean(x: Array) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]


def _below_maximum(x: Any) -> Any:
    return wide(x) - wide(x).max(-1, keepdims=True, initial=-np.inf)


def _inverse_rms(x: Array, eps: Array) -> Any:
    return 1 / np.sqrt(_mean(x * x) + eps)


def _weighted(y: Array, weight: Any, bias: Any = None) -> Array:
    y = y if weight is None else y * wide(weight)
    return y if bias is None else y + wide(bias)


@op
def softmax(x: Any) -> Any:
    exponentials = np.exp(_below_maximum(x))
    return exponentials / exponentials.sum(-1, keepdims=True)


@op
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    return _weighted(wide(x) * _inverse_rms(wide(x), scalar(eps, x)), weight)


@op
def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False, positions: Any = None) -> Any:
    x, cos, sin = wide(x), wide(cos), wide(sin)
    if positions is not None:
        cos, sin = cos[plain(positions)], sin[plain(positions)]
    half = x.shape[-1] // 2
    low, high = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    turned = np.empty_like(x)
    turned[..., low], turned[..., high] = -x[..., high], x[..., low]
    return x * cos + turned * sin
