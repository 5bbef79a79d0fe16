"""LSTM and GRU. The product with x is a layer of its own, so it is packed and narrowed as any other is."""

from collections.abc import Sequence
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, X, working
from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._rules.common import is_zero, to
from fuelcpu.onnx._rules.table import Raw, Site, translates

_LSTM_GATES, _GRU_GATES = (0, 2, 3, 1), (1, 0, 2)
"""For each gate in our order, its index in ONNX's order."""
_DIRECTIONS = {"direction": ("forward", "reverse", "bidirectional")}


def _activations(*usual: str) -> dict[str, Any]:
    spellings = [*usual], [name.lower() for name in usual]
    return {"activations": [names * count for names in spellings for count in (1, 2)], "layout": (0, 1)}


_LSTM_ONLY = _DIRECTIONS | _activations("Sigmoid", "Tanh", "Tanh") | {"input_forget": (0,)}


def _reordered(x: X, order: Sequence[int]) -> X:
    gates = x.reshape((x.shape[0], len(order), -1, *x.shape[2:]))
    return ops.concat([gates[:, at] for at in order], 1)


def _layer(
    kernel: Any, order: Sequence[int], x: X, weights: Sequence[X], states: Sequence[X], layout: int, **options: Any
) -> tuple[X, ...]:
    w, r, bias = weights
    if layout:
        x, states = x.swapaxes(0, 1), [state and state.swapaxes(0, 1) for state in states]
    directions, columns, hidden = r.shape
    of_x, of_h = (bias and _reordered(bias[:, at : at + columns], order) for at in (0, columns))
    w = _reordered(w, order).reshape((directions * columns, w.shape[2]))
    terms = ops.linear(to(x, working(x.dtype)), w, of_x and of_x.reshape((-1,)))
    y, *last = kernel(terms, None, _reordered(r, order), None, of_h, *states, **options)
    y = y.reshape((*y.shape[:2], directions, hidden))
    return (y.swapaxes(0, 1), *(state.swapaxes(0, 1) for state in last)) if layout else (y.swapaxes(1, 2), *last)


@translates("LSTM", only=_LSTM_ONLY)
def _lstm(
    site: Site, x: X, w: X, r: X, bias: X = None, lengths: X = None, h: X = None, c: X = None, peepholes: Raw = None,
    *, activations: Any = None, direction: str = "forward", hidden_size: int = 0, input_forget: int = 0,
    layout: int = 0,
) -> tuple[X, ...]:  # fmt: skip
    if not is_zero(site, peepholes):
        raise Unsupported("fuelcpu lacks peepholes")
    return _layer(
        ops.lstm, _LSTM_GATES, x, (w, r, bias), (h, c), layout, lengths=lengths, reverse=direction == "reverse"
    )


@translates("ms:DynamicQuantizeLSTM", only=_LSTM_ONLY)
def _quantised_lstm(
    site: Site, x: X, w: X, r: X, bias: X = None, lengths: X = None, h: X = None, c: X = None, peepholes: Raw = None,
    w_scale: X = None, w_zero: X = None, r_scale: X = None, r_zero: X = None, *, activations: Any = None,
    direction: str = "forward", hidden_size: int = 0, input_forget: int = 0,
) -> tuple[X, ...]:  # fmt: skip
    """Runs in floats on the dequantised weights. Neither x nor the state is quantised."""

    def values(codes: X, scale: X, zero: X) -> X:
        scale, zero = (to(v, F32).reshape((codes.shape[0], 1, -1)) for v in (scale, zero))
        return ops.mul(ops.sub(to(codes, F32), zero), scale).mT

    w, r = values(w, w_scale, w_zero), values(r, r_scale, r_zero)
    return _lstm(site, x, w, r, bias, lengths, h, c, peepholes, direction=direction)


@translates("GRU", only=_DIRECTIONS | _activations("Sigmoid", "Tanh"))
def _gru(
    site: Site, x: X, w: X, r: X, bias: X = None, lengths: X = None, h: X = None, *, activations: Any = None,
    direction: str = "forward", hidden_size: int = 0, layout: int = 0, linear_before_reset: int = 0,
) -> tuple[X, ...]:  # fmt: skip
    options = {"lengths": lengths, "reverse": direction == "reverse", "reset_first": not linear_before_reset}
    return _layer(ops.gru, _GRU_GATES, x, (w, r, bias), (h,), layout, **options)
