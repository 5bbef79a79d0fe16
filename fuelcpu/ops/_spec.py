"""What a planner knows of an operand, and the checks that C cannot make: ranks, axes and dtypes."""

import math
from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import FLOATS, INTEGERS, NARROW_FLOATS, Dtype, short_name, working_type
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape, broadcast_mask, broadcasts, dense_strides
from fuelcpu._core.sizes import always_equal

PYTHON_SCALARS = frozenset([float, int, bool, np.float64])


class Spec(NamedTuple):
    """An operand's shape and dtype, and its name for error messages. A "tag" is a dtype's short name, such as "f32"."""

    name: str
    shape: Shape
    dtype: Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tag(self, allowed: Collection[str] = FLOATS) -> str:
        """Returns the dtype's short name, after checking that it is one of `allowed`."""
        if (tag := short_name(self.dtype)) not in allowed:
            expected = " or ".join(allowed) if len(allowed) < 3 else f"one of {', '.join(allowed)}"
            raise FuelTypeError(f"{self.name} has dtype {tag}, expected {expected}")
        return tag

    def number_tag(self, allowed: Collection[str]) -> str:
        """Like `tag`, but treats bool as u8."""
        return "u8" if self.dtype == np.bool_ else self.tag(allowed)

    def working_dtype(self) -> Dtype:
        return np.dtype(np.float64 if self.tag() == "f64" else np.float32)

    def index_tag(self) -> str:
        return self.tag(INTEGERS)

    def expect_mask(self) -> None:
        self.tag(("bool", "u8"))

    def companion_tag(self, tag: str) -> str:
        """Returns the tag of a weight or cache, which must be the data's `tag` or, for f32, a narrower float."""
        return self.tag((tag, *NARROW_FLOATS) if tag == "f32" else (tag,))

    def vectors_tag(self, length: int, *vectors: "Spec | None") -> str:
        """Checks the optional vectors that go with this data, and returns the one tag that they must share.

        That is the data's working type or, if the working type is f32, a narrower float.
        """
        given = [x for x in vectors if x]
        for vector in given:
            vector.expect_shape((length,))
            vector.expect_dtype_of(given[0])
        return given[0].companion_tag(working_type(self.tag())) if given else self.tag()

    def item_bytes(self) -> int:
        """Returns the size of an element, for ops that move elements of any plain type."""
        if self.dtype.hasobject or not self.dtype.itemsize:
            raise FuelTypeError(f"{self.name} has dtype {self.dtype}, expected plain data of a fixed size")
        return self.dtype.itemsize

    def expect_dtype_of(self, other: "Spec") -> None:
        if self.dtype != other.dtype:
            ours, theirs = short_name(self.dtype), short_name(other.dtype)
            raise FuelTypeError(f"{self.name} has dtype {ours}, expected {theirs} like {other.name}")

    def expect_shape(self, shape: Shape) -> None:
        if self.shape != shape:
            raise FuelValueError(f"{self.name} has shape {self.shape}, expected {shape}")

    def expect_like(self, other: "Spec") -> None:
        self.expect_dtype_of(other)
        self.expect_shape(other.shape)

    def expect_rank(self, rank: int, or_more: bool = False) -> None:
        if len(self.shape) < rank or (len(self.shape) > rank and not or_more):
            raise FuelValueError(f"{self.name} has shape {self.shape}, expected {'at least ' * or_more}{rank} axes")

    def axis(self, axis: Any) -> int:
        """Checks an axis, which may be negative, and returns it counted from the front."""
        rank, axis = len(self.shape), scalars.integer("axis", axis)
        if not -rank <= axis < rank:
            raise FuelValueError(
                f"axis is {axis}, expected one in [{-rank}, {rank}) for {self.name} of shape {self.shape}"
            )
        return int(axis % rank)

    def rows(self) -> Fields:
        """Builds the parameters that describe the operand as rows along its last axis."""
        self.expect_rank(1, or_more=True)
        return {"dtype": self.tag(), "rows": math.prod(self.shape[:-1]), "width": self.shape[-1]}

    def broadcast_to(self, shape: Shape) -> int:
        """Checks that the operand broadcasts to `shape`, and returns a bit mask of the axes along which it repeats."""
        if not broadcasts(self.shape, shape):
            raise FuelValueError(f"{self.name} has shape {self.shape}, expected one that broadcasts to {shape}")
        return broadcast_mask(self.shape, len(shape))


def vector_tag(vector: Spec | None, tag: str, width: int) -> str:
    """Checks an optional weight or bias for rows of that tag and width."""
    if vector is None:
        return tag
    vector.expect_shape((width,))
    return vector.companion_tag(tag)


def readable_strides(x: Spec, byte_strides: Shape | None) -> tuple[Shape, bool]:
    """Returns strides in elements for a product's operand, and whether the kernel can read the view in place.

    If it cannot, the strides are dense ones, and the runner makes a dense copy where one is needed.
    """
    dense, item = dense_strides(x.shape), x.dtype.itemsize
    if byte_strides is None or not x.size:
        return dense, False
    given = [
        stride if size > 1 else item * usual for size, stride, usual in zip(x.shape, byte_strides, dense, strict=True)
    ]
    inner = [stride for size, stride in zip(x.shape[-2:], given[-2:], strict=True) if size > 1]
    if any(stride < 0 or stride % item for stride in given) or (inner and item not in inner):
        return dense, False
    return tuple(stride // item for stride in given), True


def row_stride(x: Spec, byte_strides: Shape) -> int | None:
    """Returns the stride between rows in elements, or None unless the rows are dense and evenly spaced."""
    steps, in_place = readable_strides(x, byte_strides)
    axes = [(size, step) for size, step in zip(x.shape[:-1], steps, strict=False) if size > 1]
    even = all(always_equal(outer, size * step) for (_, outer), (size, step) in pairwise(axes))
    return axes[-1][1] if in_place and axes and even and steps[-1] == 1 and axes[-1][1] >= x.shape[-1] else None


def common_shape(*specs: Spec) -> Shape:
    rank = max(len(spec.shape) for spec in specs)
    padded = ((1,) * (rank - len(spec.shape)) + spec.shape for spec in specs)
    columns = [[size for size in sizes if size != 1] or [1] for sizes in zip(*padded, strict=True)]
    if any(size != first for first, *others in columns for size in others):
        found = " and ".join(f"{spec.name} has shape {spec.shape}" for spec in specs)
        raise FuelValueError(f"{found}, expected shapes that broadcast together")
    return tuple(sizes[0] for sizes in columns)


def rounded(value: float, dtype: Any) -> Any:
    """Rounds a number to a 0-d array of `dtype`. Overflow gives infinity, with no warning."""
    with np.errstate(over="ignore"):
        return np.array(value, dtype)


def integer_like(name: str, value: Any, dtype: Dtype) -> Any:
    """Converts a number to a 0-d array of an integer or bool `dtype`, after checking that it fits exactly."""
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return np.array(scalars.integer(name, whole, low, high), dtype)


def propagates(nan: Any) -> bool:
    return scalars.one_of("nan", nan, ("skip", "propagate")) == "propagate"
