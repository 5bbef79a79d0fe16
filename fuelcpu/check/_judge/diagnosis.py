"""Where a wrong result's failures cluster, and which known fault would explain them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import reference
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, is_float, wide
from fuelcpu.check._judge.scoring import score
from fuelcpu.check._judge.short_sums import FailingSums
from fuelcpu.check._judge.variants import rescaled, tf32_variants, variants
from fuelcpu.check._rules.arithmetic import PROFILES, Budget, Expectation, Profile, ulp
from fuelcpu.check._rules.expectations import values_of
from fuelcpu.check._rules.scores import for_rows
from fuelcpu.ops._registry import OPS

_ROWS_TRIED = 16
_TILES = (128, 64, 32, 16, 8, 4)


def _axis_names(op: str, rank: int) -> Sequence[str]:
    if rank == 4 and op and OPS[op].family == "attention":
        return "example", "head", "position", "channel"
    if rank == 4 and op in ("conv_transpose2d", "conv2d_backward_input", "max_pool2d", "conv2d"):
        return "example", "channel", "row", "column"
    return (
        [*(f"axis {axis} index" for axis in range(rank - 2)), "row", "column"][-rank:]
        if rank > 1
        else ["element"] * rank
    )


def clusters(op: str, failing: Array) -> list[str]:
    """Describes where the failing elements gather along each axis, such as in the last rows or at a tile's edge."""
    found, total = [], int(failing.sum())
    for axis, name in enumerate(_axis_names(op, failing.ndim)) if total else ():
        size = failing.shape[axis]
        hit = np.flatnonzero(failing.any(tuple(other for other in range(failing.ndim) if other != axis)))
        first, last = hit[0], hit[-1]
        # A few scattered failures would seem confined along every axis.
        confined = total * np.log(size / (last - first + 1)) > 8 + np.log(size)
        if first < last and total > 7 and (tile := next((t for t in _TILES if len(set(hit % t)) == 1), None)):
            found.append(f"only {name} {first % tile} of every {tile}, as at a tile's edge")
        elif confined and first == last:
            found.append(f"only {name} {first} of {size}" + ", the last" * int(last == size - 1))
        elif confined:
            end = f", the last {size - first}" if last == size - 1 else f", the first {last + 1}" * int(first == 0)
            found.append(f"only {name}s {first} to {last} of {size}{end}")
    return found


class Evidence:
    """A wrong result, or a piece of one, with the tests that tell which fault explains it.

    A sample of the elements is enough for that: `got_sample` of the device's values, and `expected_sample` of the right
    ones.
    """

    def __init__(self, whole: Array, place: tuple[Any, ...], value: Array, failing: Array) -> None:
        self.got, self.value, self.failing = whole[place], value, failing
        self.mirrored = whole.swapaxes(-1, -2)[place] if whole.ndim > 1 and whole.shape[-1] == whole.shape[-2] else None
        self.some = slice(None, None, max(value.size >> 16, 1) | 1)
        self.got_sample, self.expected_sample = self.sample(self.got), self.sample(value)

    def sample(self, x: Any) -> Array:
        return finite(np.ravel(x)[self.some])

    def distance(self, got_sample: Array, candidate: Array) -> float:
        """Returns the sum of the absolute differences, beyond what the result's final rounding explains."""
        rounding = ulp(got_sample, self.got.dtype) if is_float(self.got) else 0
        return float(np.maximum(np.abs(got_sample - candidate) - rounding / 2, 0).sum())

    def favours(self, got_sample: Array, candidate: Array, expected_sample: Array) -> bool:
        """Whether the device's values are over five times as close to `candidate` as to the right ones."""
        return self.distance(got_sample, candidate) < 0.2 * self.distance(got_sample, expected_sample)

    def cause_in_storing(self, unrounded: Any = None) -> str | None:
        """Looks for faults that any op may have as it stores its result: transposing, not writing, truncating."""
        got_sample, expected_sample, wrong = self.got_sample, self.expected_sample, self.got[self.failing][:4096]
        if self.mirrored is not None and (
            self.distance(self.sample(self.mirrored), expected_sample)
            < 0.2 * self.distance(got_sample, expected_sample)
        ):
            return "a transposed result"
        if len(stuck := np.unique(wide(wrong))) == 1 and len(np.unique(self.value[self.failing][:4096])) > 3:
            return f"elements that were never written: every wrong one is {stuck[0]}"
        if not is_float(self.got):
            return None
        unrounded = expected_sample if unrounded is None else self.sample(unrounded)
        return "truncation: the last rounding goes toward zero" if self._is_truncated(unrounded) else None

    def _is_truncated(self, unrounded: Array) -> bool:
        """Whether the values fall short by half an ulp, and a scale just under 1 does not explain that better."""
        inexact = unrounded != self.got_sample
        got, unrounded = self.got_sample[inexact], unrounded[inexact]
        spacing = ulp(got, self.got.dtype)
        shortfall = np.sign(unrounded) * (unrounded - got) / spacing
        if len(got) <= 15 or not 0.3 < np.median(shortfall) < 0.7 or np.mean(np.abs(shortfall - 0.5) < 1) <= 0.75:
            return False
        scaled = unrounded * np.mean(got[unrounded != 0] / unrounded[unrounded != 0])
        as_scaled, as_truncated = np.mean(np.abs(got - scaled) <= spacing / 2), np.mean(np.abs(shortfall - 0.5) <= 0.5)
        return not as_scaled > as_truncated + 0.02

    def wrong_scale(self) -> float | None:
        """Returns the factor by which the result is scaled, if that explains it.

        Some factor fits any single value, and the largest value may dominate the fit, so the others must fit too.
        """
        got_sample, expected_sample = self.got_sample, self.expected_sample
        factor, others = (
            float(got_sample @ expected_sample / (expected_sample @ expected_sample or 1)),
            np.abs(expected_sample) < np.abs(expected_sample).max(initial=0),
        )
        if not others.any() and np.count_nonzero(expected_sample) > 1:
            others = ~others
        fits = (
            self.favours(got_sample[some], factor * expected_sample[some], expected_sample[some])
            for some in (..., others)
        )
        return factor if abs(factor - 1) > 1e-3 and all(fits) else None

    def narrower_type(self) -> str | None:
        """Returns a cause if the result is the right one rounded to bf16 or f16."""
        for narrow in ("bf16", "f16") if self.got.itemsize > 2 else ():
            held = np.array_equal(self.got_sample, reference.cast(self.got_sample, narrow))
            if held and self.favours(
                self.got_sample, reference.cast(self.expected_sample, narrow), self.expected_sample
            ):
                return f"a narrower type: every value is a {narrow}. If that is the result's type, pass it uncast"
        return None


def other_profiles(profile: Profile) -> dict[str, Profile]:
    """Returns looser profiles to try, keyed by the advice to give if a result passes under them."""
    liberties = {"tensor_core": "narrow intermediates and a matrix unit's sums", "tf32": "TF32 operands"}
    return {
        f'it passes under profile="{name}", which allows {what}': PROFILES[name]
        for name, what in liberties.items()
        if (profile.gpu or not profile.tf32) and PROFILES[name] != profile
    }


def matching_variant(given: Arguments, index: int, seen: Evidence) -> str | None:
    """Returns the cause, if the result matches a variant of the call, such as one with a missing bias.

    Attention is costly, so its variants are computed only for some failing rows and some others.
    """
    got_sample, expected_sample, rows = seen.got_sample, seen.expected_sample, None
    if given.op == "attention" and (count := seen.got.shape[2]) > 4 * _ROWS_TRIED:
        failing = np.flatnonzero(seen.failing.any(tuple(axis for axis in range(seen.got.ndim) if axis != 2)))
        rows = np.union1d(failing[:: len(failing) // _ROWS_TRIED + 1], np.arange(0, count, count // _ROWS_TRIED))
        got_sample, expected_sample = (finite(x[:, :, rows]) for x in (seen.got, seen.value))

    def sampled(variant: Arguments) -> Array:
        value = values_of(variant if rows is None else for_rows(variant, rows))[index]
        return seen.sample(value) if rows is None else finite(value)

    for cause, variant in variants(given):
        if seen.favours(got_sample, sampled(variant), expected_sample):
            return cause
    if given.op == "attention" and math.prod(seen.got.shape[:3]) >= 4:
        slope = (sampled(rescaled(given, 1.02)) - expected_sample) / 0.02
        factor = 1 + float(np.vdot(got_sample - expected_sample, slope) / (np.vdot(slope, slope) or 1))
        if 0.02 < abs(factor - 1) < 1 and seen.favours(got_sample, sampled(rescaled(given, factor)), expected_sample):
            return f"a wrong scale of the scores: about {factor:.2f} times the expected one"
    return None


def likely_cause(given: Arguments, index: int, seen: Evidence, expected: Expectation, allowance: Any) -> str | None:
    """Tries the known faults in turn, and names the first that reproduces the device's values."""
    got, got_sample, expected_sample = seen.got, seen.got_sample, seen.expected_sample
    if (cause := seen.cause_in_storing(given["x"] if given.op == "cast" else None)) or not is_float(got):
        return cause
    if cause := matching_variant(given, index, seen):
        return cause
    sums = FailingSums(got, expected, allowance, seen.failing) if expected.terms else None
    if sums and (cause := sums.dropped_tail()):
        return cause
    if factor := seen.wrong_scale():
        return f"a wrong scale: it is {factor:.5g} times the expected result"
    for cause, variant in tf32_variants(given):
        if seen.favours(got_sample, seen.sample(values_of(variant)[index]), expected_sample):
            return cause
    if not expected.allowance:
        return None
    return seen.narrower_type() or (sums.narrow_accumulator() if sums else None)


def looser_profile(seen: Evidence, expected: Expectation, budget: Budget) -> str | None:
    """Returns advice that names a looser profile under which a sample of the result passes, if there is one."""
    for advice, profile in other_profiles(budget.profile).items() if expected.allowance else ():
        assert expected.allowance
        sampled = np.broadcast_to(expected.allowance(other := budget._replace(profile=profile)), seen.got.shape)
        some = expected._replace(value=expected.value.ravel()[seen.some], **expected.overrides(other))
        if score(seen.got.ravel()[seen.some], some, sampled.ravel()[seen.some], profile.flush_subnormals).holds:
            return advice
    return None
