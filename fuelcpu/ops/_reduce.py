"""Reductions."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import FLOATS, NUMBERS, Array, Dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape, around_axis, axes_mask, ranked, reduced_to
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, run
from fuelcpu.ops._samples import LOGITS, MATRIX, Sample
from fuelcpu.ops._spec import Spec, propagates
from fuelcpu.ops._types import Operand, Out, Sizes

_op = family("reductions")

Axes = int | tuple[int, ...] | None


def _over_axes(x: Spec, axis: Any, keepdims: Any) -> tuple[Fields, Shape]:
    """The fields that say what is reduced, and the result's shape."""
    listed = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = {x.axis(each) for each in listed}
    if len(axes) < len(listed):
        raise FuelValueError(f"axis is {axis}, expected no axis twice")
    keeps = scalars.flag("keepdims", keepdims)
    shape = tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keeps or at not in axes)
    return {"reduced": axes_mask(axes), **ranked(x.shape)}, shape


def _sum_types(x: Spec) -> tuple[Fields, Dtype]:
    """Returns the parameters that describe a sum's input type, and the dtype of the result."""
    kind = x.dtype.kind
    fields = {"dtype": x.number_tag(NUMBERS), "widens": kind in "iub", "from_bool": kind == "b"}
    return fields, np.dtype(np.uint64 if kind == "u" else np.int64) if kind in "iub" else x.dtype


@Planner("x")
def reduction(x: Spec, op: str, axis: Any, keepdims: Any, nan: Any) -> Call:
    fields, shape = _over_axes(x, axis, keepdims)
    if op == "sum":
        types, dtype = _sum_types(x)
    elif op in ("any", "all"):
        types, dtype = {"dtype": "u8"}, np.dtype(bool)
    else:
        types, dtype = {"dtype": x.tag(FLOATS if op == "mean" else NUMBERS)}, x.dtype
    return Call(routines.REDUCE, {"op": op, "propagate_nan": propagates(nan), **types, **fields}, shape, dtype)


@_op(Sample(MATRIX, axis=0), key="sum_reduce")
def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, out: Out = None) -> Array:
    """The sum over one axis, several, or all.

    It is never accumulated in a narrow float type. Integers and bools give a 64-bit result.
    """
    return run(reduction, ("sum", axis, keepdims, "skip"), out, x)


@_op(Sample(MATRIX, axis=1), key="mean_reduce")
def mean(x: Operand, axis: Axes = None, keepdims: bool = False, *, out: Out = None) -> Array:
    """The mean over one axis, several, or all. Reducing an empty axis is an error."""
    return run(reduction, ("mean", axis, keepdims, "skip"), out, x)


@Planner("x")
def _variance(x: Spec, root: bool, axis: Any, keepdims: Any, correction: Any) -> Call:
    fields, shape = _over_axes(x, axis, keepdims)
    own = {"dtype": x.tag(), "root": root, "correction": scalars.real("correction", correction)}
    return Call(routines.VARIANCE, fields | own, shape, x.dtype)


@_op(Sample(MATRIX, axis=1), key="variance")
def var(x: Operand, axis: Axes = None, keepdims: bool = False, correction: float = 0, *, out: Out = None) -> Array:
    """The variance: the squared deviations from the mean, summed in f64 and divided by (count - `correction`)."""
    return run(_variance, (False, axis, keepdims, correction), out, x)


@_op(Sample(MATRIX, axis=0), key="variance")
def std(x: Operand, axis: Axes = None, keepdims: bool = False, correction: float = 0, *, out: Out = None) -> Array:
    """The standard deviation: the square root of `var`, taken before the variance is rounded."""
    return run(_variance, (True, axis, keepdims, correction), out, x)


@_op(Sample(MATRIX, axis=1), key="max_reduce", exact=True)
def max(x: Operand, axis: Axes = None, keepdims: bool = False, nan: str = "skip", *, out: Out = None) -> Array:
    """The maximum over one axis, several, or all.

    NaN is skipped unless `nan="propagate"`, and a group with no number gives -inf.
    """
    return run(reduction, ("max", axis, keepdims, nan), out, x)


@_op(Sample(MATRIX, axis=0), key="min_reduce", exact=True)
def min(x: Operand, axis: Axes = None, keepdims: bool = False, nan: str = "skip", *, out: Out = None) -> Array:
    """The minimum over one axis, several, or all.

    NaN is skipped unless `nan="propagate"`, and a group with no number gives +inf.
    """
    return run(reduction, ("min", axis, keepdims, nan), out, x)


@Planner("x")
def _reduce_to(x: Spec, op: str, shape: Any) -> Call:
    shape = scalars.sizes("shape", shape)
    return Call(routines.REDUCE, {"op": op, "dtype": x.tag(), **reduced_to(x.shape, shape)}, shape, x.dtype)


@_op(Sample(MATRIX, shape=lambda new, n: (n.m, 1)), key="reduce_sum_to")
def sum_to(x: Operand, shape: Sizes, *, out: Out = None) -> Array:
    """Sums x down to `shape`, which must broadcast to x's. It is the gradient of that broadcast."""
    return run(_reduce_to, ("sum", shape), out, x)


@_op(Sample(MATRIX, shape=lambda new, n: (n.n,)), key="reduce_max_to", exact=True)
def max_to(x: Operand, shape: Sizes, *, out: Out = None) -> Array:
    """Reduces x to `shape` by taking maxima. `shape` must broadcast to x's shape. NaN is skipped."""
    return run(_reduce_to, ("max", shape), out, x)


@Planner("x grad")
def _max_to_backward(x: Spec, grad: Spec) -> Call:
    grad.expect_dtype_of(x)
    return Call(
        routines.MAX_BACKWARD,
        {"dtype": x.tag(), "reduced": grad.broadcast_to(x.shape), **ranked(x.shape)},
        x.shape,
        x.dtype,
    )


@_op(key="reduce_max_to_backward", axes="mn m1", roundoffs=4)
def max_to_backward(x: Operand, grad: Operand, *, out: Out = None) -> Array:
    """The gradient of `max_to(x, grad.shape)`. Elements that tie for a maximum share its gradient equally."""
    return run(_max_to_backward, (), out, x, grad)


@Planner("x")
def _cumsum(x: Spec, axis: Any) -> Call:
    types, dtype = _sum_types(x)
    return Call(routines.CUMSUM, types | around_axis(x.shape, x.axis(axis)), x.shape, dtype)


@_op()
def cumsum(x: Operand, axis: int = -1, *, out: Out = None) -> Array:
    """Inclusive prefix sums. The running total is never held in a narrow type. Integers and bools give 64 bits."""
    return run(_cumsum, (axis,), out, x)


@Planner("x")
def _arg_extreme(x: Spec, minimum: bool, axis: Any, nan: Any) -> Call:
    axis = x.axis(axis)
    fields = {
        "dtype": x.number_tag(NUMBERS),
        "from_bool": x.dtype == np.bool_,
        "minimum": minimum,
        "propagate_nan": propagates(nan),
        **around_axis(x.shape, axis),
    }
    return Call(routines.ARG_EXTREME, fields, x.shape[:axis] + x.shape[axis + 1 :], np.dtype(np.uint32))


@_op(Sample(LOGITS, axis=-1), key="argmax_dim", exact=True)
def argmax(x: Operand, axis: int = -1, nan: str = "skip", *, out: Out = None) -> Array:
    """The uint32 index of the first maximum. NaN is skipped, unless `nan="propagate"` lets the first one win."""
    return run(_arg_extreme, (False, axis, nan), out, x)


@_op(Sample(MATRIX, axis=0), key="argmin_dim", exact=True)
def argmin(x: Operand, axis: int = -1, nan: str = "skip", *, out: Out = None) -> Array:
    """The uint32 index of the first minimum. NaN is skipped, unless `nan="propagate"` lets the first one win."""
    return run(_arg_extreme, (True, axis, nan), out, x)
