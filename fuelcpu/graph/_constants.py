"""What a compiled function keeps of the arrays that it closes over: packed weights, and copies of the rest."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from fuelcpu import PackedWeight
from fuelcpu.graph._ir import Buffer, Value, Weight
from fuelcpu.graph._memory import Memory

_WHOLE_COPY_BYTES = 16 << 20

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Constants:
    """One compiled function's, shared by all of its plans."""

    def __init__(self) -> None:
        self._derived: weakref.WeakKeyDictionary[Memory, tuple[bytes, dict[Any, Any]]] = weakref.WeakKeyDictionary()
        self._by_content: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._in_place: weakref.WeakKeyDictionary[PackedWeight, tuple[Weight, str]] = weakref.WeakKeyDictionary()

    def in_place(self, weight: PackedWeight) -> tuple[Weight, str]:
        """Nothing can change a packed weight, so it needs no copy. The text is the same for weights that are alike."""
        if not (known := self._in_place.get(weight)):
            parts = tuple(map(Value.holding, weight._parts))
            known = self._in_place[weight] = (
                Weight(weight._coding, parts),
                repr((weight._coding, [x.form for x in parts])),
            )
        return known

    def forget_if_changed(self, memories: Any) -> bool:
        """If one source has changed, so may others have, where no sample shows it."""
        changed = any(
            x in memories and not x.changing and x.fingerprint() != y[0] for x, y in list(self._derived.items())
        )
        if changed:
            self.forget()
        return changed

    def forget(self) -> None:
        self._derived.clear()

    def note(self, memory: Memory) -> dict[Any, Any]:
        return (self._derived.get(memory) or self._derived.setdefault(memory, (memory.fingerprint(), {})))[1]

    def derived(self, source: Value, key: Any, make: Callable[..., Any], *arguments: Any) -> Any:
        """`make(*arguments)`, made once for as long as the source's memory lasts."""
        memory, form = source.buffer.memory, source.form
        key = key, source.offset, form.shape, form.dtype, form.strides, memory.is_small and source.buffer.owner
        made = self.note(memory)
        if key not in made:
            with _lock:
                if key not in made:
                    made[key] = make(*arguments)
        return made[key]

    def by_content(self, sources: list[Value], key: Any, make: Callable[[], Any]) -> Any:
        """The same for arrays that each trace makes anew, for as long as a plan holds the result."""
        arrays = [source.array() for source in sources]
        key = key, *((x.shape, x.dtype, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()) for x in arrays)
        return self._by_content.get(key) or self._by_content.setdefault(key, make())

    def copied(self, value: Value) -> Value:
        """The value in a copy of large memory. Slices that differ from shape to shape share one, if that is cheap."""
        memory, form = value.buffer.memory, value.form
        whole = len(memory.data) <= max(_WHOLE_COPY_BYTES, 8 * form.nbytes)
        start, stop = (
            (0, len(memory.data)) if whole else (value.offset + form.low, value.offset + form.low + form.nbytes)
        )
        made = self.note(memory)
        if not (
            found := next((key for key in list(made) if key[0] == "copy" and key[1] <= start and stop <= key[2]), None)
        ):
            made[found := ("copy", start, stop)] = Buffer.holding(memory.data[start:stop].copy())
        return Value(made[found], form, value.offset - found[1])
