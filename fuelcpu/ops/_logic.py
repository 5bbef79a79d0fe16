"""Logic on bools. An operand of another type is true where it is not zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.geometry import ranked
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._reduce import Axes, reduction
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._spec import Spec, common_shape
from fuelcpu.ops._tracing import Symbolic
from fuelcpu.ops._types import Mask, Out

_op = family("elementwise", exact=True, elementwise=True, axes="*n:? *n:?")
_reducing_op = family("reductions", exact=True, axes="*n:?")


def _as_mask(name: str, x: Any) -> Array:
    x = as_operand(name, np.asarray(x) if isinstance(x, bool | list | tuple) else x)
    return x if x.dtype.char in "?B" else cast(x, bool)


def _plan(*given: Any) -> Call:
    *inputs, op = given
    shape = common_shape(*inputs)
    fields = {"op": op, "broadcast": [Spec.broadcast_to(x, shape) for x in inputs], **ranked(shape)}
    return Call(routines.LOGICAL, fields, shape, np.dtype(bool))


_UNARY, _BINARY = Planner("x")(_plan), Planner("a b")(_plan)


@_op()
def logical_and(a: Mask, b: Mask, *, out: Out = None) -> Array:
    """a and b as bool, with broadcasting."""
    return run(_BINARY, ("and",), out, _as_mask("a", a), _as_mask("b", b))


@_op()
def logical_or(a: Mask, b: Mask, *, out: Out = None) -> Array:
    """a or b as bool, with broadcasting."""
    return run(_BINARY, ("or",), out, _as_mask("a", a), _as_mask("b", b))


@_op()
def logical_xor(a: Mask, b: Mask, *, out: Out = None) -> Array:
    """Whether just one of a and b is true, with broadcasting."""
    return run(_BINARY, ("xor",), out, _as_mask("a", a), _as_mask("b", b))


@_op(axes="*n:?")
def logical_not(x: Mask, *, out: Out = None) -> Array:
    """not x, as bool."""
    return run(_UNARY, ("not",), out, _as_mask("x", x))


@_reducing_op(Sample(MATRIX, axis=1), key="any_reduce")
def any(x: Mask, axis: Axes = None, keepdims: bool = False, *, out: Out = None) -> Array:
    """Whether some element is true, over one axis, several, or all."""
    return run(reduction, ("any", axis, keepdims, "skip"), out, _as_mask("x", x))


@_reducing_op(Sample(MATRIX, axis=0), key="all_reduce")
def all(x: Mask, axis: Axes = None, keepdims: bool = False, *, out: Out = None) -> Array:
    """Whether every element is true, over one axis, several, or all."""
    return run(reduction, ("all", axis, keepdims, "skip"), out, _as_mask("x", x))


@Planner("x")
def _nonzero(x: Spec, size: Any) -> Call:
    shape = scalars.size("size", size), len(x.shape)
    return Call(routines.NONZERO, {"size": shape[0], **ranked(x.shape)}, shape, np.dtype(np.int64))


@family("movement", exact=True)(Sample(MATRIX, axes="mn:?", size=lambda new, n: n.m * n.n // 2), axes="")
def nonzero(x: Mask, size: int | None = None, *, out: Out = None) -> Array:
    """Returns the i64 indices `[count, x.ndim]` of the nonzero elements, in row-major order.

    With `size`, the result has exactly that many rows, and any spare ones are -1. A traced call must give `size`.
    """
    flags = _as_mask("x", x)
    if size is None:
        if isinstance(flags, Symbolic):
            raise FuelTypeError("size is None, expected a number, since a trace cannot count the elements")
        size = int(np.count_nonzero(flags))
    return run(_nonzero, (size,), out, flags)
