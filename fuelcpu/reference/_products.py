"""Matrix products and attention."""

from typing import Any

import numpy as np

from fuelcpu.reference import _elementwise
from fuelcpu.reference._common import Array, op, plain, wide
from fuelcpu.reference._formats import decode_nf4


def pack(w: Any) -> Array:
    return wide(w)


@op
def matmul(a: Any, b: Any) -> Any:
    dtype, a, b = plain(a).dtype, wide(a), wide(b)
    for axis in range(-min(a.ndim, b.ndim), -2):
        if a.shape[axis] > b.shape[axis] > 1:
            b = b.repeat(a.shape[axis] // b.shape[axis], axis)
    # float64 holds any sum of byte products exactly.
    return np.clip(a @ b, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype) if dtype.char in "bB" else a @ b


@op
def fused_linear(a: Any, b: Any, bias: Any) -> Any:
    return matmul(a, b) + wide(bias)


@op
def linear(x: Any, w: Any, bias: Any = None, activation: str | None = None) -> Any:
    y = wide(x) @ wide(w).T + (0.0 if bias is None else wide(bias))
    return getattr(_elementwise, activation)(y) if activation else y


def quantize(w: Any, format: str, block_size: int = 64, scale: float | None = None) -> Array:
    """The values that a quantiser aims at. How near it gets is its own choice."""
    return wide(w)


@op
def dequantize(w: Any) -> Any:
    return wide(w)


@op
def qmatmul(x: Any, w: Any) -> Any:
    """The exact product with the decoded weights: x is not quantised."""
    return linear(x, w)


@op
def nf4_matmul(x: Any, packed: Any, absmax: Any, block_size: int = 64) -> Any:
    return linear(x, decode_nf4(plain(packed), wide(absmax), block_size))


def _attend(scores: Array, values: Array) -> Array:
    """One head. Keys with a score of -inf take no part, whatever their values hold."""
    present = scores != -np.inf
    weights = np.where(present, np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf)), 0)
    weights /= np.where(present.any(1), weights.sum(1), 1)[:, None]
    if np.isfinite(values).all():
        return np.asarray(weights @ values)
    return np.array([row[seen] @ values[seen] for row, seen in zip(weights, present, strict=True)])


@op
def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    *,
    k_len: int | None = None,
) -> Any:
    q, k, v = wide(q), wide(k)[:, :, :k_len], wide(v)[:, :, :k_len]
    (_, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    factor = float(np.float32(max(head_dim, 1) ** -0.5 if scale is None else scale))
    positions = np.arange(queries) + (0 if align == "top_left" else keys - queries)
    visible = np.arange(keys) <= positions[:, None] if causal else True
    out = np.zeros_like(q)
    for example, head in np.ndindex(q.shape[:2] if q.size else (0, 0)):
        shared = example, head // (heads // kv_heads)
        out[example, head] = _attend(np.where(visible, factor * (q[example, head] @ k[shared].T), -np.inf), v[shared])
    return out
