"""A cache of arenas, the blocks of memory that hold a call's temporaries.

All programs share the cache, and each call in progress has an arena to itself. A large arena is freed soon after its
last use.
"""

from fuelcpu._core.storage import CpuStorageBytes

_ALWAYS_KEPT_BYTES = 32 << 20
# Fresh pages cost only a few percent of the large call that needs them, so a large arena is not kept for long.
_SMALL_CALLS_BEFORE_RELEASE = 4
_LARGE_TO_SMALL_RATIO = 4

_idle: list[memoryview] = []
_large_bytes = 0
"""The size of the largest arena if it exceeds `_ALWAYS_KEPT_BYTES`, and otherwise 0."""
_small_calls = 0


def take(nbytes: int) -> memoryview:
    """Returns an arena of at least `nbytes`. Pass it to `give_back` when the call ends."""
    global _large_bytes, _small_calls
    if _large_bytes:
        _small_calls = _small_calls + 1 if nbytes * _LARGE_TO_SMALL_RATIO < _large_bytes else 0
        if _small_calls >= _SMALL_CALLS_BEFORE_RELEASE:
            release_large()
    try:
        if len(arena := _idle.pop()) >= nbytes:
            return arena
        del arena
    except IndexError:
        pass
    # Growing shapes seldom need a new arena, since its size is rounded up. Pages cost nothing until they are used.
    unit = 1 << max(min(nbytes.bit_length(), 25), 12)
    return CpuStorageBytes.alloc(-(-max(nbytes, 1) // unit) * unit).bytes_mut()


def give_back(arena: memoryview) -> None:
    global _large_bytes
    if len(arena) > _ALWAYS_KEPT_BYTES:
        _large_bytes = max(_large_bytes, len(arena))
    _idle.append(arena)


def release_large() -> None:
    """Frees the idle arenas, if a large one is cached.

    Small ones are freed too. They are cheap to make again, and sorting them out would race with a thread in `take`.
    """
    global _large_bytes, _small_calls
    if _large_bytes:
        _large_bytes = _small_calls = 0
        _idle.clear()
