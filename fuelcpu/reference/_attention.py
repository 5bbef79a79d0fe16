"""Attention, one head at a time, with the whole score matrix."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fuelcpu.reference._common import Array, op, op_with_several_results, plain, scalar, wide

_Window = tuple[int | None, int | None]


class _Head(NamedTuple):
    """The softmax of one head. `at` is its example and query head, and `kv_at` its example and key-value head."""

    at: tuple[int, int]
    kv_at: tuple[int, int]
    present: Array
    """The keys that each query attends to. One with a score of -inf takes no part, even if it or its value is NaN."""
    weights: Array
    lse: Array
    slope: Any
    """The derivative of a score with respect to its dot product."""


def _scale_and_cap(q: Any, scale: float | None, softcap: float | None) -> tuple[float, float | None]:
    """Returns the scale and the soft cap, rounded to the type that q is computed in."""
    scale = max(plain(q).shape[-1], 1) ** -0.5 if scale is None else scale
    return float(scalar(scale, q)), None if softcap is None else float(scalar(softcap, q))


def _heads(q: Array, k: Array, allocated: int, *options: Any, sinks: Any = None) -> Iterator[_Head]:
    factor, causal, align, window, cap, slopes, mask = options
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if align == "top_left" else keys - queries)
    left, right = (np.inf if side is None else side for side in window or (None, None))
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    if mask is not None:
        mask = plain(mask)
        mask = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else wide(mask)
        mask = np.broadcast_to(mask, (batch, heads, queries, allocated))[..., :keys]
    for example, head in np.ndindex(batch, heads):
        kv_at = example, head // (heads // kv_heads)
        scores, slope = factor * (q[example, head] @ k[kv_at].T), factor
        if cap is not None:
            scores, slope = cap * np.tanh(scores / cap), factor / np.cosh(scores / cap) ** 2
        if slopes is not None:
            scores = scores + wide(slopes)[head] * ahead
        if mask is not None:
            scores = np.where(mask[example, head] == -np.inf, -np.inf, scores + mask[example, head])
        present = visible & (scores != -np.inf)
        sink = -np.inf if sinks is None else wide(sinks)[head]
        top = scores.max(1, keepdims=True, initial=sink, where=present)
        weights = np.where(present, np.exp(scores - top), 0)
        total = weights.sum(1, keepdims=True) + (0 if sink == -np.inf else np.exp(sink - top))
        lse = (top + np.log(total))[:, 0]
        yield _Head((example, head), kv_at, present, np.where(present, weights / total, 0), lse, slope)


def _weighted(weights: Array, present: Array, values: Array) -> Array:
    """Returns weights @ values, leaving out the keys that are not `present`, whose values may not be finite."""
    if np.isfinite(values).all():
        return np.asarray(weights @ values)
    rows = [row[seen] @ values[seen] for row, seen in zip(weights, present, strict=True)]
    return np.reshape(rows, (len(weights), values.shape[1]))


@op
def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    k_len: Any = None,
    return_lse: bool = False,
    *,
    sinks: Any = None,
    precision: str | None = None,
) -> Any:
    scale, softcap = _scale_and_cap(q, scale, softcap)
    q, k, v = wide(q), wide(k), wide(v)
    out, lse = np.zeros(q.shape[:3] + v.shape[3:]), np.zeros(q.shape[:3])
    mask = None if mask is None else np.broadcast_to(plain(mask), q.shape[:3] + k.shape[2:3])
    for at, length in enumerate(np.broadcast_to(k.shape[2] if k_len is None else plain(k_len), len(q))):
        options = scale, causal, align, window, softcap, alibi_slopes, None if mask is None else mask[at]
        for head in _heads(q[at, None], k[at, None, :, :length], k.shape[2], *options, sinks=sinks):
            out[at, head.at[1]] = _weighted(head.weights, head.present, v[at, head.kv_at[1], :length])
            lse[at, head.at[1]] = head.lse
    return (out, lse) if return_lse else out


@op_with_several_results
def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    grad: Any,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: _Window = (None, None),
    softcap: float | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
) -> Any:
    scale, softcap = _scale_and_cap(q, scale, softcap)
    q, k, v, grad = map(wide, (q, k, v, grad))
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    for at, kv_at, present, p, _, slope in _heads(
        q, k, k.shape[2], scale, causal, align, window, softcap, alibi_slopes, mask
    ):
        e = np.where(present, grad[at] @ v[kv_at].T, 0)
        d = np.where(present, slope * p * (e - (p * e).sum(1, keepdims=True)), 0)
        dq[at] = _weighted(d, present, k[kv_at])
        dk[kv_at] += _weighted(d.T, present.T, q[at])
        dv[kv_at] += _weighted(p.T, present.T, grad[at])
    return dq, dk, dv


@op
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    context_lens: Any,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    window: int | None = None,
    query_lens: Any = None,
    *,
    sinks: Any = None,
) -> Any:
    scale, softcap = _scale_and_cap(q, scale, softcap)
    q, caches, table = wide(q), (plain(k_cache), plain(v_cache)), plain(block_table)
    out = np.zeros(q.shape[:-1] + caches[1].shape[3:])
    ends = None if query_lens is None else np.cumsum([0, *plain(query_lens).tolist()])
    for at, length in enumerate(plain(context_lens).tolist()):
        blocks, slots = np.divmod(np.arange(length), caches[0].shape[1])
        k, v = (cache[table[at, blocks], slots].swapaxes(0, 1)[None] for cache in caches)
        ours, into = (x[at] if ends is None else x[ends[at] : ends[at + 1]].swapaxes(0, 1) for x in (q, out))
        into[...] = attention(
            ours[None], k, v, scale, True, "bottom_right", (window, None), softcap, alibi_slopes, sinks=sinks
        )[0]
    return out
