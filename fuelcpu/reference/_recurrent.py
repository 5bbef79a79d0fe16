"""Recurrent layers, one step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op_with_several_results, plain, wide
from fuelcpu.reference._elementwise import sigmoid

Cell = Callable[..., tuple[Array, ...]]
"""One time step.

It takes the projected input, the hidden weight and bias, and the states, and returns the new states.
"""


def _or_zeros(x: Any, *shape: int) -> Array:
    return np.zeros(shape) if x is None else wide(x)


def _layer(cell: Cell, x: Any, weights: tuple[Any, ...], first: list[Any], lengths: Any, reverse: bool) -> Any:
    w_ih, w_hh, b_ih, b_hh = weights
    x, w_hh = wide(x), wide(w_hh)
    (length, batch, _), (directions, columns, hidden) = x.shape, w_hh.shape
    terms = x.reshape(length, batch, directions, columns) if w_ih is None else np.tensordot(x, wide(w_ih), (2, 2))
    terms, b_hh = terms + _or_zeros(b_ih, directions, columns), _or_zeros(b_hh, directions, columns)
    states = [_or_zeros(state, directions, batch, hidden) for state in first]
    lengths = np.full(batch, length) if lengths is None else plain(lengths)
    y = np.zeros((length, batch, directions, hidden))
    for side in range(directions):
        for time in reversed(range(length)) if side or reverse else range(length):
            live = time < lengths
            stepped = cell(terms[time, live, side], w_hh[side], b_hh[side], *(state[side, live] for state in states))
            for state, new in zip(states, stepped, strict=True):
                state[side, live] = new
            y[time, live, side] = stepped[0]
    return y.reshape(length, batch, directions * hidden), *states


@op_with_several_results
def lstm(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    h0: Any = None,
    c0: Any = None,
    lengths: Any = None,
    reverse: bool = False,
) -> Any:
    def cell(terms: Array, w: Array, bias: Array, h: Array, c: Array) -> tuple[Array, ...]:
        input_gate, forget_gate, new, output_gate = np.split(terms + h @ w.T + bias, 4, 1)
        c = sigmoid(forget_gate) * c + sigmoid(input_gate) * np.tanh(new)
        return sigmoid(output_gate) * np.tanh(c), c

    return _layer(cell, x, (w_ih, w_hh, b_ih, b_hh), [h0, c0], lengths, reverse)


@op_with_several_results
def gru(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    h0: Any = None,
    lengths: Any = None,
    reverse: bool = False,
    *,
    reset_first: bool = False,
) -> Any:
    def cell(terms: Array, w: Array, bias: Array, h: Array) -> tuple[Array, ...]:
        of_x, of_h = np.split(terms, 3, 1), np.split(h @ w.T + bias, 3, 1)
        reset, update = sigmoid(of_x[0] + of_h[0]), sigmoid(of_x[1] + of_h[1])
        from_state = np.split((reset * h) @ w.T + bias, 3, 1)[2] if reset_first else reset * of_h[2]
        return ((1 - update) * np.tanh(of_x[2] + from_state) + update * h,)

    return _layer(cell, x, (w_ih, w_hh, b_ih, b_hh), [h0], lengths, reverse)
