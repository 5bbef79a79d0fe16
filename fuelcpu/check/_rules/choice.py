"""Rules for ops that choose indices. Where rounding could change a choice, either outcome passes."""

from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation
from fuelcpu.reference._choice import distribution, routing_scores


def chosen(values: Array, indices: Array) -> Array:
    """Gathers `values` at `indices` along the last axis, with NaN for an index that is out of range or repeated."""
    indices = indices.astype(np.int64)
    order = indices.argsort(-1, kind="stable")
    repeats = np.diff(np.take_along_axis(indices, order, -1), axis=-1, prepend=-1) == 0
    valid = (indices >= 0) & (indices < values.shape[-1]) & ~np.take_along_axis(repeats, order.argsort(-1), -1)
    return np.where(valid, np.take_along_axis(values, np.where(valid, indices, 0), -1), np.nan)


@rule(ops.top_k)
def _top_k(given: Arguments) -> list[Expectation]:
    """Accepts any indices that point to the right values, since PyTorch breaks ties in no fixed way."""
    values, indices = given.run_reference()
    return [Expectation(values), Expectation(indices, accepts=lambda got, b: chosen(wide(given["x"]), got) == values)]


@rule(ops.sample)
def _sample(given: Arguments) -> Expectation:
    logits, uniform, top_p, min_p = wide(given["logits"]), wide(given["uniform"]), given["top_p"], given["min_p"]

    def accepts(got: Array, b: Budget) -> Any:
        if not given["temperature"]:
            return chosen(logits, got[..., None])[..., 0] == np.fmax.reduce(logits, -1)
        slack, passes = 4 * b.u * np.sqrt(logits.shape[-1] + 256) + 2 * b.h, False
        for factor in (1 - slack, 1, 1 + slack):
            cuts = top_p and top_p * factor if top_p != 1 else 1, min_p and min(min_p / factor, 1)
            p = distribution(logits, given["temperature"], given["top_k"], *cuts)
            own, running = (chosen(x, got[..., None])[..., 0] for x in (p, p.cumsum(-1)))
            passes |= (own > 0) & (running - own - slack <= uniform) & (uniform < running + slack)
        return passes

    return Expectation(given.run_reference(), accepts=accepts)


@rule(ops.route)
def _route(given: Arguments) -> list[Expectation]:
    (ids, weights), logits = given.run_reference(), wide(given["logits"])
    p, scores = routing_scores(logits, *(given[name] for name in ("score", "bias", "groups", "keep")))
    roundoffs = 16 + np.sqrt(p.shape[-1]) + 4 * np.abs(finite(logits)).max(-1, keepdims=True)

    def error(b: Budget) -> Any:
        return roundoffs * max(b.u, 2.0**-24) + 3 * b.h

    def accepts(got: Array, b: Budget) -> Any:
        best = chosen(scores, ids)
        return (np.abs(chosen(scores, got) - best) <= error(b) * (chosen(p, ids) + np.abs(best)) + b.tiny) | np.isnan(
            weights
        )

    return [Expectation(ids, accepts=accepts), Expectation(weights, lambda b: error(b) * np.abs(weights) + 2.0**-126)]
