"""Norms over channels, and the gradients of norms' weights."""

import math
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, op_with_several_results, total, wide


def _along(x: Array, vector: Any, usual: float = 0) -> Any:
    return usual if vector is None else wide(vector).reshape(x.shape[1:2] + (1,) * (x.ndim - 2))


def _totals(x: Array) -> Array:
    """For each channel."""
    return total(x, (0, *range(2, x.ndim)))


def _count(x: Array) -> int:
    return len(x) * math.prod(x.shape[2:])


def _normal_rows(x: Array, eps: float, centred: bool = True) -> Array:
    x = x - centred * x.sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


@op
def batch_norm(x: Any, mean: Any, var: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    return (x - _along(x, mean)) / np.sqrt(_along(x, var) + eps) * _along(x, weight, 1) + _along(x, bias)


@op
def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    normal = _normal_rows(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), eps).reshape(x.shape)
    return normal * _along(x, weight, 1) + _along(x, bias)


@op_with_several_results
def batch_norm_training(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = wide(x)
    mean = _totals(x) / _count(x)
    var = _totals((x - _along(x, mean)) ** 2) / _count(x)
    return batch_norm(x, mean, var, weight, bias, eps), mean, var


@op_with_several_results
def batch_norm_backward(x: Any, grad: Any, mean: Any, var: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    normal, grad = batch_norm(x, mean, var, eps=eps), wide(grad)
    for_weight, for_bias = _totals(grad * normal), _totals(grad)
    rest = grad - (_along(grad, for_bias) + normal * _along(grad, for_weight)) / _count(grad)
    return rest * _along(grad, weight, 1) / np.sqrt(_along(grad, var) + eps), for_weight, for_bias


def _over_rows(x: Array) -> Array:
    return total(x, range(x.ndim - 1))


@op_with_several_results
def layer_norm_backward_weights(x: Any, grad: Any, eps: float = 1e-5) -> Any:
    return _over_rows(_normal_rows(wide(x), eps) * wide(grad)), _over_rows(wide(grad))


@op
def rms_norm_backward_weight(x: Any, grad: Any, eps: float = 1e-6) -> Any:
    return _over_rows(_normal_rows(wide(x), eps, centred=False) * wide(grad))
