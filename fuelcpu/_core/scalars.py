"""Checks of single arguments. Each takes the argument's name and value, and returns the value in plain form."""

import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.sizes import Size, sample_of

_Choice = TypeVar("_Choice")


class RunTime:
    """A placeholder for an integer that a compiled plan reads only when it runs."""

    def __init__(self, slot: int, addend: int) -> None:
        self.slot, self.addend = slot, addend

    def __repr__(self) -> str:
        return "a traced value"


def integer(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    """Checks that the value is an integer in [low, high]. A symbolic `Size` is returned as it is."""
    try:
        number: Any = value if type(value) is Size else operator.index(value)
    except FuelTypeError:
        raise
    except TypeError:
        raise FuelTypeError(f"{name} is {value!r}, expected an integer") from None
    if not low <= number <= high:
        bound = f"at least {sample_of(low)}" if number < low else f"at most {sample_of(high)}"
        raise FuelValueError(f"{name} is {sample_of(number)}, expected {bound}")
    return number  # type: ignore[no-any-return]


def size(name: str, value: Any) -> int:
    return integer(name, value, 0)


def position(name: str, value: Any, high: int = 2**63 - 1) -> int | RunTime:
    """Checks a non-negative integer, or accepts a `RunTime`, whose value is known only when a plan runs."""
    return value if isinstance(value, RunTime) else integer(name, value, 0, high)


def int32(name: str, value: Any) -> int:
    return int(integer(name, value, -(2**31), 2**31 - 1))


def raw_bytes(name: str, value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise FuelTypeError(f"{name} is {value!r}, expected bytes")
    return bytes(value)


def item_bytes(name: str, value: Any) -> int:
    return integer(name, value, 1)


def sequence(name: str, value: Any, length: int | None = None) -> tuple[Any, ...]:
    try:
        items = tuple(value)
    except TypeError:
        raise FuelTypeError(f"{name} is {value!r}, expected a sequence") from None
    if length is not None and len(items) != length:
        raise FuelValueError(f"{name} has {len(items)} entries, expected {length}")
    return items


def sizes(name: str, value: Any) -> tuple[int, ...]:
    return tuple(size(f"{name}[{at}]", item) for at, item in enumerate(sequence(name, value)))


def nested_sizes(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(sizes(f"{name}[{at}]", item) for at, item in enumerate(sequence(name, value)))


def size_pairs(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    pairs = enumerate(sequence(name, value))
    return tuple(sizes(f"{name}[{at}]", sequence(f"{name}[{at}]", pair, 2)) for at, pair in pairs)


def real(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except OverflowError:
        raise FuelValueError(f"{name} is too large, expected a number that fits f64") from None
    except FuelTypeError:
        raise
    except (TypeError, ValueError):
        pass
    raise FuelTypeError(f"{name} is {value!r}, expected a real number")


def optional(check: Callable[[str, Any], _Choice]) -> Callable[[str, Any], _Choice | None]:
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (False, True)))


def one_of(name: str, value: Any, choices: Collection[_Choice]) -> _Choice:
    if not getattr(value, "ndim", 0):
        for choice in choices:
            if value == choice:
                return choice
    raise FuelValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
