"""Small tensors whose elements are known while a plan is made, as shapes are. Arithmetic on them leaves no step.

Such a tensor is a NumPy array, or `Sizes` if some element is symbolic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype
from fuelcpu._core.sizes import Size

MOST_KNOWN = 64


class Sizes:
    """It has the views that arrays and values have."""

    __slots__ = ("dtype", "items")

    def __init__(self, items: Array, dtype: Dtype) -> None:
        self.items, self.dtype = items, dtype

    shape = property(lambda self: self.items.shape)
    ndim = property(lambda self: self.items.ndim)
    size = property(lambda self: self.items.size)

    def reshape(self, shape: Sequence[int]) -> "Sizes":
        return Sizes(self.items.reshape(shape), self.dtype)

    def transpose(self, order: Sequence[int]) -> "Sizes":
        return Sizes(self.items.transpose(order), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        return known(self.items[index], self.dtype)

    def tolist(self) -> Any:
        return self.items.tolist()


def known(items: Any, dtype: Dtype) -> Any:
    """From numbers and sizes, in nested lists or an array."""
    items = np.asarray(items, object)
    return Sizes(items, dtype) if Size in map(type, items.flat) else items.astype(dtype)


def is_known(x: Any) -> bool:
    return type(x) is np.ndarray or type(x) is Sizes


def items_of(x: Any) -> Array:
    return x.items if type(x) is Sizes else x.astype(object)  # type: ignore[no-any-return]


def are_whole(operands: Sequence[Any]) -> bool:
    return all(is_known(x) and x.dtype.kind in "iub" and x.size <= MOST_KNOWN for x in operands)


def folded(function: Callable[..., Any], operands: Sequence[Any], dtype: Dtype) -> Any:
    """The function of each element of integer operands, which broadcast. None if a kernel must do it."""
    if not are_whole(operands):
        return None
    try:
        return known(np.frompyfunc(function, len(operands), 1)(*map(items_of, operands)), dtype)
    except (OverflowError, ZeroDivisionError):
        return None
