"""Ops along the last axis."""

from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError
from fuelcpu._geometry import ranked
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, vector_tag


@Plan("x")
def _softmax(op: str, x: Spec) -> Call:
    return Call("softmax", {**x.rows(), "log": op == "log_softmax"}, x.shape, x.dtype)


def softmax(x: Any, *, out: Any = None) -> Array:
    """exp(x) / sum(exp(x)) along the last axis. A row that is all -inf, or holds NaN or +inf, gives NaN."""
    return run(_softmax, "softmax", (), out, x)


def log_softmax(x: Any, *, out: Any = None) -> Array:
    """x - log(sum(exp(x))) along the last axis."""
    return run(_softmax, "log_softmax", (), out, x)


@Plan("y grad")
def _softmax_backward(op: str, y: Spec, grad: Spec) -> Call:
    grad.expect_like(y)
    return Call("softmax_backward", {**y.rows(), "log": op == "log_softmax_backward"}, y.shape, y.dtype)


def softmax_backward(y: Any, grad: Any, *, out: Any = None) -> Array:
    """The gradient of `softmax`, from its output y."""
    return run(_softmax_backward, "softmax_backward", (), out, y, grad)


def log_softmax_backward(y: Any, grad: Any, *, out: Any = None) -> Array:
    """The gradient of `log_softmax`, from its output y."""
    return run(_softmax_backward, "log_softmax_backward", (), out, y, grad)


@Plan("logits targets")
def _cross_entropy(op: str, logits: Spec, targets: Spec, reduction: Any, ignore_index: Any) -> Call:
    fields = logits.rows()
    targets.expect_shape(logits.shape[:-1])
    fields["index_dtype"] = targets.index_tag()
    fields["reduction"] = "loss_" + _scalars.one_of("reduction", reduction, ("mean", "sum", "none"))
    fields["ignore_index"] = _scalars.integer("ignore_index", ignore_index)
    if op == "cross_entropy_backward":
        return Call(op, fields, logits.shape, logits.dtype)
    return Call(op, fields, targets.shape if reduction == "none" else (), np.dtype(np.float32))


def cross_entropy(
    logits: Any, targets: Any, reduction: str = "mean", ignore_index: int = -100, *, out: Any = None
) -> Array:
    """-log_softmax(logits)[target] in f32, for logits `[..., vocab]`, reduced by "mean", "sum" or "none".

    A row whose target is `ignore_index` is not read, and has a loss of 0. A mean over no rows is 0.
    """
    return run(_cross_entropy, "cross_entropy", (reduction, ignore_index), out, logits, targets)


def cross_entropy_backward(
    logits: Any, targets: Any, reduction: str = "mean", ignore_index: int = -100, *, out: Any = None
) -> Array:
    """The gradient of `cross_entropy` for the logits. Under "none" it is that of the losses' sum."""
    return run(_cross_entropy, "cross_entropy_backward", (reduction, ignore_index), out, logits, targets)


@Plan("x residual? weight? bias?")
def _norm(op: str, x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, eps: Any) -> Call:
    fields = {**x.rows(), "centred": op != "rms_norm"}
    if op == "add_layer_norm":
        if residual is None:
            raise FuelTypeError("residual is None, expected an array")
        residual.expect_like(x)
    fields["weight_dtype"] = vector_tag(weight, x.tag(), x.shape[-1])
    fields["bias_dtype"] = vector_tag(bias, x.tag(), x.shape[-1])
    return Call("norm", {**fields, "eps": _scalars.real("eps", eps)}, x.shape, x.dtype)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis. With f32 x, the weight may be a narrower float."""
    return run(_norm, "rms_norm", (eps,), out, x, None, weight, None)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias along the last axis. With f32 x, those two may be narrower."""
    return run(_norm, "layer_norm", (eps,), out, x, None, weight, bias)


def add_layer_norm(
    x: Any, residual: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Array:
    """layer_norm(x + residual), with no rounding to a narrow type in between."""
    return run(_norm, "add_layer_norm", (eps,), out, x, residual, weight, bias)


@Plan("x grad")
def _norm_backward(op: str, x: Spec, grad: Spec, eps: Any) -> Call:
    grad.expect_like(x)
    fields = {**x.rows(), "centred": op == "layer_norm_backward", "eps": _scalars.real("eps", eps)}
    return Call("norm_backward", fields, x.shape, x.dtype)


def rms_norm_backward(x: Any, grad: Any, eps: float = 1e-6, *, out: Any = None) -> Array:
    """The gradient of `rms_norm` for its input x. With a weight, pass grad * weight."""
    return run(_norm_backward, "rms_norm_backward", (eps,), out, x, grad)


def layer_norm_backward(x: Any, grad: Any, eps: float = 1e-5, *, out: Any = None) -> Array:
    """The gradient of `layer_norm` for its input x. With a weight, pass grad * weight."""
    return run(_norm_backward, "layer_norm_backward", (eps,), out, x, grad)


@Plan("x cos sin positions?")
def _rope(op: str, x: Spec, cos: Spec, sin: Spec, positions: Spec | None, interleaved: Any) -> Call:
    x.expect_rank(2, or_more=True)
    fields = {"dtype": x.tag(), "head_dim": x.shape[-1], "interleaved": _scalars.flag("interleaved", interleaved)}
    cos.expect_dtype_of(x)
    cos.expect_rank(2)
    cos.expect_shape((cos.shape[0], x.shape[-1]) if positions else x.shape[-2:])
    sin.expect_like(cos)
    if positions:
        fields |= {"index_dtype": positions.index_tag(), "positions_broadcast": positions.broadcast_to(x.shape[:-1])}
    return Call("rope", {**fields, "table_rows": cos.shape[0], **ranked(x.shape[:-1])}, x.shape, x.dtype)


def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False, positions: Any = None, *, out: Any = None) -> Array:
    """Rotates x `[..., seq, d]` by full-width tables `[seq, d]`.

    Element i pairs with i + d/2, or with its neighbour if `interleaved`. `positions` picks a row of longer
    tables for each token, and broadcasts to all of x's axes but the last.
    """
    return run(_rope, "rope", (interleaved,), out, x, cos, sin, positions)
