"""The ops that the rewrites put in a graph, as PyTorch would compute them. They run only if we refuse a call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuelcpu.torch._nodes import aten


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    y, start = x.new_zeros(len(x), weights.shape[1]), 0
    for weight, end in zip(weights, ends.tolist(), strict=True):
        y[start:end], start = F.linear(x[start:end], weight), end
    return y


def convolution_to_pixels(*args: Any) -> Tensor:
    """Our result has each pixel's channels together."""
    return aten.convolution(*args)


def packed(weight: Tensor, use: str, formats: tuple[str, ...]) -> Tensor:
    """Marks a frozen weight, with the arguments of `precision.packed`."""
    return weight


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def layer_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, None, eps)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return x * cos + torch.stack([-second, first], -1 if interleaved else -2).flatten(-2) * sin


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, rounds: bool = False
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -torch.inf).to(q.dtype)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]


def layer_norm_backward(grad: Tensor, x: Tensor, normalised: list[int], weight: Tensor | None, eps: float) -> Any:
    weight = x.new_ones(normalised) if weight is None else weight
    _, *statistics = aten.native_layer_norm(x, normalised, weight, weight, eps)
    return aten.native_layer_norm_backward(grad, x, normalised, *statistics, weight, weight, [True] * 3)


def max_pool_backward(grad: Tensor, x: Tensor, *window: Any) -> Tensor:
    return aten.max_pool2d_with_indices_backward(grad, x, *window, aten.max_pool2d_with_indices(x, *window)[1])


def dropout_mask(keep: float, shape: Any, strides: Any) -> Tensor:
    """The draws of eager dropout. It reads no tensor, so it does not cut a plan in two. The builder adds the form."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)
