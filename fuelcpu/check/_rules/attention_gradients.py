"""Allowances for attention's gradients, from the errors of each probability and score, a few rows at a time.

With dP = grad v', D = sum(P dP) and dS = P (dP - D), the results are dS k, dS' q and P' grad. Every error below is
squared, since independent ones add so.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, rule
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum
from fuelcpu.check._rules.scores import Scores, relative_p_error, with_f32_scores

_SCORES_AT_ONCE = 1 << 15


def _total(x: Any) -> Any:
    return x.sum(-1, keepdims=True)


def _relative_sum_error(b: Budget, count: int) -> float:
    """Returns the error of a dot product of `count` terms, relative to sqrt(sum of their squares + its own square)."""
    return float(b.product_error(Sum(count, np.sqrt(count), 1.5))) + 4 * b.u


def _block_errors(b: Budget, scores: Scores, q: Array, k: Array, v: Array, grad: Array, queries: int) -> list[Any]:
    """Returns the squared errors of dq for these query rows, and the rows' share of the squared errors of dk and dv."""
    (dots, z), k_squares, of_keys, of_queries = (
        scores.of(q, k),
        k * k,
        _relative_sum_error(b, len(k)) ** 2,
        _relative_sum_error(b, queries) ** 2,
    )
    top = z.max(-1, keepdims=True, initial=-np.inf)
    p = np.nan_to_num(np.exp(z - top), copy=False)
    p /= np.maximum(_total(p), 1)
    p_squares, narrow, underflow = p * p, (3 * b.h) ** 2, (5 * b.subnormal_error) ** 2 * scores.visible
    sizes = np.fmax(dots * dots, np.where(p > 0, z, 0) ** 2) + scores.scale**2 * (q * q @ k_squares.T)

    # The two passes may sum a score in different orders. Both round it alike, so normalising cancels that part.
    p_error = p_squares * (
        relative_p_error(b, _relative_sum_error(b, q.shape[1]) * np.sqrt(sizes + 16)) ** 2 + of_keys + narrow
    )
    p_error += underflow * bool(b.h)
    if b.score_h:
        rounded = (
            np.minimum(p * relative_p_error(b, 4.5 * b.score_h * np.sqrt(np.maximum(sizes, finite(top) ** 2))), 1) ** 2
        )
        p_error += rounded * (1 - p) ** 2 + p_squares * np.maximum(_total(rounded) - rounded, 0)

    dp, dp_terms = grad @ v.T, grad * grad @ (v * v).T
    d = _total(p * dp)
    lead_squares, dp_error = (dp - d) ** 2, (_relative_sum_error(b, v.shape[1]) ** 2 + narrow) * dp * dp
    dp_error += _relative_sum_error(b, v.shape[1]) ** 2 * dp_terms
    ds_error = p_error * lead_squares + p_squares * dp_error
    # D may be taken from the rounded output.
    d_error = _total(ds_error) + (narrow + of_keys) * (_total((grad * (p @ v)) ** 2) + d * d)
    d_error += (narrow + of_keys) * _total(p_squares * dp_terms)
    ds_squares = p_squares * lead_squares
    ds_error += 2 * narrow * ds_squares + underflow * (1 + scores.scale**-2 if scores.scale else 1)
    return [
        scores.scale**2 * ((ds_error + of_keys * ds_squares) @ k_squares + d_error * (p @ k) ** 2),
        scores.scale**2 * ((ds_error + of_queries * ds_squares + p_squares * d_error).T @ (q * q)),
        (p_error + of_queries * p_squares).T @ (grad * grad),
    ]


@rule(ops.attention_backward)
def _backward(given: Arguments) -> list[Expectation]:
    values, (q, k, v, grad) = given.widened().run(), (finite(given[name]) for name in ("q", "k", "v", "grad"))
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    group, step = heads // max(k.shape[1], 1), max(_SCORES_AT_ONCE // max(keys, 1), 16)

    @lru_cache(1)
    def allowances(b: Budget) -> list[Any]:
        errors = dq, dk, dv = [np.zeros(x.shape) for x in values]
        for example, head, start in (
            (*at, start) for at in np.ndindex(batch, heads) for start in range(0, queries, step)
        ):
            rows = np.arange(start, min(start + step, queries))
            ours, shared = (example, head, rows), (example, head // group)
            scores = Scores(given, *ours)
            dq[ours], of_k, of_v = _block_errors(b, scores, q[ours], k[shared], v[shared], grad[ours], queries * group)
            dk[shared] += of_k
            dv[shared] += of_v
        own = _relative_sum_error(b, max(keys, queries * group)) + 2 * b.h
        return [np.sqrt(error) + own * np.abs(finite(x)) + b.tiny for error, x in zip(errors, values, strict=True)]

    def expectation(which: int, value: Array) -> Expectation:
        return Expectation(
            value, lambda b: allowances(b)[which], value.size // max(value.shape[-1], 1), overrides=with_f32_scores
        )

    return [expectation(which, value) for which, value in enumerate(values)]
