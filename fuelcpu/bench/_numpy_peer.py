"""The NumPy `Peer`: what a NumPy user would write for each op. Each function takes the op's own arguments."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu.bench._case import Case, Job


def _softmax(x: Array) -> Any:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Any:
    normal = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return normal if weight is None else normal * weight


def _centred(x: Array) -> Any:
    return x - x.mean(-1, keepdims=True)


def _layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None) -> Any:
    normal = _rms_norm(_centred(x), weight, 1e-5)
    return normal if bias is None else normal + bias


def _norm_backward(x: Array, grad: Array, eps: float = 1e-6) -> Any:
    square = (x * x).mean(-1, keepdims=True) + eps
    return (grad - x * (grad * x).mean(-1, keepdims=True) / square) / np.sqrt(square)


def _rope(x: Array, cos: Array, sin: Array) -> Any:
    low, high = np.split(x, 2, -1)
    return x * cos + np.concatenate([-high, low], -1) * sin


def _attention(q: Array, k: Array, v: Array, causal: bool = False, mask: Any = None) -> Any:
    (batch, _, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = q.reshape(batch, kv_heads, -1, queries, head_dim) @ k[:, :, None].swapaxes(-1, -2) * head_dim**-0.5
    visible = np.tri(queries, keys, keys - queries, bool) if causal else mask
    return _softmax(np.where(visible, scores, -np.inf)) @ v[:, :, None]


def _write(dest: Array, source: Array, indices: Any) -> Array:
    dest[indices] = source
    return dest


def _add_at(base: Array, places: Any, src: Array) -> Array:
    result = base.copy()
    np.add.at(result, places, src)
    return result


def _gelu(x: Array) -> Any:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.remainder, "pow": np.power,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "neg": np.negative, "abs": np.abs, "sqr": np.square, "sign": np.sign, "floor": np.floor, "ceil": np.ceil,
    "round": np.rint, "exp": np.exp, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sqrt": np.sqrt, "log": np.log,
    "recip": np.reciprocal, "where": np.where, "sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min,
    "log2": np.log2, "log10": np.log10, "var": np.var, "std": np.std,
    "argmax": np.argmax, "argmin": np.argmin, "roll": np.roll, "concat": np.concatenate, "triu": np.triu,
    "tril": np.tril, "contiguize": np.ascontiguousarray, "gather": np.take_along_axis, "matmul": np.matmul,
    "gelu_tanh": _gelu, "softmax": _softmax, "rms_norm": _rms_norm, "layer_norm": _layer_norm, "rope": _rope,
    "rms_norm_backward": _norm_backward, "attention": _attention, "write_rows": _write,
    "maximum": lambda a, b, nan=None: np.maximum(a, b) if nan else np.fmax(a, b),
    "minimum": lambda a, b, nan=None: np.minimum(a, b) if nan else np.fmin(a, b),
    "relu": lambda x: np.maximum(x, 0),
    "relu_backward": lambda y, grad: np.where(y > 0, grad, 0),
    "step": lambda x: np.heaviside(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "silu_mul": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "softplus": lambda x: np.logaddexp(x, 0),
    "affine": lambda x, mul, add: mul * x + add,
    "clamp": lambda x, min, max: x.clip(min, max),
    "powi": lambda x, n: x ** (n - 1) * x,
    "powi_backward": lambda x, grad, n: n * x ** (n - 1) * grad,
    "bias_gelu": lambda x, bias: _gelu(x + bias),
    "cast": lambda x, dtype: x.astype(np.float16),
    "sum_to": lambda x, shape: x.sum(1),
    "max_to": lambda x, shape: x.max(0),
    "max_to_backward": lambda x, grad: (x == x.max(1, keepdims=True)) * grad,
    "arange": lambda count, start, step: np.arange(start, start + count * step, step),
    "cumsum": lambda x: x.cumsum(-1),
    "log_softmax": lambda x: np.log(_softmax(x)),
    "softmax_backward": lambda y, grad: y * (grad - (y * grad).sum(-1, keepdims=True)),
    "log_softmax_backward": lambda y, grad: grad - np.exp(y) * grad.sum(-1, keepdims=True),
    "add_layer_norm": lambda x, residual, *affine: _layer_norm(x + residual, *affine),
    "layer_norm_backward": lambda x, grad: _norm_backward(_centred(x), _centred(grad), 1e-5),
    "cross_entropy": lambda x, at: -np.log(_softmax(x)[range(len(x)), at]).mean(),
    "cross_entropy_backward": lambda x, at: (_softmax(x) - (np.arange(x.shape[1]) == at[:, None])) / len(x),
    "index_select": lambda x, at: x.take(at, 0),
    "index_add": lambda x, at, src, axis: _add_at(x, at, src),
    "scatter_add": lambda x, at, src, axis: _add_at(x, (np.arange(len(x))[:, None], at), src),
    "flip": lambda x, axis: np.flip(x, axis).copy(),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "pad": lambda x, padding, mode: np.pad(x, padding, mode.replace("replicate", "edge")),
    "write_slice": lambda dest, source, start: _write(dest, source, slice(start[0], start[0] + len(source))),
    "write_slice_rotating": lambda dest, x, position: _write(dest, x, (position + np.arange(len(x))) % len(dest)),
    "fused_linear": lambda a, b, bias: a @ b + bias,
    "linear": lambda x, w: x @ w.T,
}  # fmt: skip


def start(threads: int) -> str:
    with suppress(ImportError):
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads, "blas")
    return np.__version__


def prepare(case: Case, job: Job, dtype: str) -> Callable[[], Any] | None:
    # NumPy has no fast arithmetic on the narrow types, so it would be no fair comparison for them.
    if case.op not in _FUNCTIONS or dtype not in ("f32", "f64") or case.lossy or case.arithmetic:
        return None
    return partial(_FUNCTIONS[case.op], *job.operands, **job.options)
