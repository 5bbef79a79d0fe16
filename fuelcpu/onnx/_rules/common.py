"""What several families of rules need."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Kind, Value, form_of, size_as_value
from fuelcpu._compiler.arrays import X, constant, expanded, working
from fuelcpu._core.dtypes import Dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.sizes import Size, sample_of
from fuelcpu.onnx._rules.table import Site


def expect(holds: Any, problem: str) -> None:
    if not holds:
        raise FuelValueError(problem)


def axis_of(axis: Any, rank: int) -> int:
    """Counted from the front."""
    expect(-rank <= (axis := int(axis)) < rank, f"the axis is {axis}, expected one in [{-rank}, {rank})")
    return int(axis % rank)


def axes_of(axes: Sequence[Any], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    expect(len({*found}) == len(found), f"the axes are {sample_of([*axes])}, expected none twice")
    return found


def to(x: Any, dtype: Dtype) -> X:
    """A value, a number or a symbolic size, as a value of that type."""
    if type(x) is Size:
        return size_as_value(x, dtype)
    if type(x) is not Value:
        return constant(x, dtype)
    return x if x.dtype == dtype else ops.cast(x, dtype)  # type: ignore[arg-type]


def widened(x: X) -> X:
    return to(x, working(x.dtype))


def full(shape: Sequence[Any], number: Any, dtype: Dtype) -> X:
    return expanded(to(number, dtype), (*shape,))


def along(x: X, axis: int, rank: int) -> X:
    """A vector or a single number, shaped to broadcast along that axis."""
    return x.reshape(()) if x.size == 1 else x.reshape((-1, *[1] * (rank - 1 - axis_of(axis, rank))))


def positions(count: Any, axis: int, rank: int) -> X:
    return ops.arange(count).reshape((count, *[1] * (rank - 1 - axis)))


def is_zero(site: Site, x: Any) -> bool:
    """Whether an optional input is absent, or is known to be all zeros."""
    return x is None or (type(elements := site.elements(x)) is np.ndarray and not elements.any())


def computed_on_host(site: Site, function: Callable[..., Any], sizes: Any, shape: Sequence[Any], dtype: Dtype) -> X:
    """The dense array that `function(sizes)` gives in each call."""
    slot = site.builder.external(function, [site.builder.slot_for(sizes)], site.node.op, "it depends only on sizes")
    return Value.new(form_of((*shape,), dtype), Kind.ARGUMENT, slot)
