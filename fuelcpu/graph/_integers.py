"""Integer arguments that are read when a plan runs, so that one plan serves every position of a decoding loop."""

from collections import Counter
from typing import Any, NoReturn

from fuelcpu.graph._traced import Traced, TracingError
from fuelcpu.ops._tracing import Symbolic

_USES = (
    "index int float complex bool hash str repr format array round trunc floor ceil neg pos abs invert eq ne lt le "
    "gt ge rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod divmod rdivmod pow rpow lshift rlshift "
    "rshift rrshift and rand or ror xor rxor getattr reduce_ex"
)


_MOST_SIGNATURES = 512


class Positions:
    """Which leaves of a function's arguments are such integers."""

    def __init__(self) -> None:
        self.widest: dict[Any, set[int]] = {}
        """For each structure of arguments, those that are on some path."""
        self.narrowed: dict[Any, set[int]] = {}
        """For a signature made with the widest, those that are on its path."""
        self._traces: Counter[Any] = Counter()

    def widen(self, structure: Any, integers: set[int]) -> set[int]:
        self.widest[structure] = widest = self.widest.get(structure, set()) | integers
        return widest

    def narrow(self, signature: Any, integers: set[int]) -> None:
        if len(self.narrowed) >= _MOST_SIGNATURES:
            self.narrowed.clear()
        self.narrowed[signature] = integers

    def count_trace(self, signature: Any) -> int:
        if len(self._traces) >= _MOST_SIGNATURES:
            self._traces.clear()
        self._traces[signature] += 1
        return self._traces[signature]


class TracedInteger(Symbolic):
    """It can be shifted, and be a position or an index. Any other use is noted, and it is then traced as a number."""

    __slots__ = ("_at", "_escaped", "_shifted")
    __array_ufunc__ = None

    def __init__(self, shifted: Traced | int, at: int, escaped: set[int]) -> None:
        self._shifted, self._at, self._escaped = shifted, at, escaped

    def as_operand(self) -> Traced | int:
        return self._shifted

    def escape(self, *_: Any, **__: Any) -> NoReturn:
        self._escaped.add(self._at)
        raise TracingError("an integer argument was used as a number")

    __class__ = property(escape)

    def __add__(self, other: Any) -> "TracedInteger":
        if type(other) is not int or abs(other) >= 2**31:
            self.escape()
        return TracedInteger(self._shifted + other, self._at, self._escaped)  # type: ignore[operator]

    __radd__ = __add__

    def __sub__(self, other: Any) -> "TracedInteger":
        return self.__add__(-other)


for _use in _USES.split():
    setattr(TracedInteger, f"__{_use}__", TracedInteger.escape)
