"""The allocations that lie behind closed-over arrays and tensors."""

import weakref
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import ffi, span_of

SMALL_BYTES, _SAMPLES = 1 << 16, 61

_known: "weakref.WeakValueDictionary[tuple[int, int], Memory]" = weakref.WeakValueDictionary()


class Memory:
    """There is one for each allocation, and it keeps that alive."""

    __slots__ = ("__weakref__", "_last", "_probe", "address", "changing", "data", "owner", "readers", "writable")

    def __init__(self, owner: Any, address: int, nbytes: int, writable: bool) -> None:
        self.owner, self.address, self.writable = owner, address, writable
        self.data: Array = (
            np.frombuffer(ffi.buffer(ffi.cast("char *", address), nbytes), np.uint8)
            if nbytes
            else np.empty(0, np.uint8)
        )
        self.changing = False
        """Some compiled function writes to it, so it is a constant for none."""
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """The `Scope`s whose plans have taken it for one."""
        self._last, self._probe = b"", self.data
        if nbytes > SMALL_BYTES:
            self._probe = self.data[: nbytes // 8 * 8].view(np.uint64)[:: nbytes // 8 // _SAMPLES | 1]

    @property
    def is_small(self) -> bool:
        return self._probe is self.data

    def fingerprint(self) -> bytes:
        """All the bytes of a small allocation, and a sample of a large one. Equal ones in a row are one object."""
        if (found := self._probe.tobytes()) != self._last:
            self._last = found
            return found
        return self._last

    def checksum(self) -> bytes | tuple[bytes, int]:
        """It reads every byte, at the speed of memory."""
        if self.is_small:
            return self.fingerprint()
        words = len(self.data) // 8 * 8
        return self.fingerprint() + self.data[words:].tobytes(), int(self.data[:words].view(np.uint64).sum())

    def mark_changing(self) -> None:
        self.changing = True
        for scope in list(self.readers):
            scope.programs.clear()
        self.readers.clear()


def _allocation(x: Any) -> tuple[Any, tuple[int, int], bool]:
    root = x
    while (base := x.obj if type(x) is memoryview else getattr(x, "base", None)) is not None:
        x = base
        root = x if isinstance(x, np.ndarray | bytes | bytearray) or hasattr(x, "untyped_storage") else root
    if hasattr(root, "untyped_storage"):
        root = root.untyped_storage()
        key, writable = (root.data_ptr(), root.nbytes()), True
    else:
        root = root if isinstance(root, np.ndarray) else np.frombuffer(root, np.uint8)
        # A view may be read-only while its memory is not.
        key, writable = span_of(root)[1:], root.flags.writeable or not (x is root or _is_read_only(x))
    return root, key, writable


def known_memory(x: Any) -> Memory | None:
    return _known.get(_allocation(x)[1])


def memory_of(x: Any) -> Memory:
    """`x` is an array, a PyTorch tensor or a buffer."""
    root, key, writable = _allocation(x)
    return _known.get(key) or _known.setdefault(key, Memory(root, *key, writable))


def _is_read_only(source: Any) -> bool:
    try:
        return memoryview(source).readonly
    except TypeError:
        return False


def clash(spans: list[tuple[int, int, bool]]) -> bool:
    """Whether any of these (start, length, is written) overlaps one that is written."""
    end = written_end = 0
    for start, length, written in sorted(spans):
        if length and start < (end if written else written_end):
            return True
        end, written_end = max(end, start + length), max(written_end, (start + length) * written)
    return False
