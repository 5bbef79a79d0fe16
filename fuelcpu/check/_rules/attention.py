"""Allowances for attention, computed without the score matrix.

Doubling every score squares the probabilities p, up to a factor for each row. So our own attention kernel can give the
sum of p^2 times any values, which is how independent errors add up.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, is_float, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum
from fuelcpu.check._rules.scores import LARGE_SCORES, Scores, relative_p_error, scale_of, windows, with_f32_scores
from fuelcpu.ops._types import is_several

_SCORE_OPTIONS = ("scale", "causal", "align", "window", "softcap", "alibi_slopes", "mask", "k_len", "sinks")


class _Attention:
    """One call's float64 result, and the statistics of each row that its error bounds are made of."""

    def __init__(self, given: Arguments) -> None:
        self.given, (q, k, v) = given, (wide(given[name]) for name in "qkv")
        self.options: dict[str, Any] = {
            name: wide(x) if is_float(x) else x for name in _SCORE_OPTIONS if (x := given.get(name)) is not None
        }
        self.scale = self.options.setdefault("scale", scale_of(given))
        self.out, self.lse = ops.attention(q, k, v, **self.options, return_lse=True)
        # The bounds need little precision, so they take f32 wherever its range and its scores' errors allow.
        largest, top = (max(float(np.abs(finite(x)).max(initial=0)) for x in xs) for xs in ((q, k, v), [self.lse]))
        self.dtype = np.float32 if 1e-6 < largest < 100 and top < 1e3 else np.float64
        self.q, self.k, self.v = (finite(x).astype(self.dtype, copy=False) for x in (q, k, v))
        self.keys, self.group = k.shape[2] if given.get("k_len") is None else given["k_len"], q.shape[1] // k.shape[1]
        self.doubled: dict[str, Any] = {
            name: 2 * x.astype(self.dtype) if is_float(x) else 2 * x if name in ("scale", "softcap") else x
            for name, x in self.options.items()
        }

        mean_square_key, lse = ops.attention(self.q, self.k, self.k**2, **self.doubled, return_lse=True)
        log_focus = np.minimum(finite(lse - 2 * self.lse), 0)[..., None]
        self.focus = np.exp(log_focus) * np.isfinite(self.lse)[..., None]
        """Each row's sum of p^2: 1 if one key has all the weight, and 1/n if n keys share it equally."""
        self.spread = abs(self.scale) * np.sqrt((self.q**2 * mean_square_key).sum(-1, keepdims=True, dtype=float))
        """The root of the sum of a score's squared terms, for the keys that have most of the row's weight."""
        _, first, end = windows(given, np.arange(q.shape[2]), self.keys)
        self.distance, self.count = 1 - log_focus, np.maximum(end - first, 1.0)
        """`distance` estimates how far those keys' scores lie below the log-sum-exp.

        `count` is how many keys a row sees.
        """
        self.score = np.abs(finite(self.lse)[..., None] + log_focus) + np.minimum(self.spread, 1 + self.distance)
        if self.options.keys() & {"softcap", "alibi_slopes"} or is_float(given["mask"]):
            self.score = self.score + 2 * self.spread  # The dot product may be larger than the score shows.

    def sum_p_squared_times(self, values: Array) -> Any:
        """Returns, for each row, the sum over the keys of p^2 times `values`."""
        return self.focus * ops.attention(self.q, self.k, values, **self.doubled)

    def product_error(self, b: Budget, total: Sum) -> Any:
        return b._replace(bf16_factors=bool(self.given.get("precision"))).product_error(total)

    def score_error(self, b: Budget) -> Any:
        """Returns the absolute error bound of a row's scores."""
        d = self.q.shape[-1]
        dot = self.product_error(b, Sum(d, np.sqrt(d) * self.spread, self.score + 2 * self.spread))
        # The few roundings of a peaked row are bounded, where many add up to a normal distribution's tail.
        narrow = np.minimum(1.4 * np.sqrt(1 + 1 / self.focus), 3) * b.score_h * np.hypot(self.score, self.spread)
        return dot + narrow + b.u * (8 + 2 * self.score + 3 * self.distance)

    def sum_error(self, b: Budget) -> Any:
        """Returns the relative error bound of a row's softmax denominator."""
        return b.error(Sum(self.count, 1.0, 1 + np.sqrt(self.focus))) + b.u * (8 + 3 * self.distance)

    def advice(self, b: Budget) -> str | None:
        large = self.score_error(b._replace(lenient=False)).max(initial=0) > 0.5
        return LARGE_SCORES if large else None

    def terms(self, at: tuple[int, ...]) -> list[Array]:
        """Returns the terms of three sums behind one output element.

        They are its own sum, and the softmax's numerator and denominator, both scaled to the size of the output.
        """
        example, head, row, channel = at
        keys, values = (wide(x[example, head // self.group]) for x in (self.k, self.v[..., channel]))
        scores = Scores(self.given, example, head, np.array([row]))
        p = finite(np.exp(scores.of(wide(self.q[example, head, [row]]), keys)[1][0] - self.lse[at[:3]]))[: self.keys]
        weights, values = p / (p.max(initial=0) or 1), values[: self.keys]
        total = weights.sum() or 1
        return [p * values, weights * values / total, weights * self.out[at] / total]


@rule(ops.attention)
def _forward(given: Arguments) -> list[Expectation]:
    if is_several(given["k_len"]):
        return _padded_batch(given)
    a = _Attention(given)
    out, squares = finite(a.out), a.sum_p_squared_times(a.v**2)
    # Taking the mean out first keeps this expansion from cancelling. A sink is a key whose value is 0.
    mean = a.v[:, :, : a.keys].sum(2, keepdims=True) / max(a.keys, 1) * (given["sinks"] is None)
    firsts, mean = a.sum_p_squared_times(a.v - mean), mean.repeat(a.group, 1)
    if a.v.size and np.abs(mean).max(initial=0) > a.v.std():
        centred = a.sum_p_squared_times((a.v - mean[:, :: a.group]) ** 2)
    else:
        centred = squares - 2 * mean * firsts - mean**2 * a.focus
    scatter = np.sqrt(
        np.maximum(centred - 2 * (out - mean) * firsts + (out - mean) ** 2 * a.focus, 0) + 1e-6 * np.abs(centred)
    )
    size, spread = np.abs(out), np.sqrt(squares)
    largest = np.abs(a.v[:, :, : a.keys]).max(2, keepdims=True, initial=0).repeat(a.group, 1)
    length = np.linalg.norm(a.v[:, :, : a.keys], axis=2, keepdims=True).repeat(a.group, 1)

    def allowance(b: Budget) -> Any:
        needs_tight_bound = b.lenient or b.operand_error or given.get("precision")
        magnitude = np.minimum(largest, np.sqrt(a.count) * spread) if needs_tight_bound else largest
        # However wrong its probabilities are, an output row stays within the range of the values.
        swayed = np.minimum(relative_p_error(b, 1.5 * a.score_error(b)) * scatter, 2 * largest)
        error = a.product_error(b, Sum(a.count, magnitude, size + spread)) + swayed + size * (a.sum_error(b) + b.h)
        if not b.h:
            return error
        # Subnormal probabilities err independently, except that equal ones round alike.
        underflow = 5 * np.minimum(length, np.sqrt(a.count) * largest) + a.count * np.abs(mean)
        return error + 3 * b.h * spread + b.subnormal_error * underflow

    rows = a.lse.size
    results = [Expectation(a.out, allowance, rows, a.terms, 8, advice=a.advice, overrides=with_f32_scores)]
    if given.get("return_lse"):
        results.append(
            Expectation(
                a.lse,
                lambda b: (2 * a.score_error(b) + a.sum_error(b) + b.h)[..., 0] + 4 * b.u * np.abs(finite(a.lse)),
                advice=a.advice,
            )
        )
    return results


def _joined(parts: Sequence[Expectation], join: Callable[[list[Any]], Array], rows: int | None) -> Expectation:
    """Combines the expectations of separate sequences into one, with `join` to concatenate their arrays."""
    return Expectation(
        join([part.value for part in parts]),
        lambda b: join([part.allowance(b) for part in parts if part.allowance]),
        rows,
        overrides=with_f32_scores,
        advice=lambda b: next(filter(None, (part.advice(b) for part in parts)), None),
    )


def _padded_batch(given: Arguments) -> list[Expectation]:
    """Treats each example as its own call, so that the contents of its padding cannot affect the allowances."""
    given.run()
    arrays = {name: np.asarray(given[name]) for name in "qkv"}
    if not (rows := math.prod(shape := arrays["q"].shape[:3])):
        return _forward(given.changed(k_len=None))
    if given["mask"] is not None:
        arrays["mask"] = np.broadcast_to(given["mask"], shape + arrays["k"].shape[2:3])
    examples = [
        _forward(given.changed(k_len=length, **{name: x[at, None] for name, x in arrays.items()}))
        for at, length in enumerate(np.broadcast_to(given["k_len"], shape[0]).tolist())
    ]
    return [_joined(parts, np.concatenate, rows) for parts in zip(*examples, strict=True)]


@rule(ops.paged_attention)
def _paged(given: Arguments) -> Expectation:
    """Gathers each sequence's keys and values from the cache, and applies the rule for dense attention."""
    q, table, ragged = np.asarray(given["q"]), np.asarray(given["block_table"]), given["query_lens"]
    ends = np.cumsum([0, *([] if ragged is None else np.asarray(ragged).tolist())])
    options: dict[str, Any] = {name: given[name] for name in ("scale", "softcap", "alibi_slopes", "sinks")} | {
        "causal": True,
        "window": (given["window"], None),
    }
    parts = []
    for at, length in enumerate(np.asarray(given["context_lens"]).tolist()):
        blocks, slots = np.divmod(np.arange(length), np.shape(given["k_cache"])[1])
        k, v = (
            np.asarray(given[name])[table[at, blocks], slots].swapaxes(0, 1)[None] for name in ("k_cache", "v_cache")
        )
        ours = q[at] if ragged is None else q[ends[at] : ends[at + 1]].swapaxes(0, 1)
        parts += _forward(Arguments("attention", (ours[None], k, v), options))

    def joined(arrays: list[Any]) -> Any:
        return np.concatenate(
            [
                np.empty((0, *q.shape[1:-1], np.shape(given["v_cache"])[3])),
                *(x if ragged is None else x[0].swapaxes(0, 1) for x in arrays),
            ]
        )

    return _joined(parts, joined, math.prod(q.shape[:-1]))
