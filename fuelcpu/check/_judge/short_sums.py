"""Diagnoses faults in how a sum is added up: dropped terms, or a narrow accumulator.

Each fault is emulated on a few elements, and is named only if it reproduces the device's values.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu.check._arguments import finite, wide
from fuelcpu.check._matrix_units import PLAIN_LOOP, product_on
from fuelcpu.check._rules.arithmetic import Expectation, ulp

_MOST_PLACES, _FEWEST_PLACES, _STEPS = 32, 4, [1 << power for power in range(13)]
_NARROW = {"f16": PLAIN_LOOP.into_f16(), "bf16": PLAIN_LOOP._replace(kept=7)}


class FailingSums:
    """The terms and the errors of some failing elements.

    One element alone fits some fault by chance, so if very few fail, others are taken too.
    """

    def __init__(self, got: Array, expected: Expectation, allowance: Any, failing: Array) -> None:
        assert expected.terms
        most, places = min(expected.replays or _MOST_PLACES, _MOST_PLACES), np.flatnonzero(failing)
        places = places[:: max(-(-len(places) // most), 1)]
        if len(places) < _FEWEST_PLACES:
            places = np.union1d(places, np.linspace(0, got.size - 1, 2 * _FEWEST_PLACES, dtype=int))
        indices = (tuple(map(int, np.unravel_index(place, got.shape))) for place in places)
        self.terms, ours = [finite(expected.terms(at)[0]) for at in indices], wide(got.flat[places])
        self.errors = finite(ours - expected.value.flat[places])
        self._rounding = ulp(ours, got.dtype) / 2
        self.slack = np.broadcast_to(allowance, got.shape).flat[places] + self._rounding

    def _distance(self, changes: Any) -> float:
        """Returns the fraction of the errors that these changes to the sums leave unexplained."""
        left, whole = (np.maximum(np.abs(self.errors - finite(x)) - self._rounding, 0).sum() for x in (changes, 0))
        return float(left / whole) if whole else 1

    def dropped_tail(self) -> str | None:
        tails = Counter[int]()
        for terms, error, slack in zip(self.terms, self.errors, self.slack, strict=True):
            tails.update(np.flatnonzero(np.abs(terms[::-1].cumsum() + error) <= slack) + 1)
        tail, votes = min(tails.items(), key=lambda item: (-item[1], item[0]), default=(0, 0))
        if votes < 0.8 * len(self.terms) or not self._distance([-x[-tail:].sum() for x in self.terms]) < 0.2:
            return None
        return f"a dropped tail: each sum lacks its last {f'{tail} terms' if tail > 1 else 'term'}"

    def _narrow_sums(self, terms: Array) -> Iterator[tuple[str, Array]]:
        """Yields a description and the sums, for each way of adding the terms with f16 or bf16 rounding."""
        count = terms.shape[1]
        steps = {*_STEPS, *(-(-count // parts) for parts in range(2, 17))}
        for step in sorted(step for step in steps if step < count):
            parts = np.add.reduceat(terms, np.arange(0, count, step), 1)
            ones = np.ones((parts.shape[1], 1))
            for name, unit in _NARROW.items():
                rounded, where = wide(parts.astype(as_dtype(name))), f"{step} terms" if step > 1 else "term"
                for added in (parts, rounded):
                    yield f"the sum is rounded to {name} after every {where}", product_on(unit, added, ones)[:, 0]
                yield f"partial sums of {where} are rounded to {name}", rounded.sum(1)

    def narrow_accumulator(self) -> str | None:
        longest = max(map(len, self.terms))
        terms = np.array([np.pad(x, (0, longest - len(x))) for x in self.terms])
        exact = terms.sum(1)
        tried = ((self._distance(sums - exact), how) for how, sums in self._narrow_sums(terms))
        distance, how = min(tried, default=(1, ""))
        return f"a narrow accumulator: {how}" if len(terms) >= _FEWEST_PLACES and distance < 0.1 else None
