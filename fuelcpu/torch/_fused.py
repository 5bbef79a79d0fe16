"""Custom ops that we put in PyTorch's graphs, with PyTorch implementations that run only if we refuse a call.

The ops are registered with PyTorch, so that a graph that holds them can be stored.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuelcpu.torch._nodes import aten

library = torch.library.Library("fuelcpu", "DEF")


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that registers a function as the op `fuelcpu::<its name>`, and replaces it by that op."""

    def register(function: Any) -> Any:
        library.impl(name := library.define(f"{function.__name__}{schema}"), function, "CompositeExplicitAutograd")
        return getattr(torch.ops.fuelcpu, name).default

    return register


@define("(Tensor grad, Tensor x, SymInt[] normalised, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)")
def layer_norm_backward(grad: Tensor, x: Tensor, normalised: list[int], weight: Tensor | None, eps: float) -> Any:
    weight = x.new_ones(normalised) if weight is None else weight
    _, *statistics = aten.native_layer_norm(x, normalised, weight, weight, eps)
    return aten.native_layer_norm_backward(grad, x, normalised, *statistics, weight, weight, [True] * 3)


@define("(Tensor grad, Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil) -> Tensor")
def max_pool_backward(grad: Tensor, x: Tensor, *window: Any) -> Tensor:
    return aten.max_pool2d_with_indices_backward(grad, x, *window, aten.max_pool2d_with_indices(x, *window)[1])


@define(
    "(Tensor grad, Tensor table, Tensor indices, Tensor offsets, int mode, Tensor? weights, bool has_last_offset, "
    "int padding) -> Tensor"
)
def embedding_bag_backward(grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    mode, weights, _, padding = options
    _, *bookkeeping = aten._embedding_bag(table, indices, offsets, False, mode, False, *options[1:])
    return aten._embedding_bag_backward(
        grad, indices, offsets, *bookkeeping, len(table), False, mode, False, weights, padding
    )


def dropout_mask(keep: float, shape: Any, strides: Any) -> Tensor:
    """Draws the same mask as eager dropout would.

    It reads no tensor, so it does not cut a plan in two. The translation appends `shape` and `strides` to the call.
    """
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep)
