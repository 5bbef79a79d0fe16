"""Views, constants and copies of values, for the code that builds graphs: front ends and passes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fuelcpu._compiler.ir import Value, form_of
from fuelcpu._core.dtypes import Dtype
from fuelcpu._core.geometry import Shape
from fuelcpu._core.sizes import always_equal
from fuelcpu.ops._spec import Spec, common_shape
from fuelcpu.ops._tracing import active_tracer

X: TypeAlias = Any
"""A `Value`. The alias is untyped because the ops are annotated to take arrays, but take values during tracing."""

BOOL, I64, F32, F64 = map(np.dtype, (np.bool_, np.int64, np.float32, np.float64))


def is_value(x: Any) -> bool:
    return type(x) is Value


def is_float(dtype: Dtype) -> bool:
    return dtype.kind not in "biu"


def working(dtype: Dtype) -> Dtype:
    """The dtype in which an op of several steps keeps its intermediates: f32 for a narrower float, else `dtype`."""
    return F32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def broadcast_shape(*values: X) -> Shape:
    return common_shape(*(Spec("an operand", x.shape, x.dtype) for x in values))


def inverse(order: Sequence[int]) -> list[int]:
    """The inverse of a permutation of axes."""
    return sorted(range(len(order)), key=order.__getitem__)


def moved(x: X, source: int, target: int) -> X:
    """A view with one axis moved, as in `np.moveaxis`."""
    order = [*range(x.ndim)]
    order.insert(target % x.ndim, order.pop(source))
    return x.transpose(order)


def expanded(x: X, shape: Sequence[int]) -> X:
    """A view of x that is broadcast to `shape`. The caller must know that the shapes are compatible."""
    if always_equal(x.shape, shape):
        return x
    steps = [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
    return x.viewed(shape, [0] * (len(shape) - len(steps)) + steps)


def unbroadcast(x: X) -> X:
    """Undoes broadcasting: returns a view in which each axis of stride 0 has size 1."""
    if x.form.is_dense:
        return x
    return x.viewed([size if step else 1 for size, step in zip(x.shape, x.strides, strict=True)], x.strides)


def sliced(x: X, axis: int, start: int | None, stop: int | None, step: int = 1) -> X:
    return x[(*[slice(None)] * range(x.ndim)[axis], slice(start, stop, step))]


def with_axis(x: X, axis: int) -> X:
    return x[(*[slice(None)] * (axis % (x.ndim + 1)), None)]


def without_axes(x: X, axes: Sequence[int]) -> X:
    """A view without the given axes, which must have size 1."""
    return x.transpose([axis for axis in range(x.ndim) if axis not in axes and axis - x.ndim not in axes])


def at_least_1d(x: X) -> X:
    return x if x.shape else with_axis(x, 0)


def constant(values: Any, dtype: Dtype) -> X:
    with np.errstate(over="ignore"):
        return active_tracer().constant(np.array(values, dtype))


def uninitialised(shape: Sequence[int], dtype: Dtype) -> X:
    """A new dense temporary, whose contents are undefined."""
    return Value.new(form_of((*shape,), dtype))


def copy_into(dest: X, source: X) -> None:
    """Records a copy of `source`, broadcast to the shape of `dest`."""
    active_tracer().copy(expanded(source, dest.shape), dest)


def writable_copy(x: X) -> X:
    """Records a dense copy of x, and returns the copy, which may be written to."""
    copy_into(copy := uninitialised(x.shape, x.dtype), x)
    return copy
