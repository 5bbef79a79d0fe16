"""Ops along the last axis."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, plain, scalar, total, wide


def _mean(x: Array) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]


def _below_maximum(x: Any, axis: int) -> Any:
    return wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)


def _inverse_rms(x: Array, eps: Array) -> Any:
    return 1 / np.sqrt(_mean(x * x) + eps)


def _weighted(y: Array, weight: Any, bias: Any = None) -> Array:
    y = y if weight is None else y * wide(weight)
    return y if bias is None else y + wide(bias)


@op
def softmax(x: Any, axis: int = -1) -> Any:
    exponentials = np.exp(_below_maximum(x, axis))
    return exponentials / total(exponentials, axis, keepdims=True)


@op
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    return _weighted(wide(x) * _inverse_rms(wide(x), scalar(eps, x)), weight)


@op
def log_softmax(x: Any, axis: int = -1) -> Any:
    return _below_maximum(x, axis) - np.log(total(np.exp(_below_maximum(x, axis)), axis, keepdims=True))


@op
def softmax_backward(y: Any, grad: Any) -> Any:
    y, grad = wide(y), wide(grad)
    return y * (grad - (y * grad).sum(-1, keepdims=True))


@op
def log_softmax_backward(y: Any, grad: Any) -> Any:
    return wide(grad) - np.exp(wide(y)) * wide(grad).sum(-1, keepdims=True)


def _one_hot(logits: Any, targets: Any, reduction: str, ignore_index: int) -> tuple[Array, Array, float]:
    """Returns the targets as a mask of the logits' shape, the rows that are not ignored, and the reduction's factor."""
    targets = plain(targets).astype(np.int64)[..., None]
    counted = targets != ignore_index
    factor = 1 / max(int(counted.sum()), 1) if reduction == "mean" else 1.0
    return counted & (targets == np.arange(wide(logits).shape[-1])), counted, factor


@op
def cross_entropy(logits: Any, targets: Any, reduction: str = "mean", ignore_index: int = -100) -> Any:
    hot, _, factor = _one_hot(logits, targets, reduction, ignore_index)
    losses = np.where(hot, -log_softmax(logits), 0).sum(-1)
    return losses if reduction == "none" else losses.sum() * factor


@op
def cross_entropy_backward(logits: Any, targets: Any, reduction: str = "mean", ignore_index: int = -100) -> Any:
    hot, counted, factor = _one_hot(logits, targets, reduction, ignore_index)
    return np.where(counted, (softmax(logits) - hot) * factor, 0)


def _centred(x: Any) -> Any:
    return wide(x) - _mean(wide(x))


@op
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _weighted(rms_norm(_centred(x), eps=float(scalar(eps, x))), weight, bias)


@op
def add_layer_norm(x: Any, residual: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return layer_norm(wide(x) + wide(residual), weight, bias, float(scalar(eps, x)))


@op
def rms_norm_backward(x: Any, grad: Any, eps: float = 1e-6) -> Any:
    scale = _inverse_rms(wide(x), scalar(eps, x))
    return scale * (wide(grad) - wide(x) * scale**2 * _mean(wide(grad) * wide(x)))


@op
def layer_norm_backward(x: Any, grad: Any, eps: float = 1e-5) -> Any:
    return rms_norm_backward(_centred(x), _centred(grad), float(scalar(eps, x)))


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


@op
def hadamard(x: Any, scale: Any = None, size: int = 64) -> Any:
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    runs = _weighted(wide(x), scale).reshape(-1, 1, size)
    return ((runs * signs).sum(-1) / np.sqrt(size)).reshape(np.shape(x))
