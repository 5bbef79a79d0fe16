"""Gives each temporary a place in one arena, shared with those whose lives do not meet its own."""

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelMemoryError
from fuelcpu._core.native import ffi, lib, span_of

_ALIGNMENT = 64


class Placement:
    def __init__(self, first: Array, last: Array, sizes: Array) -> None:
        """The steps that each lives from and to, sorted by the first, and its bytes."""
        if sizes.sum(dtype=float) >= 2**62:
            raise FuelMemoryError("its intermediates are too large to index")
        sizes = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        self.blocks = np.stack([first, last, sizes, sizes * 0], 1)
        """The first step, the last step, the size and the offset of each."""
        changes = np.zeros(last.max(initial=0) + 2, np.int64)
        np.add.at(changes, first, sizes)
        np.subtract.at(changes, last + 1, sizes)
        self.peak_live_bytes = int(changes.cumsum().max())
        blocks = ffi.cast("fc_block *", span_of(self.blocks)[0])
        self.arena_bytes: int = lib.fc_place(blocks, len(sizes), self.peak_live_bytes)
        if self.arena_bytes < 0:
            raise FuelMemoryError("could not allocate memory to place its intermediates")

    def excess(self, budget: int) -> tuple[int, str]:
        """The first step that needs more than the budget, and why."""
        first, last, size, offset = self.blocks.T
        at = int(np.argmax(offset + size > budget))
        beside = (np.arange(len(size)) != at) & (first <= last[at]) & (first[at] <= last)
        order = np.argsort(offset[beside])
        ends = np.maximum.accumulate([0, *(offset + size)[beside][order]])
        largest = max(0, (np.minimum([*offset[beside][order], budget], budget) - ends).max())
        live = size[beside & (first <= first[at])].sum()
        needs = f"buffer t{at} needs {size[at]} bytes, {live} other bytes are live"
        return first[at], f"{needs}, and the largest free range is {largest} bytes"
