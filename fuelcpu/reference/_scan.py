"""State-space scans, one step at a time."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, op_with_several_results, wide
from fuelcpu.reference._elementwise import activated


def _recur(x: Array, steps: Array, rates: Array, b: Array, c: Array, initial_state: Any) -> tuple[Array, Array]:
    """Runs the recurrence, and returns the outputs and the last state.

    After their batch and time axes, all the operands but x broadcast to the state's shape.
    """
    y, state = np.empty_like(x), np.zeros((len(x), *x.shape[2:], b.shape[-1]))
    if initial_state is not None:
        state = wide(initial_state)
    for t in range(x.shape[1]):
        state = np.exp(steps[:, t] * rates) * state + steps[:, t] * x[:, t, ..., None] * b[:, t]
        y[:, t] = (state * c[:, t]).sum(-1)
    return y, state


@op_with_several_results
def selective_scan(
    u: Any, delta: Any, a: Any, b: Any, c: Any, delta_softplus: bool = False, initial_state: Any = None
) -> Any:
    steps = np.logaddexp(wide(delta), 0) if delta_softplus else wide(delta)
    return _recur(wide(u), steps[..., None], wide(a), wide(b)[:, :, None], wide(c)[:, :, None], initial_state)


@op_with_several_results
def ssd_chunk_scan(
    x: Any, dt: Any, a: Any, b: Any, c: Any, chunk_size: int | None = None, initial_state: Any = None
) -> Any:
    b, c = (z.repeat(len(wide(a)) // max(z.shape[2], 1), 2)[:, :, :, None] for z in (wide(b), wide(c)))
    return _recur(wide(x), wide(dt)[..., None, None], wide(a)[:, None, None], b, c, initial_state)


@op
def causal_conv1d(x: Any, weight: Any, bias: Any = None, activation: str | None = None, state: Any = None) -> Any:
    x, weight = wide(x), wide(weight)
    padded = np.concatenate([np.zeros((*x.shape[:2], weight.shape[1] - 1)) if state is None else wide(state), x], 2)
    y = sum(weight[:, [tap]] * padded[:, :, tap : tap + x.shape[2]] for tap in range(weight.shape[1]))
    return activated(y + (0.0 if bias is None else wide(bias)[:, None]), activation)


@op_with_several_results
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    scale: float | None = None,
    l2norm: bool = False,
    initial_state: Any = None,
) -> Any:
    v, decay, beta = wide(v), np.exp(wide(g)), wide(beta)
    q, k = (x.repeat(v.shape[2] // x.shape[2], 2) for x in (wide(q), wide(k)))
    if l2norm:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    out = np.empty_like(v)
    state = np.zeros((len(q), *q.shape[2:], v.shape[3])) if initial_state is None else wide(initial_state)
    for t in range(v.shape[1]):
        state = decay[:, t, :, None, None] * state
        update = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, ..., None]).sum(2))
        state = state + k[:, t, ..., None] * update[:, :, None]
        out[:, t] = (state * q[:, t, ..., None]).sum(2)
    return out * (max(q.shape[3], 1) ** -0.5 if scale is None else scale), state
