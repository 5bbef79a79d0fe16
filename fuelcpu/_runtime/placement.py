"""Memory planning: gives each temporary an offset in one arena. Temporaries with disjoint lifetimes may share bytes."""

from typing import NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelMemoryError
from fuelcpu._core.native import ffi, lib, span_of

_ALIGNMENT = 64
_ALWAYS_SUITABLE_BYTES, _MOST_WASTE = 4 << 20, 4


class Placement:
    """The offsets of a program's temporaries, for one set of sizes."""

    def __init__(self, first: Array, last: Array, sizes: Array) -> None:
        """Takes each temporary's first step, last step and size in bytes, sorted by first step."""
        self.capacities, self.total_bytes = sizes, int(sizes.sum())
        if sizes.sum(dtype=float) >= 2**62:
            raise FuelMemoryError("its intermediates are too large to index")
        sizes = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        self.blocks = np.stack([first, last, sizes, sizes * 0], 1)
        """A row for each temporary: its first step, last step, aligned size and offset."""
        self.offsets = self.blocks[:, 3]
        changes = np.zeros(last.max(initial=0) + 2, np.int64)
        np.add.at(changes, first, sizes)
        np.subtract.at(changes, last + 1, sizes)
        self.peak_live_bytes = int(changes.cumsum().max())
        blocks = ffi.cast("fc_block *", span_of(self.blocks)[0])
        self.arena_bytes: int = lib.fc_place(blocks, len(sizes), self.peak_live_bytes)
        if self.arena_bytes < 0:
            raise FuelMemoryError("could not allocate memory to place its intermediates")

    def explain_excess(self, budget: int) -> tuple[int, str]:
        """For an error message: the first step whose temporary does not fit in the budget, and an explanation."""
        first, last, size, offset = self.blocks.T
        at = int(np.argmax(offset + size > budget))
        beside = (np.arange(len(size)) != at) & (first <= last[at]) & (first[at] <= last)
        order = np.argsort(offset[beside])
        ends = np.maximum.accumulate([0, *(offset + size)[beside][order]])
        largest = max(0, (np.minimum([*offset[beside][order], budget], budget) - ends).max())
        live = size[beside & (first <= first[at])].sum()
        needs = f"buffer t{at} needs {size[at]} bytes, {live} other bytes are live"
        return first[at], f"{needs}, and the largest free range is {largest} bytes"


class Temporaries(NamedTuple):
    """The lifetimes and sizes of a program's temporaries, in the order of their first steps.

    `formulas` has the index of each temporary's size among the values of the program's formulas.
    """

    first: Array
    last: Array
    formulas: Array
    varies: Array
    """Whether each of the program's formulas depends on the call."""
    budget: int | None

    def place(self, values: Array, exactly: bool) -> Placement:
        """Places the temporaries, given the values of the program's formulas.

        Unless `exactly` is true or there is a budget, sizes that vary get a quarter more room. A growing KV cache, or a
        stream of different lengths, then seldom needs a new placement.
        """
        if not exactly and self.budget is None:
            values = values + np.minimum(values // 4, 1 << 40) * self.varies
        return Placement(self.first, self.last, values[self.formulas])

    def can_reuse(self, placement: Placement, values: Array) -> bool:
        """Whether a placement can be reused: every temporary fits, and the arena is not far larger than is needed."""
        sizes = values[self.formulas]
        if (sizes > placement.capacities).any() or (self.budget is not None and placement.arena_bytes > self.budget):
            return False
        return placement.arena_bytes <= _ALWAYS_SUITABLE_BYTES or placement.total_bytes <= _MOST_WASTE * int(
            sizes.sum()
        )
