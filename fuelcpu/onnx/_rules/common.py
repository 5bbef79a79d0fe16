"""Helpers that several families of rules share."""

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
    """Checks an axis, and returns it as a non-negative number."""
    expect(-rank <= (axis := int(axis)) < rank, f"the axis is {axis}, expected one in [{-rank}, {rank})")
    return int(axis % rank)


def axes_of(axes: Sequence[Any], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    expect(len({*found}) == len(found), f"the axes are {sample_of([*axes])}, expected none twice")
    return found


def to(x: Any, dtype: Dtype) -> X:
    """Converts a `Value`, a number or a symbolic size to a `Value` of that dtype."""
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
    """Reshapes a vector or a single number to broadcast along `axis`."""
    return x.reshape(()) if x.size == 1 else x.reshape((-1, *[1] * (rank - 1 - axis_of(axis, rank))))


def positions(count: Any, axis: int, rank: int) -> X:
    """Returns `arange(count)`, shaped to broadcast along `axis`."""
    return ops.arange(count).reshape((count, *[1] * (rank - 1 - axis)))


def is_zero(site: Site, x: Any) -> bool:
    """Whether an optional input is absent, or is known to be all zeros."""
    return x is None or (type(elements := site.elements(x)) is np.ndarray and not elements.any())


def computed_on_host(site: Site, function: Callable[..., Any], sizes: Any, shape: Sequence[Any], dtype: Dtype) -> X:
    """Returns a `Value` for the dense array that `function(sizes)` computes, in Python, on each call."""
    slot = site.builder.external(function, [site.builder.slot_for(sizes)], site.node.op, "it depends only on sizes")
    return Value.new(form_of((*shape,), dtype), Kind.ARGUMENT, slot)
