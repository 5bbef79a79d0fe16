"""The arenas, which all plans share. Each call in progress has one, and none outlasts the plans of its size."""

import weakref

from fuelcpu._core.storage import CpuStorageBytes

_idle: list[memoryview] = []
_claims: "weakref.WeakValueDictionary[int, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """A plan's right to arenas of a size."""

    def __init__(self, size: int) -> None:
        self.size = size
        weakref.finalize(self, _trim).atexit = False

    def take(self) -> memoryview:
        try:
            arena = _idle.pop()
        except IndexError:
            arena = memoryview(b"")
        return arena if len(arena) >= self.size else CpuStorageBytes.alloc(self.size).bytes_mut()

    give_back = _idle.append


def claim(nbytes: int) -> Claim:
    """Sizes are rounded up, so that growing shapes seldom need a new arena. Pages cost nothing until they are used."""
    unit = 1 << max(min(nbytes.bit_length(), 26), 12)
    size = (nbytes // unit + 1) * unit
    return _claims.get(size) or _claims.setdefault(size, Claim(size))


def _trim() -> None:
    largest = max([claim.size for ref in _claims.valuerefs() if (claim := ref())], default=0)
    if any(len(arena) > largest for arena in _idle):
        _idle.clear()
