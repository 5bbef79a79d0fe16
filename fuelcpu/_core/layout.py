"""`Layout`: where a tensor's elements lie in its storage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu._core.geometry import Shape, dense_strides


@dataclass(frozen=True, init=False)
class Layout:
    """A shape, signed strides and a start offset, the last two in elements. Strides default to row-major."""

    shape: Shape
    strides: Shape
    offset: int

    def __init__(self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0) -> None:
        with error_prefix("Layout"):
            shape = scalars.sizes("shape", shape)
            given = dense_strides(shape) if strides is None else scalars.sequence("strides", strides, len(shape))
            object.__setattr__(self, "shape", shape)
            object.__setattr__(self, "strides", tuple(scalars.integer("a stride", stride) for stride in given))
            object.__setattr__(self, "offset", scalars.size("offset", offset))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps, whatever the offset."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or stride == dense for size, stride, dense in axes)


def as_layout(name: str, value: Any) -> Layout:
    if not isinstance(value, Layout):
        raise FuelTypeError(f"{name} is a {type(value).__name__}, expected a fuelcpu.dispatch.Layout")
    return value
