"""What arithmetic a device is entitled to, and what that can cost a sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, Dtype


@dataclass(frozen=True)
class Profile:
    """With no liberty, this is "ieee": sums in the working type in any order, and library-grade functions."""

    __module__ = "fuelcpu.check"

    flush_subnormals: bool = False
    truncating_accumulators: bool = False
    """They are still f32."""
    narrow_intermediates: bool = False
    """Scores, probabilities and normalised values may be rounded to the inputs' type."""
    tf32: bool = False
    """The f32 operands of products may be cut to 10 fraction bits."""

    def __str__(self) -> str:
        return next((name for name, known in PROFILES.items() if known == self), repr(self))


PROFILES = {"ieee": Profile(), "tensor_core": Profile(True, True, True), "tf32": Profile(True, True, True, True)}


def as_profile(profile: Any) -> Profile:
    return profile if isinstance(profile, Profile) else PROFILES[scalars.one_of("profile", profile, PROFILES)]


def limits(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def ulp(values: Array, dtype: Any) -> Any:
    """The spacing of `dtype` at these float64 values, and its subnormal spacing at the least."""
    info = limits(dtype)
    power = (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    return np.clip(power, float(info.tiny), float(info.max)) * float(info.eps)


class Sum(NamedTuple):
    """What bounds the error of sums of `count` terms t."""

    count: Any
    magnitude: Any
    """The sum of |t|."""
    reach: Any
    """How large partial sums are likely to get: |sum t| + sqrt(sum t^2), or the largest prefix."""
    drift: Any = 0.0
    """Twice the largest error along a serial sum, where one has been replayed."""

    @classmethod
    def replayed(cls, terms: Array, working: Any) -> "Sum":
        """Along the last axis, which is kept with a size of 1. Terms that are not finite are left out."""
        terms = np.where(np.isfinite(terms), terms, 0)
        prefixes, rounded = terms.cumsum(-1), terms.astype(working)
        exact = rounded.cumsum(-1, np.longdouble if working == np.float64 else np.float64)
        drift, prefix = (np.abs(x).max(-1, keepdims=True, initial=0) for x in (rounded.cumsum(-1) - exact, prefixes))
        spread = np.abs(terms.sum(-1, keepdims=True)) + np.sqrt((terms * terms).sum(-1, keepdims=True))
        return cls(
            terms.shape[-1], np.abs(terms).sum(-1, keepdims=True), np.maximum(spread, prefix), 2 * drift.astype(float)
        )


class Budget(NamedTuple):
    """A profile, as it applies to data of one dtype."""

    profile: Profile
    dtype: Dtype
    any_order: bool = False
    accumulator: Any = None
    """A narrower type than the working one, to test that as a cause."""

    @property
    def working(self) -> Any:
        return np.float64 if self.dtype.itemsize == 8 else np.float32

    @property
    def u(self) -> float:
        """The unit roundoff. In f64 it is doubled, since the reference errs as much."""
        return 2.0**-52 if self.working == np.float64 else 2.0**-24

    @property
    def h(self) -> float:
        """The roundoff of a narrow intermediate."""
        return (
            float(limits(self.dtype).epsneg) if self.profile.narrow_intermediates and self.dtype.itemsize < 4 else 0.0
        )

    @property
    def tiny(self) -> float:
        """What underflow can cost an intermediate."""
        return float(limits(self.dtype if self.h else self.working).tiny)

    @property
    def cut(self) -> float:
        """The relative error of a product of two TF32 operands."""
        return 2.0**-9 if self.profile.tf32 and self.dtype == np.float32 else 0.0

    def error(self, total: Sum) -> Any:
        u = float(limits(self.accumulator).epsneg) if self.accumulator else self.u
        error = (
            2 * u * np.sqrt(total.count) * (np.maximum(total.magnitude, total.reach) if self.any_order else total.reach)
        )
        if self.profile.truncating_accumulators:
            error = error + u * total.count * total.reach
        # Where a partial sum may overflow, anything goes.
        return np.where(total.magnitude > np.float64(limits(self.working).max), np.inf, error + total.drift)

    def product_error(self, total: Sum) -> Any:
        error = self.error(total) + total.count * float(limits(self.working).tiny) * (
            1 if self.profile.flush_subnormals else self.u
        )
        return error + self.cut * np.minimum(total.magnitude, 2 * total.reach) if self.cut else error


class Expectation(NamedTuple):
    """One result's float64 values, and how far a device may be from them before its last rounding."""

    value: Array
    allowance: Callable[[Budget], Any] | None = None
    """None for a result that must be exact."""
    independent: int | None = None
    """How many of the errors are independent, if not all."""
    terms: Callable[[tuple[int, ...]], Sequence[Array]] | None = None
    """The terms of the sums behind one element, main one first, where `allowance` could not afford to replay them."""
    replays: int = 0
    """For how many elements that is affordable."""
    coarse: bool = False
    """The op is meant to be inexact, so allowances as large as its values are no cause for doubt."""
    doubt: Callable[[Budget], str | None] = lambda budget: None
    """Why the allowance cannot be trusted, if it cannot."""
    accepts: Callable[[Array, Budget], Any] | None = None
    """Of an exact result, the elements that are as good as the value."""
