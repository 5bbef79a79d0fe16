"""The arithmetic of strided views. Any size, stride or offset may be a symbolic `Size`."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from fuelcpu._core.errors import FuelIndexError, FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.sizes import Size, always_equal, exact_quotient, sample_of

_BEYOND_ANY_SIZE = 2**62


class View(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0


def whole_number(value: Any) -> Any:
    return value if type(value) is Size else operator.index(value)


def reach(view: View) -> tuple[int, int]:
    """Returns the lowest and the highest offset of any element. The view must not be empty."""
    travels = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low = sum(travel for travel in travels if travel < 0)
    return view.offset + low, view.offset + sum(travels) - low


def resolved_shape(old: Shape, wanted: Sequence[Any]) -> Shape:
    """Returns the shape of a reshape, inferring the one negative size that `wanted` may have."""
    shape, count = [*map(whole_number, wanted)], math.prod(old)
    unknown = [at for at, size in enumerate(shape) if size < 0]
    if len(unknown) == 1 and (known := math.prod(size for size in shape if size >= 0)):
        shape[unknown[0]] = count // known
    if any(size < 0 for size in shape) or math.prod(shape) != count:
        raise FuelValueError(f"cannot reshape an array of shape {sample_of(old)} into {sample_of((*wanted,))}")
    return (*shape,)


def reshaped_strides(view: View, shape: Shape) -> Shape | None:
    """Returns the strides of a non-empty view after a reshape, or None if the reshape needs a copy."""
    runs: list[list[int]] = []  # The size and the stride of each run of axes that step evenly, outermost first.
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size != 1:
            runs.append([size, stride])
    strides, left, stride = [], 1, 0
    for size in reversed(shape):
        if size != 1 and left == 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return (*reversed(strides),)


def slice_span(size: int, start: Any, stop: Any, step: int) -> tuple[int, int]:
    """The first index and the number of indices that a Python slice takes of an axis."""
    if not step:
        raise FuelValueError("a slice's step is 0, expected any other number")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def limited(index: Any, default: int) -> int:
        if index is None:
            return default
        if type(index := whole_number(index)) is int and index >= _BEYOND_ANY_SIZE:
            return high
        return max(index + size, low) if index < 0 else min(index, high)  # type: ignore[no-any-return]

    first, end = (limited(start, low), limited(stop, high)) if step > 0 else (limited(start, high), limited(stop, low))
    distance = end - first if step > 0 else first - end
    return (first, (distance + abs(step) - 1) // abs(step)) if distance > 0 else (0, 0)


def indexed(view: View, items: Sequence[Any]) -> View:
    """Applies NumPy's basic indexing: integers, slices, None and an ellipsis."""
    missing = len(view.shape) - sum(item is not None and item is not ... for item in items)
    ellipses = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if missing < 0 or len(ellipses) > 1:
        raise FuelIndexError(f"there are too many indices for an array of shape {sample_of(view.shape)}")
    axes, kept, offset = zip(view.shape, view.strides, strict=True), [], view.offset
    for item in [*items[: ellipses[0]], *[slice(None)] * missing, *items[ellipses[0] + 1 :]]:
        size, stride = (1, 0) if item is None else next(axes)
        if item is None:
            kept.append((size, stride))
        elif type(item) is slice:
            step = 1 if item.step is None else operator.index(item.step)
            first, count = slice_span(size, item.start, item.stop, step)
            kept.append((count, stride * step if count > 1 else 0))
            offset += first * stride
        elif -size <= (index := whole_number(item)) < size:
            offset += (index + size if index < 0 else index) * stride
        else:
            raise FuelIndexError(f"index {sample_of(index)} is out of bounds for an axis of size {sample_of(size)}")
    return View(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset)


def relocated(view: View, old: View, new: View) -> View | None:
    """Translates a view of the dense array `old` into a view of `new`, which differs from `old` only in layout.

    Returns None if there is no such view, as when `view` merges two axes that lie apart in `new`. The view must not be
    empty.
    """
    runs: list[tuple[int, int, int]] = []  # The size, the old stride and the new one, of axes that step evenly in both.
    for size, before, after in zip(old.shape, old.strides, new.strides, strict=True):
        if size != 1:
            joins = runs and always_equal(runs[-1][2], size * after)
            runs.append((runs.pop()[0] * size if joins else size, before, after))
    strides, offset, rest = [0] * len(view.shape), new.offset, view.offset - old.offset
    axes = {at for at, stride in enumerate(view.strides) if view.shape[at] != 1 and stride}
    for size, before, after in runs:
        index, rest = rest // before, rest % before
        steps = {at: step for at in axes if (step := exact_quotient(view.strides[at], before)) is not None}
        low, high = reach(View(tuple(view.shape[at] for at in steps), (*steps.values(),), index))
        if low < 0 or high >= size:
            return None
        for at, step in steps.items():
            strides[at] = step * after
        axes, offset = axes - steps.keys(), offset + index * after
    return None if axes or rest else View(view.shape, (*strides,), offset)
