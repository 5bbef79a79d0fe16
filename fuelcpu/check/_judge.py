"""Holds one result to its expectation."""

import math
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import reference
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu.check._arguments import is_float
from fuelcpu.check._arithmetic import Budget, Expectation, Sum, limits, ulp

_CHUNK = 1 << 15


class Scores(NamedTuple):
    ratios: Array
    """Each element's error, less its last rounding, over its allowance. A misplaced NaN or infinity scores infinity."""
    largest: float
    rms: float
    rms_limit: float
    bias: float
    """The mean error away from zero, in ulps, over the elements where that says something."""
    bias_limit: float
    misplaced: int
    vague: bool
    """The allowances are as large as the values."""

    @property
    def within(self) -> bool:
        return self.largest <= 1 and self.rms <= self.rms_limit

    @property
    def holds(self) -> bool:
        return self.within and abs(self.bias) <= self.bias_limit


def _non_finite_ratios(got: Array, value: Array, allowance: Array, largest: float) -> Any:
    overflows = np.isinf(got) & (np.sign(got) * value + allowance > largest)
    excused = (
        (got == value) | (np.isnan(got) & np.isnan(value)) | overflows | (np.isinf(allowance) & np.isfinite(value))
    )
    return np.where(excused, 0, np.inf)


def score(got: Array, expected: Expectation, allowance: Any, flushes: bool = False) -> Scores:
    info, ratios = limits(got.dtype), np.empty(got.size, np.float32)
    tiny, largest = float(info.tiny), float(info.max)
    flat = got.ravel(), expected.value.ravel(), np.broadcast_to(allowance, got.shape).ravel()
    squares = misplaced = 0.0
    signed, norms = np.zeros(3), np.zeros(2)
    for some in (slice(at, at + _CHUNK) for at in range(0, got.size, _CHUNK)):
        ours, value, allowed = (x[some].astype(np.float64, copy=False) for x in flat)
        value = value.clip(-largest, largest) if short_name(got.dtype) == "f8e4m3" else value
        spacing, errors = ulp(ours, got.dtype), ours - value
        excess = np.abs(errors) - spacing / 2
        if flushes:
            excess[(ours == 0) & (np.abs(value) < min(tiny, 2.0**-126) + allowed)] = 0
        ratio = np.where(excess > 0, np.minimum(excess / np.fmax(allowed, 0), 1e18), 0)
        if (odd := ~np.isfinite(errors)).any():
            ratio[odd] = _non_finite_ratios(ours[odd], value[odd], allowed[odd], largest)
            misplaced += np.isinf(ratio).sum()
            value, allowed = (
                np.where(odd, 0, value),
                np.where(odd & np.isfinite(value) & np.isinf(allowed), np.inf, np.where(odd, 0, allowed)),
            )
        ratios[some], squares = ratio, squares + np.square(ratio).sum()
        norms += np.abs(value).sum(), np.fmax(allowed, 0).sum()
        if got.itemsize < 4:
            telling = (np.abs(value) >= tiny) & (allowed < 4 * spacing) & ~odd & (ratio < 4)
            away = (np.sign(value) * errors / spacing)[telling]
            signed += len(away), away.sum(), np.square(away).sum()
    count, bias, bias_limit = signed[0], 0.0, math.inf
    if count >= 256:
        bias = signed[1] / count
        bias_limit = 0.25 + 6 * math.sqrt(max(signed[2] / count - bias**2, 0) / count)
    independent = max(expected.independent or got.size, 1)
    return Scores(
        ratios.reshape(got.shape), float(ratios.max(initial=0)), math.sqrt(squares / max(got.size, 1)),
        0.4 + 0.6 / math.sqrt(independent), float(bias), bias_limit, int(misplaced), bool(norms[1] > norms[0] / 2 > 0),
    )  # fmt: skip


def score_exactly(got: Array, value: Array, signed_zeros: bool, flushes: bool) -> Scores:
    if is_float(got):
        ours, value = got.astype(np.float64), reference.cast(value, got.dtype, short_name(got.dtype) == "f8e4m3")
        same = (ours == value) & ((np.signbit(ours) == np.signbit(value)) | (not signed_zeros))
        same |= (np.isnan(ours) & np.isnan(value)) | (flushes & (ours == 0) & (np.abs(value) < 2.0**-126))
    else:
        same = got == value
    ratios = np.where(same, np.float32(0), np.float32(np.inf))
    return Scores(ratios, float(ratios.max(initial=0)), 0, 1, 0, math.inf, 0, False)


def worst_places(ratios: Array, count: int) -> list[tuple[int, ...]]:
    flat = ratios.ravel()
    top = np.argpartition(-flat, count - 1)[:count] if count < flat.size else np.arange(flat.size)
    top = top[np.lexsort((top, -flat[top]))]
    return [tuple(map(int, np.unravel_index(at, ratios.shape))) for at in top]


def _with_replays(expected: Expectation, budget: Budget, scores: Scores, allowance: Any) -> tuple[Any, Any]:
    """The least and the most that serial sums add to the allowances, as far as the worst elements show."""
    places = worst_places(scores.ratios, expected.replays)
    assert expected.terms
    extras = []
    for at in places:
        sums = [Sum.replayed(terms, budget.working) for terms in expected.terms(at)]
        extras.append(
            max(budget.error(sums[0]).item() - allowance[at], 0) + sum(other.drift.item() for other in sums[1:])
        )
    growths = np.nan_to_num([extra / allowance[at] for at, extra in zip(places, extras, strict=True)], nan=0, posinf=0)
    bounds = np.asarray(allowance * growths.min()), np.asarray(allowance * growths.max())
    for at, extra in zip(places, extras, strict=True):
        bounds[0][at] = bounds[1][at] = extra
    return bounds


class Judgement(NamedTuple):
    verdict: str
    scores: Scores
    allowance: Any = 0.0
    advice: str | None = None


def judge(got: Array, expected: Expectation, budget: Budget, signed_zeros: bool) -> Judgement:
    flushes = budget.profile.flush_subnormals
    if not expected.allowance:
        value = np.where(expected.accepts(got, budget), got, expected.value) if expected.accepts else expected.value
        scores = score_exactly(got, value, signed_zeros, flushes and not signed_zeros)
        return Judgement("pass" if scores.holds else "fail", scores)
    allowance, most = np.broadcast_to(expected.allowance(budget), got.shape), 0.0
    scores = score(got, expected, allowance, flushes)
    if not scores.within and not scores.misplaced and expected.replays:
        least, most = _with_replays(expected, budget, scores, allowance)
        allowance = allowance + least
        scores = score(got, expected, allowance, flushes)
    advice = expected.doubt(budget)
    if scores.misplaced or (not advice and abs(scores.bias) > scores.bias_limit):
        return Judgement("fail", scores, allowance)
    if scores.holds and scores.vague and not expected.coarse:
        advice = (
            advice or "rounding may be as large as the result, so a wrong one could pass; use inputs that cancel less"
        )
    if not scores.holds and not advice:
        if not score(got, expected, expected.allowance(budget._replace(any_order=True)) + most, flushes).within:
            return Judgement("fail", scores, allowance)
        advice = "only an unlucky order of summation would err this much; try a shorter reduction, which has less room"
    return Judgement("inconclusive" if advice else "pass", scores, allowance, advice)
