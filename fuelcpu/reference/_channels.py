"""Norms over channels, and the gradients of norms' weights."""

import math
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, op_with_several_results, total, wide


def _per_channel(x: Array, vector: Any, default: float = 0) -> Any:
    """Reshapes a per-channel vector to broadcast against x. Returns `default` if there is no vector."""
    return default if vector is None else wide(vector).reshape(x.shape[1:2] + (1,) * (x.ndim - 2))


def _channel_sums(x: Array) -> Array:
    """Sums over every axis but the channels."""
    return total(x, (0, *range(2, x.ndim)))


def _count(x: Array) -> int:
    return len(x) * math.prod(x.shape[2:])


def _normal_rows(x: Array, eps: float, centred: bool = True) -> Array:
    x = x - centred * x.sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


@op
def batch_norm(x: Any, mean: Any, var: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    return (x - _per_channel(x, mean)) / np.sqrt(_per_channel(x, var) + eps) * _per_channel(
        x, weight, 1
    ) + _per_channel(x, bias)


@op
def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    normal = _normal_rows(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), eps).reshape(x.shape)
    return normal * _per_channel(x, weight, 1) + _per_channel(x, bias)


@op_with_several_results
def batch_norm_training(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    mean = _channel_sums(x) / _count(x)
    var = _channel_sums((x - _per_channel(x, mean)) ** 2) / _count(x)
    return batch_norm(x, mean, var, weight, bias, eps), mean, var


@op_with_several_results
def batch_norm_backward(x: Any, grad: Any, mean: Any, var: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    normal, grad = batch_norm(x, mean, var, eps=eps), wide(grad)
    for_weight, for_bias = _channel_sums(grad * normal), _channel_sums(grad)
    rest = grad - (_per_channel(grad, for_bias) + normal * _per_channel(grad, for_weight)) / _count(grad)
    return rest * _per_channel(grad, weight, 1) / np.sqrt(_per_channel(grad, var) + eps), for_weight, for_bias


def _over_rows(x: Array) -> Array:
    return total(x, range(x.ndim - 1))


@op_with_several_results
def layer_norm_backward_weights(x: Any, grad: Any, eps: float = 1e-5) -> Any:
    return _over_rows(_normal_rows(wide(x), eps) * wide(grad)), _over_rows(wide(grad))


@op
def rms_norm_backward_weight(x: Any, grad: Any, eps: float = 1e-6) -> Any:
    return _over_rows(_normal_rows(wide(x), eps, centred=False) * wide(grad))
