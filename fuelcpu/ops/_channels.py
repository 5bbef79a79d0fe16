"""Norms over the channels of `[n, c, ...]`, and the gradients of norms' weights."""

from __future__ import annotations

import math
from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.geometry import Fields
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, run, run_for_all
from fuelcpu.ops._samples import LONG_ROWS, Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out

_op = family("channels")

_IMAGES = "b:batch=8 c:channels=64 yx:side=56"


def _fields(x: Spec, eps: Any, *weights: Spec | None) -> Fields:
    x.expect_rank(2, or_more=True)
    sizes = {"outer": x.shape[0], "channels": x.shape[1], "inner": math.prod(x.shape[2:])}
    return {
        "dtype": x.tag(),
        "weight_dtype": x.vectors_tag(x.shape[1], *weights),
        "eps": scalars.real("eps", eps),
        **sizes,
    }


@Planner("x mean var weight? bias?")
def _batch_norm(x: Spec, mean: Spec, var: Spec, weight: Spec | None, bias: Spec | None, eps: Any) -> Call:
    fields = _fields(x, eps, weight, bias) | {"statistics_dtype": x.vectors_tag(x.shape[1], mean, var)}
    return Call(routines.BATCH_NORM, fields, x.shape, x.dtype)


@_op(Sample(_IMAGES, "inference"), axes="bcyx c c:+ c c")
def batch_norm(
    x: Operand,
    mean: Operand,
    var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    out: Out = None,
) -> Array:
    """(x - mean) / sqrt(var + eps) * weight + bias, for x `[n, c, ...]`. The other operands are `[c]`."""
    return run(_batch_norm, (eps,), out, x, mean, var, weight, bias)


@Planner("x weight? bias?")
def _group_norm(x: Spec, weight: Spec | None, bias: Spec | None, groups: Any, eps: Any) -> Call:
    fields = _fields(x, eps, weight, bias) | {"groups": scalars.integer("groups", groups, 1)}
    return Call(routines.GROUP_NORM, fields, x.shape, x.dtype)


@_op(Sample("b:batch=2 g:groups=32 c=10*g yx:side=64", axes="bcyx", groups=lambda new, n: max(n.g, 1)), axes="bcyx")
def group_norm(
    x: Operand,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    out: Out = None,
) -> Array:
    """Normalises x `[n, c, ...]` within each example and each of `groups` groups of consecutive channels.

    `weight` and `bias` are `[c]`.
    """
    return run(_group_norm, (groups, eps), out, x, weight, bias)


@Planner("x weight? bias?")
def _training(x: Spec, weight: Spec | None, bias: Spec | None, eps: Any) -> Call:
    fields = _fields(x, eps, weight, bias)
    return Call(routines.BATCH_NORM_TRAINING, fields, x.shape, x.dtype, extras=[(x.shape[1:2], x.working_dtype())] * 2)


@_op(Sample(_IMAGES), axes="bcyx c c")
def batch_norm_training(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> tuple[Array, ...]:
    """Applies `batch_norm` with the batch's own statistics, and returns `(y, mean, var)`.

    `var` is the population variance. It and `mean` are in the working type.
    """
    return run_for_all(_training, (eps,), x, weight, bias)


@Planner("x grad mean var weight?")
def _backward(x: Spec, grad: Spec, mean: Spec, var: Spec, weight: Spec | None, eps: Any) -> Call:
    fields = _fields(x, eps, weight) | {"statistics_dtype": x.vectors_tag(x.shape[1], mean, var)}
    grad.expect_like(x)
    return Call(routines.BATCH_NORM_BACKWARD, fields, x.shape, x.dtype, extras=[(x.shape[1:2], x.working_dtype())] * 2)


@_op(Sample(_IMAGES, "direct"), axes="bcyx bcyx c c:+ c")
def batch_norm_backward(
    x: Operand, grad: Operand, mean: Operand, var: Operand, weight: Operand | None = None, eps: float = 1e-5
) -> tuple[Array, ...]:
    """Returns the gradients `(dx, dweight, dbias)` of `batch_norm_training`, the last two in the working type."""
    return run_for_all(_backward, (eps,), x, grad, mean, var, weight)


@Planner("x grad")
def _weights_backward(x: Spec, grad: Spec, centred: bool, eps: Any) -> Call:
    fields = x.rows() | {"centred": centred, "eps": scalars.real("eps", eps)}
    grad.expect_like(x)
    result = x.shape[-1:], x.working_dtype()
    return Call(routines.NORM_WEIGHTS_BACKWARD, fields, *result, extras=[result] * centred)


@_op(Sample(LONG_ROWS), axes="mn mn", key="norm_weights_backward")
def layer_norm_backward_weights(x: Operand, grad: Operand, eps: float = 1e-5) -> tuple[Array, ...]:
    """The gradients of `layer_norm` for its weight and its bias, summed over the rows, in the working type."""
    return run_for_all(_weights_backward, (True, eps), x, grad)


@_op(Sample(LONG_ROWS), axes="mn mn", key="norm_weights_backward")
def rms_norm_backward_weight(x: Operand, grad: Operand, eps: float = 1e-6, *, out: Out = None) -> Array:
    """The gradient of `rms_norm` for its weight, summed over the rows, in the working type."""
    return run(_weights_backward, (False, eps), out, x, grad)
