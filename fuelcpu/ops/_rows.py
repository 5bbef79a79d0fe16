"""Ops along the last axis."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._geometry import ranked
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, vector_tag


@Plan("x")
def _softmax(op: str, x: Spec) -> Call:
    return Call("softmax", x.rows(), x.shape, x.dtype)


def softmax(x: Any, *, out: Any = None) -> Array:
    """exp(x) / sum(exp(x)) along the last axis. A row that is all -inf, or holds NaN or +inf, gives NaN."""
    return run(_softmax, "softmax", (), out, x)


@Plan("x residual? weight? bias?")
def _norm(op: str, x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, eps: Any) -> Call:
    fields = x.rows()
    fields["weight_dtype"] = vector_tag(weight, x.tag(), x.shape[-1])
    fields["bias_dtype"] = vector_tag(bias, x.tag(), x.shape[-1])
    return Call("norm", {**fields, "eps": _scalars.real("eps", eps)}, x.shape, x.dtype)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis. With f32 x, the weight may be a narrower float."""
    return run(_norm, "rms_norm", (eps,), out, x, None, weight, None)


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
