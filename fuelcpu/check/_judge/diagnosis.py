"""Where a wrong result's failures cluster, and which known fault would explain them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import reference
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, is_float, wide
from fuelcpu.check._judge.scoring import score
from fuelcpu.check._judge.short_sums import Sums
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
    """A wrong result, or a piece of one. A sample of it is enough to tell the explanations apart."""

    def __init__(self, whole: Array, place: tuple[Any, ...], value: Array, failing: Array) -> None:
        self.got, self.value, self.failing = whole[place], value, failing
        self.mirrored = whole.swapaxes(-1, -2)[place] if whole.ndim > 1 and whole.shape[-1] == whole.shape[-2] else None
        self.some = slice(None, None, max(value.size >> 16, 1) | 1)
        self.ours, self.right = self.sample(self.got), self.sample(value)

    def sample(self, x: Any) -> Array:
        return finite(np.ravel(x)[self.some])

    def distance(self, ours: Array, candidate: Array) -> float:
        rounding = ulp(ours, self.got.dtype) if is_float(self.got) else 0
        return float(np.maximum(np.abs(ours - candidate) - rounding / 2, 0).sum())

    def favours(self, ours: Array, candidate: Array, right: Array) -> bool:
        return self.distance(ours, candidate) < 0.2 * self.distance(ours, right)

    def cause_in_storing(self, unrounded: Any = None) -> str | None:
        """Faults that any op may have at its end."""
        ours, right, wrong = self.ours, self.right, self.got[self.failing][:4096]
        if self.mirrored is not None and (
            self.distance(self.sample(self.mirrored), right) < 0.2 * self.distance(ours, right)
        ):
            return "a transposed result"
        if len(stuck := np.unique(wide(wrong))) == 1 and len(np.unique(self.value[self.failing][:4096])) > 3:
            return f"elements that were never written: every wrong one is {stuck[0]}"
        if not is_float(self.got):
            return None
        unrounded = right if unrounded is None else self.sample(unrounded)
        shortfall = (np.sign(unrounded) * (unrounded - ours) / ulp(ours, self.got.dtype))[unrounded != ours]
        if len(shortfall) > 15 and 0.3 < np.median(shortfall) < 0.7 and np.mean(np.abs(shortfall - 0.5) < 1) > 0.75:
            return "truncation: the last rounding goes toward zero"
        return None

    def wrong_scale(self) -> float | None:
        """Some factor fits any one value, so it must also fit the others where one outweighs them."""
        ours, right = self.ours, self.right
        factor, others = float(ours @ right / (right @ right or 1)), np.abs(right) < np.abs(right).max(initial=0)
        if not others.any() and np.count_nonzero(right) > 1:
            others = ~others
        fits = (self.favours(ours[some], factor * right[some], right[some]) for some in (..., others))
        return factor if abs(factor - 1) > 1e-3 and all(fits) else None

    def narrower_type(self) -> str | None:
        for narrow in ("bf16", "f16") if self.got.itemsize > 2 else ():
            held = np.array_equal(self.ours, reference.cast(self.ours, narrow))
            if held and self.favours(self.ours, reference.cast(self.right, narrow), self.right):
                return f"a narrower type: every value is a {narrow}. If that is the result's type, pass it uncast"
        return None


def other_profiles(profile: Profile) -> dict[str, Profile]:
    """Looser ones, by the advice to give if a result passes under them."""
    liberties = {"tensor_core": "narrow intermediates and a matrix unit's sums", "tf32": "TF32 operands"}
    return {
        f'it passes under profile="{name}", which allows {what}': PROFILES[name]
        for name, what in liberties.items()
        if (profile.gpu or not profile.tf32) and PROFILES[name] != profile
    }


def matching_variant(given: Arguments, index: int, seen: Evidence) -> str | None:
    """Attention is costly, so it is tried on some failing rows and some others."""
    ours, right, rows = seen.ours, seen.right, None
    if given.op == "attention" and (count := seen.got.shape[2]) > 4 * _ROWS_TRIED:
        failing = np.flatnonzero(seen.failing.any(tuple(axis for axis in range(seen.got.ndim) if axis != 2)))
        rows = np.union1d(failing[:: len(failing) // _ROWS_TRIED + 1], np.arange(0, count, count // _ROWS_TRIED))
        ours, right = (finite(x[:, :, rows]) for x in (seen.got, seen.value))

    def sampled(variant: Arguments) -> Array:
        value = values_of(variant if rows is None else for_rows(variant, rows))[index]
        return seen.sample(value) if rows is None else finite(value)

    for cause, variant in variants(given):
        if seen.favours(ours, sampled(variant), right):
            return cause
    if given.op == "attention" and math.prod(seen.got.shape[:3]) >= 4:
        slope = (sampled(rescaled(given, 1.02)) - right) / 0.02
        factor = 1 + float(np.vdot(ours - right, slope) / (np.vdot(slope, slope) or 1))
        if 0.02 < abs(factor - 1) < 1 and seen.favours(ours, sampled(rescaled(given, factor)), right):
            return f"a wrong scale of the scores: about {factor:.2f} times the expected one"
    return None


def likely_cause(given: Arguments, index: int, seen: Evidence, expected: Expectation, allowance: Any) -> str | None:
    """A fault is named only if making it gives the device's values."""
    got, ours, right = seen.got, seen.ours, seen.right
    if (cause := seen.cause_in_storing(given["x"] if given.op == "cast" else None)) or not is_float(got):
        return cause
    if cause := matching_variant(given, index, seen):
        return cause
    sums = Sums(got, expected, allowance, seen.failing) if expected.terms else None
    if sums and (cause := sums.dropped_tail()):
        return cause
    if factor := seen.wrong_scale():
        return f"a wrong scale: it is {factor:.5g} times the expected result"
    for cause, variant in tf32_variants(given):
        if seen.favours(ours, seen.sample(values_of(variant)[index]), right):
            return cause
    if not expected.allowance:
        return None
    return seen.narrower_type() or (sums.narrow_accumulator() if sums else None)


def looser_profile(seen: Evidence, expected: Expectation, budget: Budget) -> str | None:
    for advice, profile in other_profiles(budget.profile).items() if expected.allowance else ():
        assert expected.allowance
        sampled = np.broadcast_to(expected.allowance(other := budget._replace(profile=profile)), seen.got.shape)
        some = expected._replace(value=expected.value.ravel()[seen.some], **expected.under(other))
        if score(seen.got.ravel()[seen.some], some, sampled.ravel()[seen.some], profile.flush_subnormals).holds:
            return advice
    return None
