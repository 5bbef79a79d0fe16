"""Notices what a trace did to the function's surroundings, and mends or undoes that."""

from collections.abc import Callable
from typing import Any

from fuelcpu.graph._surroundings import Surroundings
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._trees import flatten
from fuelcpu.graph._walk import MISSING, Site, Walk

CHANGED_OBJECTS = "it changes Python objects"


def _holds_traced(x: Any) -> bool:
    return type(x) is Traced or (isinstance(x, tuple) and any(map(_holds_traced, x)))


class Effects:
    """Make one before the trace."""

    def __init__(self, around: Surroundings, walk: Callable[..., Walk]) -> None:
        self._around, self._walk, self._draws = around, walk, around.draws()
        self._fingerprints = [(x, x.fingerprint()) for x in around.memories if x.writable and not x.changing]
        self._logs = [(site, site.contents()) for site in self._around.logs]

    def restore_logs(self) -> None:
        for site, contents in self._logs:
            site.restore(contents)

    def reason(self) -> str | None:
        """Why the trace cannot stand for a later call. Logging plain values is no reason."""
        if self._draws != self._around.draws()[: len(self._draws)]:
            return "it draws random numbers"
        if any(not x.changing and x.fingerprint() != old for x, old in self._fingerprints):
            return "it changes an array that it closes over with NumPy"
        logged: list[Any] = []
        for site, before in self._logs:
            flatten([x for key, x in site.contents().items() if before.get(key) is not x], logged, lambda x: True)
        plain = all(type(x) is not Traced and not hasattr(type(x), "__dlpack__") for x in logged)
        return None if plain and self._around.are_unchanged() else CHANGED_OBJECTS

    def leaks(self) -> list[tuple[Site, Any, Any]]:
        """Where the function has stored a traced value."""
        walk = self._walk("vars", *self._around.logged)
        return [(site, key, x) for site in walk.sites for key, x in site.contents().items() if _holds_traced(x)]

    def forget_leaks(self) -> None:
        """Puts back what those places held before."""
        sites = self._around.before + self._logs
        before = {(id(site.holder), key): x for site, contents in sites for key, x in contents.items()}
        for site, key, _ in reversed(self.leaks()):
            if _holds_traced(site.contents().get(key)):
                site.put(key, before.get((id(site.holder), key), MISSING))

    def undo(self) -> None:
        """It would undo other threads' changes too."""
        self.forget_leaks()
        for site, contents in self._around.before + self._logs:
            site.restore(contents)
