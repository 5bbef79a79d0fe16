"""State-space scans, and the convolution along time that goes with them."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import working_type
from fuelcpu._dtypes import Array
from fuelcpu._geometry import Fields, Shape, activation_name, check_chunk_size
from fuelcpu.ops._runner import Call, Plan, run, run_for_all
from fuelcpu.ops._spec import Spec


def _scan(routine: str, x: Spec, initial: Spec | None, fields: Fields, *expected: tuple[Spec, Shape]) -> Call:
    tag, state_shape = x.tag(), (x.shape[0], *x.shape[2:], fields["state_dim"])
    for operand, shape in expected:
        operand.expect_dtype_of(x)
        operand.expect_shape(shape)
    if initial:
        initial.expect_shape(state_shape)
    fields |= {"dtype": tag, "initial_dtype": initial.tag(dict.fromkeys([working_type(tag), tag])) if initial else tag}
    fields |= dict(zip(("batch", "length", "heads", "head_dim"), (*x.shape, 1), strict=False))
    return Call(routine, fields, x.shape, x.dtype, extras=[(state_shape, x.working_dtype())])


@Plan("u delta a b c initial_state?")
def _selective(op: str, u: Spec, delta: Spec, a: Spec, b: Spec, c: Spec, initial: Spec | None, softplus: Any) -> Call:
    u.expect_rank(3)
    a.expect_rank(2)
    shared = (*u.shape[:2], a.shape[1])
    fields = {"state_dim": a.shape[1], "groups": 1, "softplus": _scalars.flag("delta_softplus", softplus)}
    return _scan(op, u, initial, fields, (delta, u.shape), (a, (u.shape[2], a.shape[1])), (b, shared), (c, shared))


def selective_scan(
    u: Any, delta: Any, a: Any, b: Any, c: Any, delta_softplus: bool = False, initial_state: Any = None
) -> tuple[Array, ...]:
    """Mamba-1's scan: S = exp(delta * a) * S + delta * b * u, and y = S . c. Returns `(y, last_state)`.

    u and delta are `[batch, seq, dim]`, a is `[dim, state]`, and b and c are `[batch, seq, state]`. S is kept in f64.
    `last_state` is `[batch, dim, state]` in the working type; pass it as `initial_state` to go on.
    """
    return run_for_all(_selective, "selective_scan", (delta_softplus,), u, delta, a, b, c, initial_state)


@Plan("x dt a b c initial_state?")
def _ssd(op: str, x: Spec, dt: Spec, a: Spec, b: Spec, c: Spec, initial: Spec | None, chunk_size: Any) -> Call:
    x.expect_rank(4)
    b.expect_rank(4)
    if chunk_size is not None:
        check_chunk_size(_scalars.size("chunk_size", chunk_size), x.shape[1])
    shared, fields = x.shape[:2] + b.shape[2:], {"groups": b.shape[2], "state_dim": b.shape[3]}
    return _scan("ssd_scan", x, initial, fields, (dt, x.shape[:3]), (a, x.shape[2:3]), (b, shared), (c, shared))


def ssd_chunk_scan(
    x: Any, dt: Any, a: Any, b: Any, c: Any, chunk_size: int | None = None, initial_state: Any = None
) -> tuple[Array, ...]:
    """Mamba-2's scan: S = exp(dt * a) * S + dt * b * x, and y = S . c. Returns `(y, last_state)`.

    x is `[batch, seq, heads, head_dim]`, dt `[batch, seq, heads]`, a `[heads]`, and b and c
    `[batch, seq, groups, state]`, where groups divides heads. S is kept in f64. `last_state` is
    `[batch, heads, head_dim, state]` in the working type. `chunk_size` must divide seq, and has no other effect.
    """
    return run_for_all(_ssd, "ssd_chunk_scan", (chunk_size,), x, dt, a, b, c, initial_state)


@Plan("x weight bias? state?")
def _causal_conv(op: str, x: Spec, weight: Spec, bias: Spec | None, state: Spec | None, activation: Any) -> Call:
    x.expect_rank(3)
    weight.expect_rank(2)
    (batch, channels, length), taps = x.shape, _scalars.integer("the kernel's length", weight.shape[1], 1)
    for operand, shape in [(weight, (channels, taps)), (bias, (channels,)), (state, (batch, channels, taps - 1))]:
        if operand:
            operand.expect_dtype_of(x)
            operand.expect_shape(shape)
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": taps}
    return Call("causal_conv", {"dtype": x.tag(), "activation": activation_name(activation), **sizes}, x.shape, x.dtype)


def causal_conv1d(
    x: Any, weight: Any, bias: Any = None, activation: str | None = None, state: Any = None, *, out: Any = None
) -> Array:
    """Convolves each channel of x `[batch, channels, seq]` with its row of `weight`, whose last tap meets the present.

    `state` is the kernel - 1 samples before x, `[batch, channels, kernel - 1]`, and defaults to zeros.
    """
    return run(_causal_conv, "causal_conv1d", (activation,), out, x, weight, bias, state)
