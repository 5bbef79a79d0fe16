"""State-space scans, one step at a time."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, op_with_several_results, wide
from fuelcpu.reference._elementwise import activated


def _recur(x: Array, steps: Array, rates: Array, b: Array, c: Array, initial_state: Any) -> tuple[Array, Array]:
    """Past the batch and time axes, everything but x broadcasts to the state."""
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
