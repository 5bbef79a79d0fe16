"""What arithmetic a device is entitled to, and what that can cost a sum."""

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
    """With no liberty, this is "ieee": sums in the working type in any order, and library-grade functions."""

    flush_subnormals: bool = False
    truncating_accumulators: bool = False
    """They are still f32."""
    narrow_intermediates: bool = False
    """Scores, probabilities and normalised values may be rounded to the inputs' type."""
    tf32: bool = False
    """The f32 operands of products may be cut to 10 fraction bits."""
    winograd: bool = False
    """A 3x3 convolution may use F(4x4), with the other liberties taken on its transforms. F(2x2) needs no leave."""
    gpu: str | None = None
    """Products may err only as this GPU's do, and attention keeps its scores in f32."""
    quantized_activations: bool | None = None
    """What a quantised weight multiplies may be rounded to 8 bits. None allows it unless accumulators truncate."""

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
        # A vector's lanes gather terms of like sign, if the signs have a short period.
        for sums in (lanes, lanes.reshape(*rows, 4, 4).sum(-2)):
            prefix = np.maximum(prefix, np.sqrt((sums * sums).mean(-1, keepdims=True)))
        spread = np.abs(lanes.sum(-1, keepdims=True)) + np.sqrt(squares)
        return cls(count, magnitude, np.maximum(spread, prefix), 2 * drift)


class Budget(NamedTuple):
    """A profile, as it applies to data of one dtype."""

    profile: Profile
    dtype: Dtype
    lenient: bool = False
    """For what is honest but unlikely, such as an order of summation that groups like signs."""
    result_dtype: Dtype | None = None
    """The type that the device gave, if that may be another."""
    bf16_factors: bool = False
    """The call itself lets the factors of its products be rounded to bf16."""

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
    def score_h(self) -> float:
        """The roundoff of attention's scores."""
        return 0.0 if self.profile.gpu else self.h

    @property
    def result(self) -> Dtype:
        return self.result_dtype or self.dtype

    @property
    def units(self) -> list[Unit]:
        """The matrix units that products of this type may run on, if those are known, from the least exact."""
        profile, kind = self.profile, short_name(self.dtype)
        if profile.gpu:
            return [UNITS[profile.gpu][kind]] if kind in UNITS[profile.gpu] and (kind != "f32" or profile.tf32) else []
        is_fp8 = profile.truncating_accumulators and self.dtype.itemsize == 1
        return [UNITS[gpu][kind] for gpu in ("ada", "h100") if is_fp8 and kind in UNITS[gpu]]

    @property
    def unit(self) -> Unit | None:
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
        """What underflow can cost an intermediate. f16's subnormals are normal in the working type, and so are kept."""
        return max(float(limits(self.working).tiny), 2 * self.gap)

    @property
    def gap(self) -> float:
        """The same where nothing is flushed: half the spacing of subnormals."""
        return float(limits(self.dtype if self.h else self.working).tiny) * (self.flushes_f16 or self.h or self.u)

    @property
    def cut(self) -> float:
        """The relative error of a product of two operands that are cut to TF32 or rounded to bf16."""
        if self.bf16_factors:
            return 2.0**-7
        return 2.0**-9 if self.profile.tf32 and self.dtype == np.float32 else 0.0

    def error(self, total: Sum) -> Any:
        # No partial sum can pass the sum of the terms of one sign.
        reach = (np.maximum(total.magnitude, total.reach) + total.reach) / 2 if self.lenient else total.reach
        error = 2 * self.u * np.sqrt(total.count) * reach
        # Where a partial sum may overflow, anything goes.
        return np.where(total.magnitude > np.float64(limits(self.working).max), np.inf, error + total.drift)

    def underflow(self, count: Any) -> Any:
        return count * float(limits(self.working).tiny) * (1 if self.profile.flush_subnormals else self.u)

    def truncation(self, count: Any, balance: Any) -> Any:
        """What a matrix unit's cuts cost, over the reach.

        `balance` is 1 if the terms share a sign, and near 0 if their cuts cancel. Those of the sum never do.
        """
        if self.unit and self.unit.is_short:
            return 2.0**-self.unit.kept * (4 + 8 * balance)
        return self.profile.truncating_accumulators * self.u * count * (0.25 + balance)

    def product_error(self, total: Sum) -> Any:
        error = self.error(total) + self.underflow(total.count)
        if not (self.profile.truncating_accumulators or self.cut):
            return error
        balance = np.fmin(np.divide(total.reach, total.magnitude), 1)
        cut = self.cut * (np.minimum(total.magnitude, 2 * total.reach) + 1.5 * balance * total.reach)
        return error + cut + self.truncation(total.count, balance) * total.reach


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
    """What to advise if the verdict is "inconclusive", where the op knows better than the judge."""
    accepts: Callable[[Array, Budget], Any] | None = None
    """Of an exact result, the elements that are as good as the value."""
    typical: float = 0.4
    """The most that the RMS of many errors may be of their allowances."""
    live: float = 1.0
    """The share of the elements that `typical` speaks of. The others are sums of zeros."""
    lean: float = 0.0
    """How far, in ulps, narrow intermediates that the elements share may move their mean."""
    under: Callable[[Budget], dict[str, Any]] = lambda budget: {}
    """The fields that depend on the budget."""
    replay: Callable[[Budget, tuple[int, ...]], float] | None = None
    """One element's allowance from summing it in the honest ways, in place of what its `terms` give."""
