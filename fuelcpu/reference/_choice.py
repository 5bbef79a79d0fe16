"""Ops that choose indices (`top_k`, `sample` and `route`), computed by sorting."""

from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, is_integral, number, op, op_with_several_results, wide


def _best_first(x: Array, nan: str = "skip") -> Array:
    return np.lexsort(
        (np.nan_to_num(-x, nan=0, posinf=np.inf, neginf=-np.inf), np.isnan(x) == (nan == "skip")), axis=-1
    )


@op_with_several_results
def top_k(x: Any, k: int, nan: str = "skip") -> Any:
    x = number(x)
    order = (np.argsort(~x, -1, kind="stable") if is_integral(x) else _best_first(x, nan))[..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.uint32)


def distribution(
    logits: Array, temperature: float, top_k: int | None, top_p: float | None, min_p: float | None
) -> Array:
    """Returns the probabilities to sample from, after the temperature and the top-k, top-p and min-p filters."""
    order = _best_first(logits)
    ranked = np.take_along_axis(logits, order, -1)
    p = np.exp((ranked - ranked[..., :1]) / temperature) if temperature else np.zeros_like(ranked)
    p[..., 0] = 1
    if top_k and top_k < p.shape[-1]:
        p[ranked < ranked[..., top_k - 1, None]] = 0
    if top_p is not None and top_p < 1:
        p[..., 1:] *= p.cumsum(-1)[..., :-1] < top_p * p.sum(-1, keepdims=True)
    p[p < (min_p or 0)] = 0
    return np.take_along_axis(p / p.sum(-1, keepdims=True), order.argsort(-1), -1)


@op
def sample(
    logits: Any,
    uniform: Any,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Any:
    running = distribution(wide(logits), temperature, top_k, top_p, min_p).cumsum(-1)
    return (running > wide(uniform)[..., None] * running[..., -1:]).argmax(-1).astype(np.uint32)


def routing_scores(x: Array, score: str, bias: Any, groups: int | None, keep: int | None) -> tuple[Array, Array]:
    """Returns the experts' probabilities, and the scores that rank them, with NaN for those that are not eligible."""
    p = np.exp(x - x.max(-1, keepdims=True)) if score == "softmax" else 1 / (1 + np.exp(-x))
    p = p / p.sum(-1, keepdims=True) if score == "softmax" else p
    scores = p + (0 if bias is None else wide(bias))
    if groups:
        runs = scores.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
        runs[_best_first(np.sort(runs, -1)[..., -2:].sum(-1)).argsort(-1) >= (keep or 0)] = np.nan
    return p, scores


@op_with_several_results
def route(
    logits: Any,
    k: int,
    score: str = "softmax",
    bias: Any = None,
    groups: int | None = None,
    keep: int | None = None,
    normalise: bool = True,
    scale: float = 1.0,
) -> Any:
    p, scores = routing_scores(wide(logits), score, bias, groups, keep)
    ids = _best_first(scores)[..., :k]
    weights = np.where(np.isnan(p).any(-1, keepdims=True), np.nan, np.take_along_axis(p, ids, -1))
    return ids.astype(np.uint32), weights / (weights.sum(-1, keepdims=True) + 1e-20 if normalise else 1) * scale
