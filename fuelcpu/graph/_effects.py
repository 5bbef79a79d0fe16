"""Notices what a trace did to the function's surroundings, and mends or undoes that."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu.graph._memory import Memory
from fuelcpu.graph._surroundings import Surroundings, rewind
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._trees import ATOMS, flatten
from fuelcpu.graph._walk import MISSING, Site, Walk


def _holds_traced(x: Any) -> bool:
    return type(x) is Traced or (isinstance(x, tuple) and any(map(_holds_traced, x)))


class Effects:
    """Make one before the trace."""

    def __init__(self, around: Surroundings, walk: Callable[..., Walk], thorough: bool = False) -> None:
        """Unless it is `thorough`, it only samples large arrays."""
        self._around, self._walk, self._draws = around, walk, around.draws()
        self._summary: Callable[[Memory], Any] = Memory.checksum if thorough else Memory.fingerprint
        self._summaries = [(x, self._summary(x)) for x in around.memories if x.writable and not x.changing]
        self._logs = [(site, site.contents()) for site in self._around.logs]

    def growth(self) -> list[int]:
        return [len(site.contents()) - len(before) for site, before in self._logs]

    def restore_logs(self, expected: list[int] | None = None) -> None:
        """Given the `expected` growth, a log that may hold another thread's entries too stays as it is."""
        for at, ((site, contents), grown) in enumerate(zip(self._logs, self.growth(), strict=True)):
            if expected is None or (expected[at] == grown and (grown <= 1 or threading.active_count() == 1)):
                site.restore(contents)

    def _drawn(self) -> list[tuple[Any, Any]]:
        return [
            old
            for old, new in zip(self._draws, self._around.draws(), strict=False)
            if old[0] is new[0] and old[1] != new[1]
        ]

    def _overwritten(self) -> list[tuple[Memory, Any]]:
        """Where there are other threads, a change to what ops write is taken to be theirs."""
        alone = threading.active_count() == 1
        return [(x, old) for x, old in self._summaries if (alone or not x.changing) and self._summary(x) != old]

    def reason(self) -> str | None:
        """Why the trace cannot stand for a later call. Logging plain values is no reason."""
        if self._drawn():
            return "it draws random numbers"
        if any(not x.changing for x, _ in self._overwritten()):
            return "it changes an array that it closes over with NumPy"
        logged: list[Any] = []
        for site, before in self._logs:
            flatten([x for key, x in site.contents().items() if before.get(key) is not x], logged, lambda x: True)
        plain = all(type(x) in ATOMS or issubclass(type(x), np.generic | np.dtype | type) for x in logged)
        return None if plain and self._around.are_unchanged() else "it changes Python objects"

    def can_undo(self) -> bool:
        return all(x.is_small and threading.active_count() == 1 for x, _ in self._overwritten())

    def leaks(self) -> list[tuple[Site, Any, Any]]:
        """Where the function has stored a traced value."""
        walk = self._walk("vars", follows_logs=True)
        return [(site, key, x) for site in walk.sites for key, x in site.contents().items() if _holds_traced(x)]

    def forget_leaks(self) -> None:
        """Puts back what those places held before."""
        sites = self._around.before + self._logs
        before = {(id(site.holder), key): x for site, contents in sites for key, x in contents.items()}
        for site, key, _ in reversed(self.leaks()):
            if _holds_traced(site.contents().get(key)):
                site.put(key, before.get((id(site.holder), key), MISSING))

    def undo(self) -> None:
        """What another thread did to the same objects during the trace is undone too."""
        self.forget_leaks()
        for site, contents in self._around.before + self._logs:
            site.restore(contents)
        for attributes, names in self._around.attribute_names:
            for name in attributes.keys() - names:
                del attributes[name]
        for generator, state in self._drawn():
            rewind(generator, state)
        for memory, old in self._overwritten() if self.can_undo() else ():
            memory.data[:] = np.frombuffer(old, np.uint8)
