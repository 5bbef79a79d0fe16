"""Views, constants and conversions of traced values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Dtype
from fuelcpu._core.geometry import Shape
from fuelcpu.graph._ir import Kind, Value, form_of, new_tuple
from fuelcpu.graph._traced import Traced
from fuelcpu.ops._tracing import active_tracer, tracing

X: TypeAlias = Any
"""A traced value, which the ops take for an array."""

BOOL, I64, F32, F64 = map(np.dtype, (np.bool_, np.int64, np.float32, np.float64))


def is_traced(x: Any) -> bool:
    return type(x) is Traced


def is_constant(x: X) -> bool:
    return x._value.buffer.kind is Kind.CONSTANT


def is_float(dtype: Dtype) -> bool:
    return dtype.kind not in "biu"


def working(dtype: Dtype) -> Dtype:
    """The type in which an op of several steps keeps its intermediates."""
    return F32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def strided(x: X, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> X:
    buffer, form, start = x._value
    return Traced(x._tracer, new_tuple(Value, (buffer, form_of((*shape,), form.dtype, (*strides,)), start + offset)))


def permuted(x: X, order: Sequence[int]) -> X:
    form = x._value.form
    return strided(x, [form.shape[axis] for axis in order], [form.strides[axis] for axis in order])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def moved(x: X, source: int, target: int) -> X:
    order = [*range(x.ndim)]
    order.insert(target % x.ndim, order.pop(source))
    return permuted(x, order)


def expanded(x: X, shape: Sequence[int]) -> X:
    form = x._value.form
    if form.shape == shape:
        return x
    steps = [step * (size != 1) for size, step in zip(form.shape, form.strides, strict=True)]
    return strided(x, shape, [0] * (len(shape) - len(steps)) + steps)


def compact(x: X) -> X:
    """Without the repeats of broadcasting."""
    form = x._value.form
    if 0 not in form.strides:
        return x
    return strided(x, [size if step else 1 for size, step in zip(form.shape, form.strides, strict=True)], form.strides)


def sliced(x: X, axis: int, start: int | None, stop: int | None, step: int = 1) -> X:
    shape, strides = [*x.shape], [*x.strides]
    kept = range(shape[axis])[start:stop:step]
    offset = kept.start * strides[axis] if kept else 0
    shape[axis], strides[axis] = len(kept), strides[axis] * step if len(kept) > 1 else strides[axis]
    return strided(x, shape, strides, offset)


def with_axis(x: X, axis: int) -> X:
    shape, strides = [*x.shape], [*x.strides]
    shape.insert(axis := axis % (x.ndim + 1), 1)
    strides.insert(axis, 0)
    return strided(x, shape, strides)


def without_axes(x: X, axes: Sequence[int]) -> X:
    kept = [axis for axis in range(x.ndim) if axis not in axes and axis - x.ndim not in axes]
    return permuted(x, kept)


def reshaped(x: X, shape: Sequence[int]) -> X:
    return x if x.shape == (shape := (*shape,)) else x.reshape(shape)


def at_least_1d(x: X) -> X:
    return x if x.shape else with_axis(x, 0)


def constant(values: Any, dtype: Dtype) -> X:
    with np.errstate(over="ignore"):
        return active_tracer().constant(np.array(values, dtype))


def rounded(number: float, dtype: Dtype) -> float:
    """As PyTorch does it, which reaches a narrow type by way of f32."""
    with tracing(None):
        return float(ops.cast(ops.cast(np.array(number, F64), working(dtype)), dtype))


def full(shape: Sequence[int], value: Any, dtype: Dtype) -> X:
    return expanded(to(value, dtype), (*shape,))


def positions(count: int) -> X:
    if count <= 1024:
        return constant(np.arange(count), I64)
    grid = ops.add(with_axis(ops.mul(positions(-(-count // 1024)), 1024), 1), positions(1024))
    return sliced(reshaped(grid, (-1,)), 0, 0, count)


def to(x: Any, dtype: Dtype) -> X:
    """A traced value or a number, as PyTorch converts it."""
    if type(x) is not Traced:
        return constant(float(x) if is_float(dtype) else x, dtype)
    if (given := x._value.form.dtype) == dtype:
        return x
    if is_float(given) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = pointwise(ops.cast, x, dtype=I64)  # It wraps, where ours would saturate.
    return pointwise(ops.cast, x, dtype=dtype)


def pointwise(op: Callable[..., Any], *operands: Any, **options: Any) -> X:
    """Works once on what is broadcast, and in the order in which the largest operand lies in memory."""
    forms = [x._value.form for x in operands if type(x) is Traced]
    if all(form.is_dense for form in forms):
        return op(*operands, **options)
    shape = np.broadcast_shapes(*(form.shape for form in forms))
    small = [compact(expanded(x, shape)) if type(x) is Traced else x for x in operands]
    lead = max((x._value.form for x in small if type(x) is Traced), key=lambda form: (form.size, form.is_dense))
    long = [axis for axis, size in enumerate(lead.shape) if size > 1]
    places = dict(zip(long, sorted(long, key=lambda axis: -lead.strides[axis]), strict=True))
    order = [places.get(axis, axis) for axis in range(len(shape))]
    result = op(*[permuted(x, order) if type(x) is Traced else x for x in small], **options)
    return expanded(permuted(result, inverse(order)), shape)


def blank(shape: Shape, dtype: Dtype) -> X:
    return Traced(active_tracer(), Value.new(form_of(shape, dtype)))


def assign(dest: X, source: X) -> None:
    active_tracer().copy(expanded(to(source, dest.dtype), dest.shape)._value, dest._value)


def scratch(x: X) -> X:
    """A dense copy that may be written to."""
    assign(copy := blank(x.shape, x.dtype), x)
    return copy
