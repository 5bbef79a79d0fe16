"""The ops that `_training.py` puts in a graph, as PyTorch would compute them. They run only if we refuse a call."""

from typing import Any

import torch
from torch import Tensor

from fuelcpu.torch._nodes import aten


def layer_norm_backward(grad: Tensor, x: Tensor, normalised: list[int], weight: Tensor | None, eps: float) -> Any:
    weight = x.new_ones(normalised) if weight is None else weight
    _, *statistics = aten.native_layer_norm(x, normalised, weight, weight, eps)
    return aten.native_layer_norm_backward(grad, x, normalised, *statistics, weight, weight, [True] * 3)


def max_pool_backward(grad: Tensor, x: Tensor, *window: Any) -> Tensor:
    return aten.max_pool2d_with_indices_backward(grad, x, *window, aten.max_pool2d_with_indices(x, *window)[1])


def dropout_mask(keep: float, shape: Any, strides: Any) -> Tensor:
    """The draws of eager dropout. It reads no tensor, so it does not cut a plan in two. The builder adds the form."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep)
