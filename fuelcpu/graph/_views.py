"""NumPy's views of a value, whose sizes may be symbolic."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from fuelcpu._compiler import Value, arrays
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import broadcasts
from fuelcpu._core.sizes import sample_of
from fuelcpu._core.views import whole_number

AXIS_FUNCTIONS: set[Any] = {
    np.expand_dims, np.flip, np.moveaxis, np.squeeze, np.swapaxes, np.transpose, np.permute_dims, np.matrix_transpose,
}  # fmt: skip


def rearranged(x: Value, view: Callable[[Any], Any]) -> Value:
    """Applies to x a NumPy function `view` that only adds, drops, reverses or reorders axes.

    The sizes of x may be symbolic, so the function runs on a small dummy array. Each of the dummy's axes has size 2,
    unless it has size 1 in x, and has a stride that identifies the axis.
    """
    shape, marks = [1 if size == 1 else 2 for size in x.shape], [axis + 1 for axis in range(x.ndim)]
    made = view(np.lib.stride_tricks.as_strided(np.zeros(1024, np.uint8)[512:], shape, marks))
    sizes, strides, offset = [], [], x.offset
    for size, mark in zip(made.shape, made.strides, strict=True):
        size, stride = (1, 0) if size == 1 else (x.shape[abs(mark) - 1], x.strides[abs(mark) - 1])
        sizes.append(size)
        strides.append(stride if mark > 0 else -stride)
        offset += 0 if mark > 0 else (size - 1) * stride
    return x.viewed(sizes, strides, offset)


def broadcast_to(x: Value, shape: Any, subok: bool = False) -> Value:
    shape = tuple(map(whole_number, shape if isinstance(shape, tuple | list | np.ndarray) else [shape]))
    if any(size < 0 for size in shape) or not broadcasts(x.shape, shape):
        raise FuelValueError(f"an array of shape {sample_of(x.shape)} does not broadcast to {sample_of(shape)}")
    return arrays.expanded(x, shape)  # type: ignore[no-any-return]


def array_split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    cuts = indices_or_sections
    if not np.iterable(cuts):
        if (count := int(cuts)) <= 0:
            raise FuelValueError(f"the number of sections is {count}, expected at least 1")
        each, extra = x.shape[axis] // count, x.shape[axis] % count
        cuts = [at * each + min(at, extra) for at in range(1, count)]
    return [arrays.sliced(x, axis, *span) for span in pairwise([0, *cuts, None])]


def split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not np.iterable(indices_or_sections) and x.shape[axis] % indices_or_sections:
        raise FuelValueError("array split does not result in an equal division")
    return array_split(x, indices_or_sections, axis)


SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.broadcast_to: broadcast_to, np.split: split, np.array_split: array_split,
}  # fmt: skip
