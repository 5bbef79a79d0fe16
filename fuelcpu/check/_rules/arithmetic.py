"""The error model that all rules share.

A `Profile` says what arithmetic a device may use. A `Budget` applies a profile to one dtype, and gives the unit
roundoffs and the error bounds for sums. An `Expectation` is what a rule returns: a result's float64 values, and a
function from a budget to each element's allowance, which is the most error that the element may have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, Dtype, short_name
from fuelcpu.check._matrix_units import UNITS, Unit
from fuelcpu.reference._common import rounding_errors


@dataclass(frozen=True)
class Profile:
    """The arithmetic that a device may use. Each field permits one shortcut, which widens the allowances.

    `Profile()` is "ieee": sums in f32 (f64 for f64 data) in any order, and functions as accurate as a maths library's.
    A check also takes the name of a profile: "ieee", "tensor_core", "tf32", "winograd", or a GPU such as "h100".

    - flush_subnormals: Subnormal inputs, intermediates and results may be flushed to zero.
    - truncating_accumulators: A product's accumulators may truncate, as a matrix unit's do. They are still f32, but fp8
      sums may keep 13 bits.
    - narrow_intermediates: Scores, probabilities and normalised values may be rounded to the inputs' type.
    - tf32: The f32 operands of products may be truncated to 10 fraction bits.
    - winograd: A 3x3 convolution may use Winograd's F(4x4), with the other shortcuts applied to its transforms. Every
      profile allows F(2x2).
    - gpu: A GPU's name. Products may then err only as that GPU's do, and attention must keep its scores in f32.
    - quantized_activations: The activations that a quantised weight multiplies may be rounded to 8 bits. None allows
      that unless accumulators truncate.
    """

    flush_subnormals: bool = False
    truncating_accumulators: bool = False
    narrow_intermediates: bool = False
    tf32: bool = False
    winograd: bool = False
    gpu: str | None = None
    quantized_activations: bool | None = None

    def __post_init__(self) -> None:
        if self.gpu is not None:
            scalars.one_of("gpu", self.gpu, UNITS)

    def __str__(self) -> str:
        return next((name for name, known in PROFILES.items() if known == self), repr(self))


PROFILES = {
    "ieee": Profile(),
    "tensor_core": Profile(True, True, True),
    "tf32": Profile(True, True, True, True),
    "winograd": Profile(winograd=True),
    **{gpu: Profile(True, True, True, "f32" in units, gpu=gpu) for gpu, units in UNITS.items()},
}
_LANES, _REPLAYED_AT_ONCE = 16, 1 << 15


def as_profile(profile: Any) -> Profile:
    return profile if isinstance(profile, Profile) else PROFILES[scalars.one_of("profile", profile, PROFILES)]


def limits(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def ulp(values: Array, dtype: Any) -> Any:
    """Returns the spacing of `dtype` at these float64 values, which is never less than that of its subnormals."""
    info = limits(dtype)
    power = (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    return np.clip(power, float(info.tiny), float(info.max)) * float(info.eps)


class Sum(NamedTuple):
    """The statistics that bound the rounding error of a sum of `count` terms t. Fields may be arrays, for many sums."""

    count: Any
    magnitude: Any
    """The sum of |t|."""
    reach: Any
    """How large the partial sums are likely to get: |sum t| + sqrt(sum t^2), or the largest prefix sum."""
    drift: Any = 0.0
    """Twice the largest error seen while adding the terms one by one in the working type, if that was done."""

    @classmethod
    def replayed(cls, terms: Array, working: Any) -> "Sum":
        """Measures the sums along the last axis, by adding up the terms one by one in the `working` type.

        The last axis is kept, with a size of 1. Terms that are not finite are left out.
        """
        *rows, count = terms.shape
        magnitude, squares, prefix, drift = np.zeros((4, *rows, 1))
        serial, lanes = np.zeros((*rows, 1), working), np.zeros((*rows, _LANES))
        lost = np.zeros((*rows, 1))
        step = _LANES * max(_REPLAYED_AT_ONCE // (_LANES * magnitude.size or 1), 16)
        for at in range(0, count, step):
            some = np.nan_to_num(terms[..., at : at + step].astype(np.float64), copy=False, posinf=0, neginf=0)
            serial = (rounded := np.concatenate([serial[..., -1:], some.astype(working)], -1)).cumsum(-1)
            lost = lost[..., -1:] + rounding_errors(rounded, serial).cumsum(-1, np.float64)
            prefix = np.maximum(prefix, np.abs(serial + lost).max(-1, keepdims=True))
            drift = np.maximum(drift, np.abs(lost).max(-1, keepdims=True))
            magnitude += np.abs(some).sum(-1, keepdims=True)
            squares += (some * some).sum(-1, keepdims=True)
            whole = some.shape[-1] // _LANES
            lanes += some[..., : whole * _LANES].reshape(*rows, whole, _LANES).sum(-2)
            lanes[..., : some.shape[-1] % _LANES] += some[..., whole * _LANES :]
        # If the signs repeat with a short period, each SIMD lane sums terms of one sign, so its partial sums are large.
        for sums in (lanes, lanes.reshape(*rows, 4, 4).sum(-2)):
            prefix = np.maximum(prefix, np.sqrt((sums * sums).mean(-1, keepdims=True)))
        spread = np.abs(lanes.sum(-1, keepdims=True)) + np.sqrt(squares)
        return cls(count, magnitude, np.maximum(spread, prefix), 2 * drift)


class Budget(NamedTuple):
    """A profile applied to data of one dtype: the roundoffs and error bounds that the rules' formulas are made of."""

    profile: Profile
    dtype: Dtype
    lenient: bool = False
    """Widens the bounds to cover what is correct but unlikely, such as an order of summation that groups like signs.

    A result that needs a lenient budget is "inconclusive".
    """
    result_dtype: Dtype | None = None
    """The dtype of the device's result, if that may differ from `dtype`."""
    bf16_factors: bool = False
    """The call itself lets the factors of its products be rounded to bf16."""

    @property
    def working(self) -> Any:
        """The type that a device computes and accumulates in: f64 for f64 data, and otherwise f32."""
        return np.float64 if self.dtype.itemsize == 8 else np.float32

    @property
    def u(self) -> float:
        """The unit roundoff of the working type.

        In f64 it is doubled, since the reference errs as much as the device.
        """
        return 2.0**-52 if self.working == np.float64 else 2.0**-24

    @property
    def h(self) -> float:
        """The unit roundoff of an intermediate that is rounded to the data's own narrow type, such as bf16.

        It is 0 if the data has 32 bits or more, or if the profile allows no narrow intermediates.
        """
        return (
            float(limits(self.dtype).epsneg) if self.profile.narrow_intermediates and self.dtype.itemsize < 4 else 0.0
        )

    @property
    def score_h(self) -> float:
        """The same as `h`, for attention's scores. It is 0 under a GPU's profile, which keeps them in f32."""
        return 0.0 if self.profile.gpu else self.h

    @property
    def result(self) -> Dtype:
        return self.result_dtype or self.dtype

    @property
    def units(self) -> list[Unit]:
        """The matrix units that products of this dtype may run on, least exact first. Empty if none is known."""
        profile, kind = self.profile, short_name(self.dtype)
        if profile.gpu:
            return [UNITS[profile.gpu][kind]] if kind in UNITS[profile.gpu] and (kind != "f32" or profile.tf32) else []
        is_fp8 = profile.truncating_accumulators and self.dtype.itemsize == 1
        return [UNITS[gpu][kind] for gpu in ("ada", "h100") if is_fp8 and kind in UNITS[gpu]]

    @property
    def unit(self) -> Unit | None:
        """The least exact of `units`, if there are any."""
        return next(iter(self.units), None)

    @property
    def flushes_f16(self) -> bool:
        return self.profile.gpu == "mi250" and self.dtype == np.float16

    @property
    def quantizes_activations(self) -> bool:
        asked = self.profile.quantized_activations
        return not self.profile.truncating_accumulators if asked is None else asked

    @property
    def tiny(self) -> float:
        """The absolute error that underflow can give an intermediate, even if subnormals are flushed to zero.

        The subnormals of f16 are normal numbers in the working type, and so are not flushed.
        """
        return max(float(limits(self.working).tiny), 2 * self.subnormal_error)

    @property
    def subnormal_error(self) -> float:
        """The absolute error of rounding an intermediate to a subnormal, without flushing: half their spacing.

        For a GPU that flushes f16's subnormals, it is the smallest normal number instead.
        """
        return float(limits(self.dtype if self.h else self.working).tiny) * (self.flushes_f16 or self.h or self.u)

    @property
    def operand_error(self) -> float:
        """The relative error of a multiplication whose operands are truncated to TF32 or rounded to bf16, or 0."""
        if self.bf16_factors:
            return 2.0**-7
        return 2.0**-9 if self.profile.tf32 and self.dtype == np.float32 else 0.0

    def error(self, total: Sum) -> Any:
        """Returns the error bound of a sum in the working type: 2 u sqrt(count) reach, plus the measured drift."""
        # No partial sum can pass the sum of the terms of one sign.
        reach = (np.maximum(total.magnitude, total.reach) + total.reach) / 2 if self.lenient else total.reach
        error = 2 * self.u * np.sqrt(total.count) * reach
        # Where a partial sum may overflow, anything goes.
        return np.where(total.magnitude > np.float64(limits(self.working).max), np.inf, error + total.drift)

    def underflow(self, count: Any) -> Any:
        """Returns the absolute error that underflow can add to a sum of `count` products."""
        return count * float(limits(self.working).tiny) * (1 if self.profile.flush_subnormals else self.u)

    def truncation(self, count: Any, balance: Any) -> Any:
        """Returns the error that a matrix unit's truncation adds to a sum, as a fraction of `Sum.reach`.

        `balance` is 1 if the terms share a sign, and near 0 if the errors of truncating them cancel. The errors of
        truncating the running sum never cancel.
        """
        if self.unit and self.unit.has_short_accumulator:
            return 2.0**-self.unit.kept * (4 + 8 * balance)
        return self.profile.truncating_accumulators * self.u * count * (0.25 + balance)

    def product_error(self, total: Sum) -> Any:
        """Returns the error bound of a dot product: `error`, plus underflow, narrowed operands and truncation."""
        error = self.error(total) + self.underflow(total.count)
        if not (self.profile.truncating_accumulators or self.operand_error):
            return error
        balance = np.fmin(np.divide(total.reach, total.magnitude), 1)
        cut = self.operand_error * (np.minimum(total.magnitude, 2 * total.reach) + 1.5 * balance * total.reach)
        return error + cut + self.truncation(total.count, balance) * total.reach


class Expectation(NamedTuple):
    """One result's float64 values, and how far a device may be from them before its last rounding."""

    value: Array
    allowance: Callable[[Budget], Any] | None = None
    """Gives each element's absolute error bound under a budget. It is None for a result that must be exact."""
    independent: int | None = None
    """How many of the elements have independent errors, if not all do. Fewer make the limit on the RMS looser."""
    terms: Callable[[tuple[int, ...]], Sequence[Array]] | None = None
    """Gives the terms of each sum behind the element at an index, with the main sum first.

    Adding them up one by one (a replay) costs too much for `allowance`, so the judge does it for the worst elements.
    """
    replays: int = 0
    """How many elements the judge can afford to replay."""
    lossy: bool = False
    """Whether the op is meant to be inexact, so that allowances as large as its values still give a "pass"."""
    advice: Callable[[Budget], str | None] = lambda budget: None
    """Gives the advice for an "inconclusive" verdict, if the rule has better advice than the judge's default."""
    accepts: Callable[[Array, Budget], Any] | None = None
    """For an exact result with several right answers, such as ties: marks the device's elements that are right too."""
    max_rms: float = 0.4
    """The limit on the RMS of the ratios of error to allowance, for a result with many elements."""
    nonzero_share: float = 1.0
    """The fraction of the elements that `max_rms` applies to. The others are sums of zeros, and have no error."""
    extra_bias: float = 0.0
    """How much more bias, in ulps, is allowed because the elements share narrow intermediates or truncated sums."""
    overrides: Callable[[Budget], dict[str, Any]] = lambda budget: {}
    """Gives new values, by name, for the fields that depend on the budget."""
    replay: Callable[[Budget, tuple[int, ...]], float] | None = None
    """Gives one element's allowance by summing it in each way that a correct device might. It replaces `terms`."""
