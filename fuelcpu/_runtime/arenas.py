"""The arenas, which all programs share. Each call in progress has one, and a large one goes soon after its last use."""

from fuelcpu._core.storage import CpuStorageBytes

_ALWAYS_KEPT_BYTES = 32 << 20
_PATIENCE = 4  # Small calls in a row. Fresh pages cost a few percent of the large call that needs them.
_SMALL_SHARE = 4

_idle: list[memoryview] = []
_large_bytes = 0
"""The size of the largest arena, if it is one that is not always kept."""
_small_calls = 0


def take(nbytes: int) -> memoryview:
    global _large_bytes, _small_calls
    if _large_bytes:
        _small_calls = _small_calls + 1 if nbytes * _SMALL_SHARE < _large_bytes else 0
        if _small_calls >= _PATIENCE:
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
    """It drops the small ones too, since another thread may be taking one, and they are cheap to make again."""
    global _large_bytes, _small_calls
    if _large_bytes:
        _large_bytes = _small_calls = 0
        _idle.clear()
