"""State-space scans, linear attention, and the convolution along time that goes with them."""

from __future__ import annotations

from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array, working_type
from fuelcpu._core.geometry import Fields, Shape, activation_name, check_chunk_size
from fuelcpu.ops._elementwise import mul
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, run, run_for_all
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out

_op = family("scans")


def _scan(
    routine: routines.Routine, x: Spec, initial: Spec | None, fields: Fields, *expected: tuple[Spec, Shape]
) -> Call:
    tag, state_shape = x.tag(), (x.shape[0], *x.shape[2:], fields["state_dim"])
    for operand, shape in expected:
        operand.expect_dtype_of(x)
        operand.expect_shape(shape)
    if initial:
        initial.expect_shape(state_shape)
    fields |= {"dtype": tag, "initial_dtype": initial.tag(dict.fromkeys([working_type(tag), tag])) if initial else tag}
    fields |= dict(zip(("batch", "length", "heads", "head_dim"), (*x.shape, 1), strict=False))
    return Call(routine, fields, x.shape, x.dtype, extras=[(state_shape, x.working_dtype())])


@Planner("u delta a b c initial_state?")
def _selective(u: Spec, delta: Spec, a: Spec, b: Spec, c: Spec, initial: Spec | None, softplus: Any) -> Call:
    u.expect_rank(3)
    a.expect_rank(2)
    shared = (*u.shape[:2], a.shape[1])
    fields = {"state_dim": a.shape[1], "groups": 1, "softplus": scalars.flag("delta_softplus", softplus)}
    return _scan(
        routines.SELECTIVE_SCAN,
        u,
        initial,
        fields,
        (delta, u.shape),
        (a, (u.shape[2], a.shape[1])),
        (b, shared),
        (c, shared),
    )


@_op(
    Sample("b=1 n:tokens=256 d:width=1536 c:state=16", arithmetic="f64", delta_softplus=True),
    axes="bnd bnd:+ dc:- bnc bnc",
)
def selective_scan(
    u: Operand,
    delta: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    delta_softplus: bool = False,
    initial_state: Operand | None = None,
) -> tuple[Array, ...]:
    """Mamba-1's scan: S = exp(delta * a) * S + delta * b * u, and y = S . c. Returns `(y, last_state)`.

    u and delta are `[batch, seq, dim]`, a is `[dim, state]`, and b and c are `[batch, seq, state]`. S is kept in f64.
    `last_state` is `[batch, dim, state]` in the working type; pass it as `initial_state` to go on.
    """
    return run_for_all(_selective, (delta_softplus,), u, delta, a, b, c, initial_state)


@Planner("x dt a b c initial_state?")
def _ssd(x: Spec, dt: Spec, a: Spec, b: Spec, c: Spec, initial: Spec | None, chunk_size: Any) -> Call:
    x.expect_rank(4)
    b.expect_rank(4)
    if chunk_size is not None:
        check_chunk_size(scalars.size("chunk_size", chunk_size), x.shape[1])
    shared, fields = x.shape[:2] + b.shape[2:], {"groups": b.shape[2], "state_dim": b.shape[3]}
    return _scan(routines.SSD_SCAN, x, initial, fields, (dt, x.shape[:3]), (a, x.shape[2:3]), (b, shared), (c, shared))


@_op(
    Sample(
        "bg=1 n:tokens=256 h:heads=24 d:head_dim=64 c:state=128",
        axes="bnhd bnh:+ h:- bngc bngc",
        arithmetic="f64",
        arrange=lambda x, dt, *rest: [x, mul(dt, 0.02), *rest],
    ),
    axes="bnhd bnh:+ h:- bnhc bnhc",
)
def ssd_chunk_scan(
    x: Operand,
    dt: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    chunk_size: int | None = None,
    initial_state: Operand | None = None,
) -> tuple[Array, ...]:
    """Mamba-2's scan: S = exp(dt * a) * S + dt * b * x, and y = S . c. Returns `(y, last_state)`.

    x is `[batch, seq, heads, head_dim]`, dt `[batch, seq, heads]`, a `[heads]`, and b and c
    `[batch, seq, groups, state]`, where groups divides heads. S is kept in f64. `last_state` is
    `[batch, heads, head_dim, state]` in the working type. `chunk_size` must divide seq, and has no other effect.
    """
    return run_for_all(_ssd, (chunk_size,), x, dt, a, b, c, initial_state)


@Planner("q k v g beta initial_state?")
def _delta_rule(q: Spec, k: Spec, v: Spec, g: Spec, beta: Spec, initial: Spec | None, scale: Any, l2norm: Any) -> Call:
    q.expect_rank(4)
    v.expect_rank(4)
    k.expect_like(q)
    v.expect_like(q._replace(shape=q.shape[:2] + v.shape[2:]))
    state = Spec("the working type", (v.shape[0], v.shape[2], q.shape[3], v.shape[3]), q.working_dtype())
    if initial:
        initial.expect_like(state)
    fields: Fields = dict(
        zip(("batch", "length", "key_heads", "key_dim", "heads", "value_dim"), q.shape + v.shape[2:], strict=True)
    )
    for name, gate in [("gate_dtype", g), ("beta_dtype", beta)]:
        gate.expect_shape(v.shape[:3])
        fields[name] = gate.companion_tag(state.tag())
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scalars.real("scale", scale)
    fields |= {"dtype": q.tag(), "l2norm": scalars.flag("l2norm", l2norm), "scale": scale}
    return Call(routines.DELTA_RULE, fields, v.shape, v.dtype, extras=[state[1:]])


@_op(
    Sample(
        "b=1 n:tokens=512 h:heads=16 dc:head_dim=128",
        arrange=lambda q, k, v, g, beta: [q, k, v, mul(g, 0.1), mul(beta, 0.25)],
        l2norm=True,
    ),
    axes="bnhd bnhd bnhc bnh:- bnh:+",
    key="delta_rule",
)
def gated_delta_rule(
    q: Operand,
    k: Operand,
    v: Operand,
    g: Operand,
    beta: Operand,
    scale: float | None = None,
    l2norm: bool = False,
    initial_state: Operand | None = None,
) -> tuple[Array, ...]:
    """Linear attention by the gated delta rule. Returns `(out, last_state)`.

    At each step, S *= exp(g), then S += k (beta (v - S.T k)).T, and out = scale S.T q.

    q and k are `[b, seq, hk, dk]`, v is `[b, seq, hv, dv]`, and g and beta are `[b, seq, hv]`, where hk divides hv.
    `l2norm` first normalises q and k to unit length. The states are `[b, hv, dk, dv]` in the working type.
    """
    return run_for_all(_delta_rule, (scale, l2norm), q, k, v, g, beta, initial_state)


@Planner("x weight bias? state?")
def _causal_conv(x: Spec, weight: Spec, bias: Spec | None, state: Spec | None, activation: Any) -> Call:
    x.expect_rank(3)
    weight.expect_rank(2)
    (batch, channels, length), taps = x.shape, scalars.integer("the kernel's length", weight.shape[1], 1)
    for operand, shape in [(weight, (channels, taps)), (bias, (channels,)), (state, (batch, channels, taps - 1))]:
        if operand:
            operand.expect_dtype_of(x)
            operand.expect_shape(shape)
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": taps}
    return Call(
        routines.CAUSAL_CONV, {"dtype": x.tag(), "activation": activation_name(activation), **sizes}, x.shape, x.dtype
    )


@_op(Sample("b=1 c:channels=1536 n:tokens=512 v=4", activation="silu"), axes="bcn cv", costly=True)
def causal_conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    activation: str | None = None,
    state: Operand | None = None,
    *,
    out: Out = None,
) -> Array:
    """Causal depthwise convolution of x `[batch, channels, seq]` with `weight` `[channels, kernel]`.

    The last tap multiplies the current sample. `state` holds the samples before x, `[batch, channels, kernel - 1]`, and
    defaults to zeros.
    """
    return run(_causal_conv, (activation,), out, x, weight, bias, state)
