"""What a traced function sees in place of a size that changes between calls."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._core.sizes import Size, map_sizes
from fuelcpu.ops._tracing import Symbolic


class TracedSize(Symbolic):
    """A symbolic size that acts as an `int`.

    Sums, products, floor divisions and comparisons keep it symbolic, and so do ops and views. Any other use pins it to
    its present number, so that the plan serves only that size. Unlike with a `Size`, hashing pins it too.
    """

    __slots__ = ("_size",)
    __class__ = property(lambda self: int)  # for isinstance

    def __init__(self, size: Size) -> None:
        self._size = size

    def __bool__(self) -> bool:
        return bool(self._size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Symbolic) and type(x) is not TracedSize for x in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)


def wrapped(tree: Any) -> Any:
    """Replaces each `Size` in a tree with a `TracedSize`."""
    return map_sizes(TracedSize, tree)


def unwrapped(x: Any) -> Any:
    """Replaces each `TracedSize` with its `Size`, also inside tuples, lists and slices."""
    kind = type(x)
    if kind is slice:
        return slice(*unwrapped((x.start, x.stop, x.step)))
    return x._size if kind is TracedSize else kind(map(unwrapped, x)) if kind is tuple or kind is list else x


def pinned(x: Any) -> Any:
    """Turns a `TracedSize` into an int, with a guard on that number. Anything else is returned as it is."""
    return int(x._size) if type(x) is TracedSize else x


def _method(function: Callable[..., Any], stays_symbolic: bool, reflected: bool = False) -> Any:
    def method(self: TracedSize, *others: Any) -> Any:
        if any(isinstance(x, Symbolic) and type(x) is not TracedSize for x in others):
            return NotImplemented
        is_symbolic = stays_symbolic and all(type(x) in (int, bool, TracedSize) for x in others)
        operands = [*map(unwrapped if is_symbolic else pinned, (self, *others))]
        return wrapped(function(*(operands[::-1] if reflected else operands)))

    return method


_SYMBOLIC = "add sub mul floordiv mod pow neg pos abs eq ne lt le gt ge"
for _name in f"{_SYMBOLIC} truediv lshift rshift and or xor invert index".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(TracedSize, f"__{_name}__", _method(_function, _name in _SYMBOLIC.split()))
    if hasattr(int, f"__r{_name}__"):
        setattr(TracedSize, f"__r{_name}__", _method(_function, _name in _SYMBOLIC.split(), reflected=True))
for _function in (hash, str, repr, format, round, divmod, math.floor, math.ceil, math.trunc):
    setattr(TracedSize, f"__{_function.__name__}__", _method(_function, False))
TracedSize.__rdivmod__ = _method(divmod, False, reflected=True)  # type: ignore[attr-defined]
