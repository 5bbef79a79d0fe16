"""Ops along the last axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.geometry import around_axis, ranked
from fuelcpu._core.sizes import sample_of
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, contiguous_copy, run
from fuelcpu.ops._samples import LOGITS, LONG_ROWS, MATRIX, Sample
from fuelcpu.ops._spec import Spec, vector_tag
from fuelcpu.ops._types import Indices, Operand, Out

_op = family("rows")

_FEWEST_COLUMNS = 8


@Planner("x")
def _softmax(x: Spec, log: bool) -> Call:
    return Call(routines.SOFTMAX, {**x.rows(), "log": log}, x.shape, x.dtype)


@Planner("x")
def _column_softmax(x: Spec, axis: int, log: bool) -> Call:
    return Call(routines.COLUMN_SOFTMAX, {"dtype": x.tag(), "log": log, **around_axis(x.shape, axis)}, x.shape, x.dtype)


def _softmax_along(x: Any, axis: Any, log: bool, out: Any) -> Array:
    if type(axis) is not int or axis != -1:
        x = as_operand("x", x)
        if (axis := Spec("x", x.shape, x.dtype).axis(axis)) < x.ndim - 1:
            if sample_of(math.prod(x.shape[axis + 1 :])) >= _FEWEST_COLUMNS:
                return run(_column_softmax, (axis, log), out, x)
            return contiguous_copy(run(_softmax, (log,), None, x.swapaxes(axis, -1)).swapaxes(axis, -1), out)
    return run(_softmax, (log,), out, x)


@_op(key="softmax_last_dim")
def softmax(x: Operand, axis: int = -1, *, out: Out = None) -> Array:
    """exp(x) / sum(exp(x)) along `axis`. A row that is all -inf, or holds NaN or +inf, gives NaN."""
    return _softmax_along(x, axis, False, out)


@_op(key="log_softmax_last_dim")
def log_softmax(x: Operand, axis: int = -1, *, out: Out = None) -> Array:
    """x - log(sum(exp(x))) along `axis`."""
    return _softmax_along(x, axis, True, out)


@Planner("y grad")
def _softmax_backward(y: Spec, grad: Spec, log: bool) -> Call:
    grad.expect_like(y)
    return Call(routines.SOFTMAX_BACKWARD, {**y.rows(), "log": log}, y.shape, y.dtype)


@_op(key="softmax_last_dim_backward")
def softmax_backward(y: Operand, grad: Operand, *, out: Out = None) -> Array:
    """The gradient of `softmax`, from its output y."""
    return run(_softmax_backward, (False,), out, y, grad)


@_op(key="log_softmax_last_dim_backward")
def log_softmax_backward(y: Operand, grad: Operand, *, out: Out = None) -> Array:
    """The gradient of `log_softmax`, from its output y."""
    return run(_softmax_backward, (True,), out, y, grad)


@Planner("logits targets")
def _cross_entropy(logits: Spec, targets: Spec, backward: bool, reduction: Any, ignore_index: Any) -> Call:
    fields = logits.rows()
    targets.expect_shape(logits.shape[:-1])
    fields["index_dtype"] = targets.index_tag()
    fields["reduction"] = "loss_" + scalars.one_of("reduction", reduction, ("mean", "sum", "none"))
    fields["ignore_index"] = scalars.integer("ignore_index", ignore_index)
    if backward:
        return Call(routines.CROSS_ENTROPY_BACKWARD, fields, logits.shape, logits.dtype)
    return Call(routines.CROSS_ENTROPY, fields, targets.shape if reduction == "none" else (), np.dtype(np.float32))


@_op(Sample(LOGITS), axes="mn m:n", key="fused_softmax_cross_entropy")
def cross_entropy(
    logits: Operand, targets: Indices, reduction: str = "mean", ignore_index: int = -100, *, out: Out = None
) -> Array:
    """The loss -log_softmax(logits)[target], in f32, for logits `[..., vocab]`.

    `reduction` is "mean", "sum" or "none". A row whose target is `ignore_index` is not read, and has a loss of 0. A
    mean over no rows is 0.
    """
    return run(_cross_entropy, (False, reduction, ignore_index), out, logits, targets)


@_op(Sample(LOGITS), axes="mn m:n", key="fused_softmax_cross_entropy_backward")
def cross_entropy_backward(
    logits: Operand, targets: Indices, reduction: str = "mean", ignore_index: int = -100, *, out: Out = None
) -> Array:
    """The gradient of `cross_entropy` for the logits. With "none", it is the gradient of the losses' sum."""
    return run(_cross_entropy, (True, reduction, ignore_index), out, logits, targets)


@Planner("x residual? weight? bias?")
def _norm(x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, centred: bool, eps: Any) -> Call:
    fields = {**x.rows(), "centred": centred}
    if residual:
        residual.expect_like(x)
    fields["weight_dtype"] = vector_tag(weight, x.tag(), x.shape[-1])
    fields["bias_dtype"] = vector_tag(bias, x.tag(), x.shape[-1])
    return Call(routines.NORM, {**fields, "eps": scalars.real("eps", eps)}, x.shape, x.dtype)


@_op(Sample(MATRIX, axes="*n", keys="rms_norm_last_dim"), Sample(LONG_ROWS, "weighted"), axes="*n n")
def rms_norm(x: Operand, weight: Operand | None = None, eps: float = 1e-6, *, out: Out = None) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis. With f32 x, the weight may be a narrower float."""
    return run(_norm, (False, eps), out, x, None, weight, None)


@_op(Sample(MATRIX, axes="*n", keys="layer_norm_last_dim"), Sample(LONG_ROWS, "weighted"), axes="*n n n")
def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5, *, out: Out = None
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis.

    If x is f32, `weight` and `bias` may be narrower floats.
    """
    return run(_norm, (True, eps), out, x, None, weight, bias)


@_op(Sample(LONG_ROWS), axes="*n *n n n")
def add_layer_norm(
    x: Operand,
    residual: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    out: Out = None,
) -> Array:
    """layer_norm(x + residual), with no rounding to a narrow type in between."""
    return run(_norm, (True, eps), out, x, as_operand("residual", residual), weight, bias)


@Planner("x grad")
def _norm_backward(x: Spec, grad: Spec, centred: bool, eps: Any) -> Call:
    grad.expect_like(x)
    fields = {**x.rows(), "centred": centred, "eps": scalars.real("eps", eps)}
    return Call(routines.NORM_BACKWARD, fields, x.shape, x.dtype)


@_op(key="rms_norm_last_dim_backward")
def rms_norm_backward(x: Operand, grad: Operand, eps: float = 1e-6, *, out: Out = None) -> Array:
    """The gradient of `rms_norm` for its input x. With a weight, pass grad * weight."""
    return run(_norm_backward, (False, eps), out, x, grad)


@_op(key="layer_norm_last_dim_backward")
def layer_norm_backward(x: Operand, grad: Operand, eps: float = 1e-5, *, out: Out = None) -> Array:
    """The gradient of `layer_norm` for its input x. With a weight, pass grad * weight."""
    return run(_norm_backward, (True, eps), out, x, grad)


@Planner("x cos sin positions?")
def _rope(x: Spec, cos: Spec, sin: Spec, positions: Spec | None, interleaved: Any) -> Call:
    x.expect_rank(2, or_more=True)
    fields = {"dtype": x.tag(), "head_dim": x.shape[-1], "interleaved": scalars.flag("interleaved", interleaved)}
    cos.expect_dtype_of(x)
    cos.expect_rank(2)
    cos.expect_shape((cos.shape[0], x.shape[-1]) if positions else x.shape[-2:])
    sin.expect_like(cos)
    if positions:
        fields |= {"index_dtype": positions.index_tag(), "positions_broadcast": positions.broadcast_to(x.shape[:-1])}
    return Call(routines.ROPE, {**fields, "table_rows": cos.shape[0], **ranked(x.shape[:-1])}, x.shape, x.dtype)


@_op(Sample("*:heads=32 s:tokens=256 d:head_dim=128"), axes="*sd sd sd")
def rope(
    x: Operand,
    cos: Operand,
    sin: Operand,
    interleaved: bool = False,
    positions: Indices | None = None,
    *,
    out: Out = None,
) -> Array:
    """Applies rotary position embedding to x `[..., seq, d]`. `cos` and `sin` are full-width tables, `[seq, d]`.

    Element i is paired with element i + d/2, or with its neighbour if `interleaved`. With `positions`, the tables may
    have any number of rows, and `positions` picks one for each token. It broadcasts to all of x's axes but the last.
    """
    return run(_rope, (interleaved,), out, x, cos, sin, positions)


@Planner("x scale?")
def _hadamard(x: Spec, scale: Spec | None, size: Any) -> Call:
    fields = x.rows() | {"size": scalars.size("size", size)}
    if scale:
        scale.expect_like(x._replace(shape=x.shape[-1:]))
    return Call(routines.HADAMARD, fields, x.shape, x.dtype)


@_op(Sample("m:rows=1024 r:runs=12 n=64*r", axes="mn n"), axes="")
def hadamard(x: Operand, scale: Operand | None = None, size: int = 64, *, out: Out = None) -> Array:
    """The orthonormal Walsh-Hadamard transform of x * scale, in blocks of `size` (32, 64 or 128) along the last axis.

    Transforming both operands of a matrix product leaves the product unchanged, and spreads their outliers so that they
    quantise well.
    """
    return run(_hadamard, (size,), out, x, scale)
