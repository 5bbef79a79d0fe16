"""Many shapes never come again, so one runs eagerly at its first sight, if its like gave the eager bits."""

from collections.abc import Callable, Collection
from typing import Any

from fuelcpu.graph._arguments import Arguments
from fuelcpu.graph._memory import Memory

_MOST_SEEN = 512
_MOST_WATCHED_BYTES = 16 << 20  # Reading more, twice, could take as long as a trace.


class FirstSight(Exception):
    """The call is to run eagerly. Its one argument has the memory that plans take for constant."""


def watched(constants: list[Memory], call: Callable[[], Any]) -> Any:
    """The call may take a branch that no trace has, and write to them."""
    before = [memory.checksum() for memory in constants]
    try:
        return call()
    finally:
        for memory, old in zip(constants, before, strict=True):
            if memory.checksum() != old:
                memory.mark_changing()


class Sights:
    def __init__(self, memories: Collection[Memory]) -> None:
        self._writable = [memory for memory in memories if memory.writable]
        self._as_written: dict[Any, bool] = {}
        self._seen: set[Any] = set()

    def note_plan(self, given: Arguments, as_written: bool) -> None:
        """`as_written` is for a long plan that gives the eager function's very bits."""
        self._as_written[given.likeness] = as_written and self._as_written.get(given.likeness, True)

    def check(self, given: Arguments) -> None:
        if not self._as_written.get(given.likeness) or given.signature in self._seen:
            return
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(given.signature)
        constants = [memory for memory in self._writable if not memory.changing]
        if sum(len(memory.data) for memory in constants) <= _MOST_WATCHED_BYTES:
            raise FirstSight(constants)
