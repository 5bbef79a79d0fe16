"""Decides which sizes of a function's arguments are symbolic: those that have changed between calls."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from fuelcpu._compiler import Form, form_of
from fuelcpu.graph._arguments import Arguments, ArrayKind

_MOST_REMEMBERED = 512


class Signature(NamedTuple):
    """A call's arguments, split into a fixed cache key and the sizes that are symbolic."""

    key: Hashable
    """Everything about the arguments that a program is specialised to."""
    sizes: tuple[int, ...]
    """This call's values of the symbolic sizes and strides."""
    numbers: tuple[int | None, ...]
    """Each array's sizes and then the magnitudes of any strides, with None for those that vary."""


def _stride_units(kind: ArrayKind) -> tuple[int, ...]:
    """The signed unit, in bytes, in which each stride is counted.

    The unit is an element where possible, so that a stride can equal a size and share its symbol.
    """
    item = max(kind.dtype.itemsize, 1)
    strides = (0 if size == 1 else stride for size, stride in zip(kind.shape, kind.strides or (), strict=False))
    return tuple((1 if stride % item else item) * ((stride > 0) - (stride < 0)) for stride in strides)


def _sizes_and_strides(kind: ArrayKind) -> Iterator[int]:
    yield from kind.shape
    yield from (
        stride // unit if unit else 0 for stride, unit in zip(kind.strides or (), _stride_units(kind), strict=True)
    )


def _without_numbers(kind: Any) -> Any:
    return (len(kind.shape), kind.dtype, _stride_units(kind), kind.type) if type(kind) is ArrayKind else kind


def forms_of(given: Arguments, signature: Signature, symbols: Sequence[Any]) -> Iterator[Form]:
    """The form of each distinct array, with the symbols in place of the numbers that vary."""
    varying = iter(symbols)
    numbers = (next(varying) if number is None else number for number in signature.numbers)
    for kind in (kind for kind in given.kinds if type(kind) is ArrayKind):
        shape = tuple(next(numbers) for _ in kind.shape)
        strides = tuple(next(numbers) * unit for unit in _stride_units(kind))
        yield form_of(shape, kind.dtype, strides if kind.strides else None)


class Signatures:
    """Gives each call its `Signature`, and remembers which sizes have been the same in all similar calls so far."""

    def __init__(self) -> None:
        self._constant_so_far: dict[Hashable, tuple[int | None, ...]] = {}
        self._known: dict[Hashable, Signature] = {}

    def __getitem__(self, given: Arguments) -> Signature:
        if known := self._known.get((given.structure, given.kinds)):
            return known
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        if len(self._constant_so_far) >= _MOST_REMEMBERED:
            self._constant_so_far.clear()
        fixed_part = given.structure, *map(_without_numbers, given.kinds)
        now = [number for kind in given.kinds if type(kind) is ArrayKind for number in _sizes_and_strides(kind)]
        before = self._constant_so_far.get(fixed_part, now)
        numbers = self._constant_so_far[fixed_part] = tuple(
            a if a == b else None for a, b in zip(before, now, strict=True)
        )
        sizes = tuple(value for value, number in zip(now, numbers, strict=True) if number is None)
        known = self._known[given.structure, given.kinds] = Signature((fixed_part, numbers), sizes, numbers)
        return known
