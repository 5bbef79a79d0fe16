"""The PyTorch `Peer`: what a PyTorch user would write for each op. Each function takes the op's own arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional, grad

from fuelcpu import to_torch
from fuelcpu.bench._case import Case, Job

_aten = torch.ops.aten
_SAME_NAME = (
    "add sub mul div pow eq ne lt le gt ge neg abs sign floor ceil round exp sin cos tanh erf sqrt rsqrt log "
    "log2 log10 "
    "relu sigmoid clamp where sum mean argmax argmin concat triu tril masked_fill matmul conv2d conv_transpose2d"
)
_gelu_tanh = partial(functional.gelu, approximate="tanh")


def _layer_norm(x: Any, *affine: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], *affine)


def _attention(q: Any, k: Any, v: Any, causal: bool = False, mask: Any = None) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    if causal and queries not in (1, keys):
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and queries == keys, enable_gqa=True)


def _attention_backward(q: Any, k: Any, v: Any, upstream: Any, causal: bool) -> Any:
    out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward(upstream, q, k, v, out, lse, 0.0, causal)


def _causal_conv1d(x: Any, w: Any, activation: str) -> Any:
    return functional.silu(functional.conv1d(functional.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w)))


def _batch_norm(x: Any, gamma: Any, beta: Any) -> Any:
    return functional.batch_norm(x, None, None, gamma, beta, training=True)


def _route(logits: Any, k: int) -> Any:
    weights, ids = logits.softmax(-1, torch.float32).topk(k)
    return ids, weights / weights.sum(-1, keepdim=True)


def _grouped_linear(x: Any, w: Any, ids: Any) -> Any:
    out = x.new_empty(*ids.shape, w.shape[1])
    for expert in ids.unique():
        tokens, slots = torch.where(ids == expert)
        out[tokens, slots] = functional.linear(x[tokens], w[expert])
    return out


def _avg_pool2d_backward(upstream: Any, input_shape: Any, kernel: int) -> Any:
    return _aten.avg_pool2d_backward(
        upstream, upstream.new_empty(input_shape), [kernel], [kernel], [0], False, True, None
    )


def _adaptive_backward(upstream: Any, input_shape: Any) -> Any:
    return _aten._adaptive_avg_pool2d_backward(upstream, upstream.new_empty(input_shape))


def _layer_norm_backward_weights(x: Any, upstream: Any) -> Any:
    ones = x.new_ones(x.shape[-1])
    _, *statistics = _aten.native_layer_norm(x, ones.shape, None, None, 1e-5)
    return _aten.native_layer_norm_backward(upstream, x, ones.shape, *statistics, ones, ones, [False, True, True])[1:]


def _batch_norm_backward(x: Any, dy: Any, gamma: Any, mean: Any, variance: Any) -> Any:
    inverse = (variance + 1e-5).rsqrt()
    return _aten.native_batch_norm_backward(dy, x, gamma, None, None, mean, inverse, True, 1e-5, [True] * 3)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op) for op in _SAME_NAME.split()},
    "rem": torch.remainder, "sqr": torch.square, "recip": torch.reciprocal, "max": torch.amax, "min": torch.amin,
    "silu": functional.silu, "softplus": functional.softplus, "gelu_erf": functional.gelu, "gelu_tanh": _gelu_tanh,
    "cross_entropy": functional.cross_entropy, "linear": functional.linear, "layer_norm": _layer_norm,
    "attention": _attention, "attention_backward": _attention_backward, "causal_conv1d": _causal_conv1d,
    "batch_norm_backward": _batch_norm_backward,
    "maximum": lambda a, b, nan=None: torch.maximum(a, b) if nan else torch.fmax(a, b),
    "minimum": lambda a, b, nan=None: torch.minimum(a, b) if nan else torch.fmin(a, b),
    "relu_backward": lambda y, upstream: _aten.threshold_backward(upstream, y, 0),
    "affine": lambda x, mul, add: (mul * x).add_(add),
    "powi": lambda x, n: x**n,
    "silu_mul": lambda gate, up: functional.silu(gate).mul_(up),
    "bias_gelu": lambda x, bias: _gelu_tanh(x + bias),
    "cast": lambda x, dtype: x.to(torch.float16, copy=True),
    "sum_to": lambda x, shape: x.sum_to_size(shape),
    "var": lambda x, axis: x.var(axis, correction=0),
    "std": lambda x, axis: x.std(axis, correction=0),
    "arange": lambda count, start, step: torch.arange(start, start + count * step, step),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "softmax_backward": lambda y, upstream: _aten._softmax_backward_data(upstream, y, -1, y.dtype),
    "log_softmax_backward": lambda y, upstream: _aten._log_softmax_backward_data(upstream, y, -1, y.dtype),
    "rms_norm": lambda x, weight=None: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
    "add_layer_norm": lambda x, residual, *affine: _layer_norm(x + residual, *affine),
    "contiguize": lambda x: x.contiguous(),
    "index_select": lambda x, at: x.index_select(0, at),
    "gather": lambda x, at, axis: x.gather(axis, at),
    "index_add": lambda x, at, src, axis: x.index_add(axis, at, src),
    "scatter_add": lambda x, at, src, axis: x.scatter_add(axis, at, src),
    "flip": lambda x, axis: x.flip(axis),
    "roll": lambda x, shift, axis: x.roll(shift, axis),
    "pad": lambda x, padding, mode: functional.pad(x, (*padding[2], *padding[1]), mode),
    "write_rows": lambda dest, source, at: dest.index_copy_(0, at, source),
    "fused_linear": lambda a, b, bias: torch.addmm(bias, a, b),
    "conv2d_backward_input": lambda dy, w, input_shape, padding: grad.conv2d_input(input_shape, w, dy, 1, padding),
    "conv2d_backward_weight": lambda x, dy, weight_shape, padding: grad.conv2d_weight(x, weight_shape, dy, 1, padding),
    "max_pool2d": lambda x, kernel, **options: functional.max_pool2d(x, kernel, **options),
    "batch_norm": _batch_norm, "batch_norm_training": _batch_norm, "batch_norm inference": functional.batch_norm,
    "batch_norm_backward direct": lambda x, dy, mean, var, gamma: _batch_norm_backward(x, dy, gamma, mean, var),
    "top_k": torch.topk, "route": _route, "grouped_linear": _grouped_linear, "conv1d": functional.conv1d,
    "resize": functional.interpolate, "avg_pool2d_backward": _avg_pool2d_backward,
    "layer_norm_backward_weights": _layer_norm_backward_weights,
    "group_norm": lambda x, groups: functional.group_norm(x, groups),
    "avg_pool2d": lambda x, kernel, **options: functional.avg_pool2d(x, kernel, **options),
    "adaptive_avg_pool2d": lambda x, size: functional.adaptive_avg_pool2d(x, size),
    "adaptive_avg_pool2d_backward": _adaptive_backward,
    "embedding_backward": lambda dy, at, rows: _aten.embedding_dense_backward(dy, at, rows, -1, False),
    "silu_backward": lambda x, upstream: _aten.silu_backward(upstream, x),
    "gelu_backward": lambda x, upstream, approximate="tanh": _aten.gelu_backward(upstream, x, approximate=approximate),
}  # fmt: skip


def _tensors(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_tensors, value)]
    return to_torch(value) if isinstance(value, np.ndarray) else value


def start(threads: int) -> str:
    torch.set_num_threads(threads)
    return str(torch.__version__)


def prepare(case: Case, job: Job, dtype: str) -> Callable[[], Any] | None:
    if case.op not in _FUNCTIONS or dtype == "f8e4m3" or case.lossy or case.arithmetic:
        return None
    if case.op == "route" and dtype not in ("f32", "f64"):
        return None  # Narrow logits tie, and PyTorch then picks other experts.
    options = {name: _tensors(value) for name, value in job.options.items()}
    return partial(_FUNCTIONS.get(case.title, _FUNCTIONS[case.op]), *map(_tensors, job.operands), **options)
