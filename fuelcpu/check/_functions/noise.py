"""Adds random errors to a result, like those of a device's arithmetic."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu.check._rules.arithmetic import limits, ulp

_CHUNK, _SIGNS = 1 << 14, 1 << 18
_DROPPED_BITS = np.uint64(48)


def compact(sizes: Any) -> Array:
    """Rounds each f64 to its top 16 bits, which saves memory and keeps the whole range."""
    bits = np.array(np.nan_to_num(sizes, nan=0, posinf=1e300), np.float64).view(np.uint64)
    return np.asarray((bits + np.uint64(1 << 47)) >> _DROPPED_BITS, np.uint16)


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), _SIGNS + _CHUNK)


class Noise(NamedTuple):
    """The error that arises inside one op, as noise to add to its result."""

    deviations: Array
    """The size of each element's own error, as `compact` stores it."""
    shared: float
    """A relative error that all the elements share, as from a truncating accumulator."""

    def disturb(self, values: Array, gain: float, rng: np.random.Generator) -> None:
        """Adds the errors to `values` in place, with random signs, at `gain` times their size."""
        flat, deviations = values.reshape(-1), self.deviations.reshape(-1)
        factor = 1 + gain * self.shared * rng.choice([-1, 1])
        for at in range(0, flat.size, _CHUNK):
            some, start = flat[at : at + _CHUNK], rng.integers(_SIGNS)
            sizes = (deviations[at : at + _CHUNK].astype(np.uint64) << _DROPPED_BITS).view(np.float64)
            some *= factor
            some += sizes * _signs()[start : start + len(some)] * gain


def round_randomly(values: Array, dtype: Dtype, gain: float, rng: np.random.Generator) -> None:
    """Adds a random error like that of rounding to `dtype`, times `gain`, in place.

    It rounds to a grid that is shifted at random in each of its cells, so nearly equal values still err alike.
    """
    flat, fraction_bits = values.reshape(-1), int(limits(dtype).nmant)
    salt = rng.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
    for some in (flat[at : at + _CHUNK] for at in range(0, flat.size, _CHUNK)):
        bits = some.view(np.uint64)
        phase = (bits >> np.uint64(52 - fraction_bits)) * salt + (bits << np.uint64(12 + fraction_bits))
        some += phase.view(np.int64) * (gain * 2.0**-64) * ulp(some, dtype)
