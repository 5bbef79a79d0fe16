"""Scores one result against its expectation, and gives the verdict."""

import math
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import reference
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu.check._arguments import is_float
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum, limits, ulp

_CHUNK, _CELLS = 1 << 15, 1 << 13
VAGUE = "rounding may be as large as the result, so a wrong one could pass; use inputs that cancel less"
UNLUCKY = "only an unlucky order of summation would err this much; try a shorter reduction, which has less room"


class Scores(NamedTuple):
    """The statistics of one result's errors, and the limits that they are held to."""

    ratios: Array
    """Each element's error, less its final rounding, over its allowance. It is infinite for a misplaced NaN or inf."""
    largest: float
    rms: float
    rms_limit: float
    bias: float
    """The mean error away from zero, in ulps. It counts only a narrow type's elements with small allowances."""
    bias_limit: float
    misplaced: int
    """How many NaNs and infinities are missing or unexpected."""
    vague: bool
    """Whether the errors are too large for a "pass" to mean anything, even if they are allowed.

    They are over 10% of the values. Or most allowances exceed half their values, and the result is `rough` or some
    allowance is infinite.
    """
    rough: bool = False
    """Whether the errors are over 1% of the values, allowed or not."""
    exact: bool = False
    """Whether the result had to be exact."""

    @property
    def within(self) -> bool:
        """Whether the largest ratio and the RMS ratio are within their limits."""
        return self.largest <= 1 and self.rms <= self.rms_limit

    @property
    def holds(self) -> bool:
        """Whether the bias is within its limit too, so that every test is met."""
        return self.within and abs(self.bias) <= self.bias_limit


def _non_finite_ratios(got: Array, value: Array, allowance: Array, largest: float) -> Any:
    overflows = np.isinf(got) & (np.sign(got) * value + allowance > largest)
    excused = (
        (got == value) | (np.isnan(got) & np.isnan(value)) | overflows | (np.isinf(allowance) & np.isfinite(value))
    )
    return np.where(excused, 0, np.inf)


def score(got: Array, expected: Expectation, allowance: Any, flushes: bool = False) -> Scores:
    """Scores an inexact result against these allowances. With `flushes`, a subnormal may have become zero."""
    info, ratios = limits(got.dtype), np.empty(got.size, np.float32)
    tiny, largest = float(info.tiny), float(info.max)
    flat = got.ravel(), expected.value.ravel(), np.broadcast_to(allowance, got.shape).ravel()
    squares = misplaced = 0.0
    counts, bias_sums, norms = np.zeros(_CELLS), np.zeros(_CELLS), np.zeros(4)
    for some in (slice(at, at + _CHUNK) for at in range(0, got.size, _CHUNK)):
        ours, value, allowed = (x[some].astype(np.float64, copy=False) for x in flat)
        value = value.clip(-largest, largest) if short_name(got.dtype) == "f8e4m3" else value
        spacing, errors = ulp(ours, got.dtype), ours - value
        excess = np.abs(errors) - spacing / 2
        if flushes:
            excess[(ours == 0) & (np.abs(value) < min(tiny, 2.0**-126) + allowed)] = 0
        ratio = np.where(excess > 0, np.minimum(excess / np.fmax(allowed, 0), 1e18), 0)
        if (non_finite := ~np.isfinite(errors)).any():
            ratio[non_finite] = _non_finite_ratios(ours[non_finite], value[non_finite], allowed[non_finite], largest)
            misplaced += np.isinf(ratio).sum()
            value, allowed = (
                np.where(non_finite, 0, value),
                np.where(non_finite & np.isfinite(value) & np.isinf(allowed), np.inf, np.where(non_finite, 0, allowed)),
            )
        ratios[some], squares = ratio, squares + np.square(ratio).sum()
        size = np.abs(value)
        norms += size.sum(), size[allowed > size / 2].sum(), excess[~non_finite].clip(0).sum(), np.isinf(allowed).sum()
        if got.itemsize < 4:
            counts_for_bias = (np.abs(value) >= tiny) & (allowed < 4 * spacing) & ~non_finite & (ratio < 4)
            away = (np.sign(value) * errors / spacing)[counts_for_bias]
            # Nearly equal values round alike, so all that lie between two neighbours in the type count as one.
            cells = value[counts_for_bias].view(np.int64) >> 52 - int(info.nmant) & _CELLS - 1
            counts += np.bincount(cells, minlength=_CELLS)
            bias_sums += np.bincount(cells, away, _CELLS)
    bias, bias_limit, means = 0.0, math.inf, bias_sums[counts > 0] / counts[counts > 0]
    if counts.sum() >= 256 and len(means) >= 16:
        bias, bias_limit = means.mean(), 0.25 + expected.extra_bias + 6 * means.std() / math.sqrt(len(means))
    independent = max(expected.independent or got.size, 1)
    rms_limit = expected.max_rms * math.sqrt(expected.nonzero_share) + 0.6 / math.sqrt(independent)
    total, hidden, error, unbounded = norms
    rough = bool(error > 0.01 * total)
    vague = bool((hidden > 0.75 * total and (rough or unbounded)) or error > 0.1 * total > 0)
    return Scores(
        ratios.reshape(got.shape), float(ratios.max(initial=0)), math.sqrt(squares / max(got.size, 1)),
        rms_limit, float(bias), bias_limit, int(misplaced), vague, rough,
    )  # fmt: skip


def score_exactly(got: Array, value: Array, signed_zeros: bool, flushes: bool) -> Scores:
    """Scores a result that must be exact. With `signed_zeros`, the signs of its zeros must match too."""
    if is_float(got):
        ours, value = got.astype(np.float64), reference.cast(value, got.dtype, short_name(got.dtype) == "f8e4m3")
        same = (ours == value) & ((np.signbit(ours) == np.signbit(value)) | (not signed_zeros))
        same |= (np.isnan(ours) & np.isnan(value)) | (flushes & (ours == 0) & (np.abs(value) < 2.0**-126))
    else:
        same = got == value
    ratios = np.where(same, np.float32(0), np.float32(np.inf))
    return Scores(ratios, float(ratios.max(initial=0)), 0, 1, 0, math.inf, 0, False, exact=True)


def worst_places(ratios: Array, count: int) -> list[tuple[int, ...]]:
    """Returns the indices of the `count` largest ratios, largest first."""
    flat = ratios.ravel()
    top = np.argpartition(-flat, count - 1)[:count] if count < flat.size else np.arange(flat.size)
    top = top[np.lexsort((top, -flat[top]))]
    return [tuple(map(int, np.unravel_index(at, ratios.shape))) for at in top]


def serial_extra(expected: Expectation, budget: Budget, at: tuple[int, ...], allowance: float) -> float:
    """Returns how much one element's allowance grows once its sums are replayed term by term."""
    if expected.replay:
        return max(expected.replay(budget, at) - allowance, 0)
    assert expected.terms
    every_sum = expected.terms(at)
    main, *others = (Sum.replayed(terms, budget.working) for terms in every_sum)
    balance = abs(np.sign(np.nan_to_num(every_sum[0])).sum()) / max(main.count, 1)
    own = budget.error(main) + budget.truncation(main.count, balance) * main.reach
    return float(max(own.item() - allowance, 0) + sum(other.drift.item() for other in others))


def _with_replays(expected: Expectation, budget: Budget, scores: Scores, allowance: Any) -> tuple[Any, Any]:
    """Replays the worst elements' sums. Returns a low and a high estimate of how much every allowance should grow."""
    places, extras = list[tuple[int, ...]](), list[float]()
    for at in worst_places(scores.ratios, expected.replays):
        places.append(at)
        extras.append(serial_extra(expected, budget, at, allowance[at]))
        if len(places) >= 8 and scores.ratios[at] * allowance[at] > 4 * (allowance[at] + extras[-1]):
            break  # This element fails by far, whatever the other replays show.
        if len(places) >= 8 and expected.replay and not any(extras[-8:]):
            break  # These elements are like the sample on which the allowances were measured.
    growths = np.nan_to_num([extra / allowance[at] for at, extra in zip(places, extras, strict=True)], nan=0, posinf=0)
    bounds = np.asarray(allowance * growths.min()), np.asarray(allowance * growths.max())
    for at, extra in zip(places, extras, strict=True):
        bounds[0][at] = bounds[1][at] = extra
    return bounds


class Judgement(NamedTuple):
    """The verdict on one result or one piece of it, with the scores and the allowances behind that."""

    verdict: str
    scores: Scores
    allowance: Any = 0.0
    advice: str | None = None


def judge(got: Array, expected: Expectation, budget: Budget, signed_zeros: bool) -> Judgement:
    """Gives the verdict on one result.

    If the errors exceed the allowances, the worst elements are replayed, which may widen them. A result that is still
    outside them is "inconclusive" if a lenient budget covers it, and otherwise fails.
    """
    flushes = budget.profile.flush_subnormals
    if not expected.allowance:
        value = np.where(expected.accepts(got, budget), got, expected.value) if expected.accepts else expected.value
        scores = score_exactly(got, value, signed_zeros, flushes and not signed_zeros)
        return Judgement("pass" if scores.holds else "fail", scores)
    allowed, expected = expected.allowance, expected if budget.h else expected._replace(extra_bias=0.0)
    expected = expected._replace(**expected.overrides(budget))
    allowance, most = np.broadcast_to(allowed(budget), got.shape), 0.0
    scores = score(got, expected, allowance, flushes)
    if not scores.within and not scores.misplaced and expected.replays:
        least, most = _with_replays(expected, budget, scores, allowance)
        allowance = allowance + least
        scores = score(got, expected, allowance, flushes)
    if scores.holds and (expected.lossy or not scores.vague):
        return Judgement("pass", scores, allowance)
    if scores.misplaced or abs(scores.bias) > scores.bias_limit:
        return Judgement("fail", scores, allowance)
    if not scores.within:
        lenient = budget._replace(lenient=True)
        largest = np.maximum(allowed(lenient) + most * (not expected.replay), allowance)
        if not score(got, expected._replace(**expected.overrides(lenient)), largest, flushes).within:
            return Judgement("fail", scores, allowance)
    return Judgement("inconclusive", scores, allowance, expected.advice(budget) or (VAGUE if scores.holds else UNLUCKY))
