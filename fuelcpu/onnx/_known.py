"""Constant folding for known tensors: small ones, such as shapes, whose elements are known at compile time.

Arithmetic on them adds no step to a plan. A known tensor is a NumPy array, or a `SymbolicArray` if some element is a
symbolic size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu._core.sizes import Size

MOST_KNOWN = 64
"""The most elements in a tensor that is folded."""


class SymbolicArray:
    """A known tensor with some symbolic elements. Like an array or a `Value`, it can be reshaped and indexed."""

    __slots__ = ("dtype", "items")

    def __init__(self, items: Array, dtype: Dtype) -> None:
        self.items, self.dtype = items, dtype

    shape = property(lambda self: self.items.shape)
    ndim = property(lambda self: self.items.ndim)
    size = property(lambda self: self.items.size)

    def reshape(self, shape: Sequence[int]) -> "SymbolicArray":
        return SymbolicArray(self.items.reshape(shape), self.dtype)

    def transpose(self, order: Sequence[int]) -> "SymbolicArray":
        return SymbolicArray(self.items.transpose(order), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        return known(self.items[index], self.dtype)

    def tolist(self) -> Any:
        return self.items.tolist()


def known(items: Any, dtype: Dtype) -> Any:
    """Makes a known tensor from numbers and symbolic sizes, given in nested lists or an array."""
    items = np.asarray(items, object)
    return SymbolicArray(items, dtype) if Size in map(type, items.flat) else items.astype(dtype)


def is_known(x: Any) -> bool:
    return type(x) is np.ndarray or type(x) is SymbolicArray


def items_of(x: Any) -> Array:
    """Returns a known tensor's elements as an array of Python objects."""
    return x.items if type(x) is SymbolicArray else x.astype(object)  # type: ignore[no-any-return]


def are_known_integers(operands: Sequence[Any]) -> bool:
    return all(is_known(x) and x.dtype.kind in "iub" and x.size <= MOST_KNOWN for x in operands)


def folded(function: Callable[..., Any], operands: Sequence[Any], dtype: Dtype) -> Any:
    """Applies a function elementwise, with broadcasting, to known integer tensors. Returns None if it cannot."""
    if not are_known_integers(operands):
        return None
    try:
        return known(np.frompyfunc(function, len(operands), 1)(*map(items_of, operands)), dtype)
    except (OverflowError, ZeroDivisionError):
        return None
