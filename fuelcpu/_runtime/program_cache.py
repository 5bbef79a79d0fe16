"""The programs of one function or graph. Most need one or two, and more are made only where a guard fails."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from fuelcpu._runtime.program import BoundProgram, Program

_MOST_PROGRAMS, _MOST_BINDINGS = 64, 16
_ALWAYS_KEPT, _MOST_OWN_BYTES = 4, 16 << 20


class HasProgram(Protocol):
    """What a front end keeps with a program, such as the structure of its results."""

    @property
    def program(self) -> Program: ...


_Entry = TypeVar("_Entry", bound=HasProgram)


class ProgramCache(Generic[_Entry]):
    """Finds a program by a cache key and a call's sizes. The key covers everything about a call except those sizes.

    Recent bindings are cached too. Threads share the cache without a lock.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Hashable, _Entry]] = []
        """The newest first."""
        self._bindings: dict[Hashable, tuple[_Entry, BoundProgram]] = {}

    def find(
        self, key: Hashable, sizes: tuple[int, ...], accept: Callable[[_Entry, BoundProgram], bool] | None = None
    ) -> tuple[_Entry, BoundProgram] | None:
        """Finds the newest program for the key whose guards the sizes pass, and returns its entry and its binding.

        `accept` lets the front end reject a candidate. The result is None if no program fits.
        """
        if (found := self._bindings.get((key, sizes))) and (not accept or accept(*found)):
            return found
        for known, entry in self._entries:
            if known == key and (bound := entry.program.bind(sizes)) and (not accept or accept(entry, bound)):
                return self._remembered(key, entry, bound)
        return None

    def _remembered(self, key: Hashable, entry: _Entry, bound: BoundProgram) -> tuple[_Entry, BoundProgram]:
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings = dict([*self._bindings.items()][_MOST_BINDINGS // 2 :])
        self._bindings[key, bound.sizes] = entry, bound
        return entry, bound

    def add(self, key: Hashable, entry: _Entry, sizes: tuple[int, ...]) -> tuple[_Entry, BoundProgram]:
        """Adds a new program, and binds it to the sizes that it was traced with.

        The oldest programs are evicted if there are many, or if the constants that only they use grow large.
        """
        if not (bound := entry.program.bind(sizes)):
            raise RuntimeError("fuelcpu: a program's guards fail for the sizes that it was traced with")
        entries, constants, own_bytes = [(key, entry), *self._entries], set[int](), 0
        for at, (_, older) in enumerate(entries):
            if at >= _ALWAYS_KEPT:
                own_bytes += sum(size for owner, (_, size) in older.program.constants.items() if owner not in constants)
            if at >= _MOST_PROGRAMS or own_bytes > _MOST_OWN_BYTES:
                entries, self._bindings = entries[:at], {}
                break
            constants.update(older.program.constants)
        self._entries = entries
        return self._remembered(key, entry, bound)
