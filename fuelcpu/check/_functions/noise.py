"""Disturbs a result as a device's arithmetic might."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu.check._rules.arithmetic import limits, ulp

_CHUNK, _SIGNS = 1 << 14, 1 << 18
_DROPPED_BITS = np.uint64(48)


def compact(sizes: Any) -> Array:
    """The top 16 bits of each f64, which keep its range."""
    bits = np.array(np.nan_to_num(sizes, nan=0, posinf=1e300), np.float64).view(np.uint64)
    return np.asarray((bits + np.uint64(1 << 47)) >> _DROPPED_BITS, np.uint16)


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), _SIGNS + _CHUNK)


class Wobble(NamedTuple):
    """The error that arises inside an op."""

    deviations: Array
    """Each element's own, from `compact`."""
    shared: float
    """A relative one that they all have, as from a truncating accumulator."""

    def disturb(self, values: Array, gain: float, rng: np.random.Generator) -> None:
        flat, deviations = values.reshape(-1), self.deviations.reshape(-1)
        factor = 1 + gain * self.shared * rng.choice([-1, 1])
        for at in range(0, flat.size, _CHUNK):
            some, start = flat[at : at + _CHUNK], rng.integers(_SIGNS)
            sizes = (deviations[at : at + _CHUNK].astype(np.uint64) << _DROPPED_BITS).view(np.float64)
            some *= factor
            some += sizes * _signs()[start : start + len(some)] * gain


def round_somehow(values: Array, dtype: Dtype, gain: float, rng: np.random.Generator) -> None:
    """To a grid that is shifted at random in each of its cells, so that nearly equal values still err alike."""
    flat, fraction_bits = values.reshape(-1), int(limits(dtype).nmant)
    salt = rng.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
    for some in (flat[at : at + _CHUNK] for at in range(0, flat.size, _CHUNK)):
        bits = some.view(np.uint64)
        phase = (bits >> np.uint64(52 - fraction_bits)) * salt + (bits << np.uint64(12 + fraction_bits))
        some += phase.view(np.int64) * (gain * 2.0**-64) * ulp(some, dtype)
