"""Holds one result to its expectation."""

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
    """The errors are a tenth of the values. Or they are not small, and most allowances are as large as the values."""
    rough: bool = False
    """The errors are over a hundredth of the values, however that is allowed."""
    exact: bool = False
    """No error was allowed."""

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
    counts, leans, norms = np.zeros(_CELLS), np.zeros(_CELLS), np.zeros(4)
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
        size = np.abs(value)
        norms += size.sum(), size[allowed > size / 2].sum(), excess[~odd].clip(0).sum(), np.isinf(allowed).sum()
        if got.itemsize < 4:
            telling = (np.abs(value) >= tiny) & (allowed < 4 * spacing) & ~odd & (ratio < 4)
            away = (np.sign(value) * errors / spacing)[telling]
            # Nearly equal values round alike, so all that lie between two neighbours in the type count as one.
            cells = value[telling].view(np.int64) >> 52 - int(info.nmant) & _CELLS - 1
            counts += np.bincount(cells, minlength=_CELLS)
            leans += np.bincount(cells, away, _CELLS)
    bias, bias_limit, means = 0.0, math.inf, leans[counts > 0] / counts[counts > 0]
    if counts.sum() >= 256 and len(means) >= 16:
        bias, bias_limit = means.mean(), 0.25 + expected.lean + 6 * means.std() / math.sqrt(len(means))
    independent = max(expected.independent or got.size, 1)
    rms_limit = expected.typical * math.sqrt(expected.live) + 0.6 / math.sqrt(independent)
    total, hidden, error, unbounded = norms
    rough = bool(error > 0.01 * total)
    vague = bool((hidden > 0.75 * total and (rough or unbounded)) or error > 0.1 * total > 0)
    return Scores(
        ratios.reshape(got.shape), float(ratios.max(initial=0)), math.sqrt(squares / max(got.size, 1)),
        rms_limit, float(bias), bias_limit, int(misplaced), vague, rough,
    )  # fmt: skip


def score_exactly(got: Array, value: Array, signed_zeros: bool, flushes: bool) -> Scores:
    if is_float(got):
        ours, value = got.astype(np.float64), reference.cast(value, got.dtype, short_name(got.dtype) == "f8e4m3")
        same = (ours == value) & ((np.signbit(ours) == np.signbit(value)) | (not signed_zeros))
        same |= (np.isnan(ours) & np.isnan(value)) | (flushes & (ours == 0) & (np.abs(value) < 2.0**-126))
    else:
        same = got == value
    ratios = np.where(same, np.float32(0), np.float32(np.inf))
    return Scores(ratios, float(ratios.max(initial=0)), 0, 1, 0, math.inf, 0, False, exact=True)


def worst_places(ratios: Array, count: int) -> list[tuple[int, ...]]:
    flat = ratios.ravel()
    top = np.argpartition(-flat, count - 1)[:count] if count < flat.size else np.arange(flat.size)
    top = top[np.lexsort((top, -flat[top]))]
    return [tuple(map(int, np.unravel_index(at, ratios.shape))) for at in top]


def serial_extra(expected: Expectation, budget: Budget, at: tuple[int, ...], allowance: float) -> float:
    """What replaying one element's sums adds to its allowance."""
    if expected.replay:
        return max(expected.replay(budget, at) - allowance, 0)
    assert expected.terms
    every_sum = expected.terms(at)
    main, *others = (Sum.replayed(terms, budget.working) for terms in every_sum)
    balance = abs(np.sign(np.nan_to_num(every_sum[0])).sum()) / max(main.count, 1)
    own = budget.error(main) + budget.truncation(main.count, balance) * main.reach
    return float(max(own.item() - allowance, 0) + sum(other.drift.item() for other in others))


def _with_replays(expected: Expectation, budget: Budget, scores: Scores, allowance: Any) -> tuple[Any, Any]:
    """The least and the most that serial sums add to the allowances, as far as the worst elements show."""
    places, extras = list[tuple[int, ...]](), list[float]()
    for at in worst_places(scores.ratios, expected.replays):
        places.append(at)
        extras.append(serial_extra(expected, budget, at, allowance[at]))
        if len(places) >= 8 and scores.ratios[at] * allowance[at] > 4 * (allowance[at] + extras[-1]):
            break  # The rest cannot save it.
        if len(places) >= 8 and expected.replay and not any(extras[-8:]):
            break  # They are like the sample, on which the allowances were measured.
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
    allowed, expected = expected.allowance, expected if budget.h else expected._replace(lean=0.0)
    expected = expected._replace(**expected.under(budget))
    allowance, most = np.broadcast_to(allowed(budget), got.shape), 0.0
    scores = score(got, expected, allowance, flushes)
    if not scores.within and not scores.misplaced and expected.replays:
        least, most = _with_replays(expected, budget, scores, allowance)
        allowance = allowance + least
        scores = score(got, expected, allowance, flushes)
    if scores.holds and (expected.coarse or not scores.vague):
        return Judgement("pass", scores, allowance)
    if scores.misplaced or abs(scores.bias) > scores.bias_limit:
        return Judgement("fail", scores, allowance)
    if not scores.within:
        lenient = budget._replace(lenient=True)
        largest = np.maximum(allowed(lenient) + most * (not expected.replay), allowance)
        if not score(got, expected._replace(**expected.under(lenient)), largest, flushes).within:
            return Judgement("fail", scores, allowance)
    return Judgement("inconclusive", scores, allowance, expected.doubt(budget) or (VAGUE if scores.holds else UNLUCKY))
