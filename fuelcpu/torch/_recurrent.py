"""Runs PyTorch's LSTM and GRU on our kernels. In a graph, a whole call is the one op `fuelcpu::recurrent`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuelcpu import ops
from fuelcpu.torch._fused import define
from fuelcpu.torch._nodes import FLOATS, flattened

CELLS = {torch.lstm: "lstm", torch.gru: "gru"}


@define(
    "(str cell, Tensor x, Tensor[] states, Tensor[] weights, bool has_biases, int layers, bool bidirectional)"
    " -> Tensor[]"
)
def recurrent(cell: str, x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> list[Tensor]:
    has_biases, layers, bidirectional = options
    first = states if cell == "lstm" else states[0]
    y, *last = getattr(torch, cell)(x, first, weights, has_biases, layers, 0.0, False, bidirectional, False)
    return [y.contiguous(), *(state.contiguous() for state in last)]


def _shapes(cell: str, x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> list[Tensor]:
    width = states[0].shape[2] * (1 + options[2])
    return [x.new_empty((*x.shape[:2], width)), *(state.new_empty(state.shape) for state in states)]


torch.library.register_fake(recurrent, _shapes)


def is_supported(
    x: Tensor, states: Any, weights: Sequence[Tensor], has_biases: bool, layers: int, *options: Any
) -> bool:
    """Whether we can run this call of `torch.lstm` or `torch.gru`: no gradient, dropout, autocast or projection."""
    dropout, is_training, bidirectional = options[:3]
    tensors = [x, *flattened(states), *weights]
    return (
        len(weights) == layers * (1 + bidirectional) * (2 + 2 * has_biases)
        and not (dropout and is_training)
        and x.dtype in FLOATS
        and all(each.dtype == x.dtype and each.device.type == "cpu" for each in tensors)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not torch.is_autocast_enabled("cpu")
    )


def run_layers(cell: str, x: Any, states: Sequence[Any], layers: Sequence[Any], lengths: Any = None) -> list[Any]:
    """Runs stacked layers on arrays or traced values, with time as the first axis. Returns y and the last states.

    A layer is a list of `(w_ih, w_hh, b_ih, b_hh)`: one for both directions together, or one for each. w_ih and b_ih
    are those of a linear layer, and the others are as `ops.lstm` takes them.
    """
    lasts, done = [], 0
    for layer in layers:
        wide, results = x if x.itemsize >= 4 else ops.cast(x, "f32"), []
        for at, (w_ih, w_hh, b_ih, b_hh) in enumerate(layer):
            first = [state[done : done + w_hh.shape[0]] for state in states]
            terms = ops.linear(wide, w_ih, b_ih)
            y, *last = getattr(ops, cell)(terms, None, w_hh, None, b_hh, *first, lengths, reverse=at == 1)
            results.append(y)
            lasts.append(last)
            done += w_hh.shape[0]
        x = ops.concat(results, 2) if len(results) > 1 else results[0]
    return [x, *(ops.concat(each) if len(each) > 1 else each[0] for each in zip(*lasts, strict=True))]
