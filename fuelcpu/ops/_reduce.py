"""Reductions."""

from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import around_axis, axes_mask, ranked, reduced_to
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, propagates

Axes = int | tuple[int, ...] | None


@Plan("x")
def _reduce(op: str, x: Spec, axis: Any, keepdims: Any, nan: Any) -> Call:
    listed = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = {x.axis(each) for each in listed}
    if len(axes) < len(listed):
        raise FuelValueError(f"axis is {axis}, expected no axis twice")
    keeps = _scalars.flag("keepdims", keepdims)
    shape = tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keeps or at not in axes)
    fields = {"op": op, "dtype": x.tag(), "propagate_nan": propagates(nan), **ranked(x.shape)}
    return Call("reduce", {**fields, "reduced": axes_mask(axes)}, shape, x.dtype)


def sum(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Array:
    """The sum over one axis, several, or all. Sums are blocked, and never held in a narrow type."""
    return run(_reduce, "sum", (axis, keepdims, "skip"), out, x)


def mean(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Array:
    """The mean over one axis, several, or all. Reducing an empty axis is an error."""
    return run(_reduce, "mean", (axis, keepdims, "skip"), out, x)


def max(x: Any, axis: Axes = None, keepdims: bool = False, nan: str = "skip", *, out: Any = None) -> Array:
    """The maximum. NaN is skipped unless `nan="propagate"`, and a group with no number gives -inf."""
    return run(_reduce, "max", (axis, keepdims, nan), out, x)


def min(x: Any, axis: Axes = None, keepdims: bool = False, nan: str = "skip", *, out: Any = None) -> Array:
    """The minimum. NaN is skipped unless `nan="propagate"`, and a group with no number gives +inf."""
    return run(_reduce, "min", (axis, keepdims, nan), out, x)


@Plan("x")
def _reduce_to(op: str, x: Spec, shape: Any) -> Call:
    shape = _scalars.sizes("shape", shape)
    return Call(
        "reduce", {"op": op.removesuffix("_to"), "dtype": x.tag(), **reduced_to(x.shape, shape)}, shape, x.dtype
    )


def sum_to(x: Any, shape: Any, *, out: Any = None) -> Array:
    """Sums x down to `shape`, which must broadcast to x's. It is the gradient of that broadcast."""
    return run(_reduce_to, "sum_to", (shape,), out, x)


def max_to(x: Any, shape: Any, *, out: Any = None) -> Array:
    """The maximum of x down to `shape`, which must broadcast to x's. NaN is skipped."""
    return run(_reduce_to, "max_to", (shape,), out, x)


@Plan("x grad")
def _max_to_backward(op: str, x: Spec, grad: Spec) -> Call:
    grad.expect_dtype_of(x)
    return Call(
        "max_backward", {"dtype": x.tag(), "reduced": grad.broadcast_to(x.shape), **ranked(x.shape)}, x.shape, x.dtype
    )


def max_to_backward(x: Any, grad: Any, *, out: Any = None) -> Array:
    """The gradient of `max_to(x, grad.shape)`. Elements that tie for a maximum share its gradient equally."""
    return run(_max_to_backward, "max_to_backward", (), out, x, grad)


@Plan("x")
def _cumsum(op: str, x: Spec, axis: Any) -> Call:
    return Call("cumsum", {"dtype": x.tag(), **around_axis(x.shape, x.axis(axis))}, x.shape, x.dtype)


def cumsum(x: Any, axis: int = -1, *, out: Any = None) -> Array:
    """Inclusive prefix sums. The running total is never held in a narrow type."""
    return run(_cumsum, "cumsum", (axis,), out, x)


@Plan("x")
def _arg_extreme(op: str, x: Spec, axis: Any, nan: Any) -> Call:
    axis = x.axis(axis)
    fields = {
        "dtype": x.tag(),
        "minimum": op == "argmin",
        "propagate_nan": propagates(nan),
        **around_axis(x.shape, axis),
    }
    return Call("arg_extreme", fields, x.shape[:axis] + x.shape[axis + 1 :], np.dtype(np.uint32))


def argmax(x: Any, axis: int = -1, nan: str = "skip", *, out: Any = None) -> Array:
    """The uint32 index of the first maximum. NaN is skipped, unless `nan="propagate"` lets the first one win."""
    return run(_arg_extreme, "argmax", (axis, nan), out, x)


def argmin(x: Any, axis: int = -1, nan: str = "skip", *, out: Any = None) -> Array:
    """The uint32 index of the first minimum. NaN is skipped, unless `nan="propagate"` lets the first one win."""
    return run(_arg_extreme, "argmin", (axis, nan), out, x)
