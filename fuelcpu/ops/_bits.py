"""Logic on the bits of integers, and shifts."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuelcpu._core import routines
from fuelcpu._core.dtypes import INTEGERS, Array
from fuelcpu._core.geometry import ranked
from fuelcpu.ops._elementwise import cast, mul
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._spec import Spec, common_shape, integer_like
from fuelcpu.ops._types import Operand, Out

_op = family("elementwise", exact=True, elementwise=True, axes="")


def _sample(axes: str = "*n *n") -> Sample:
    return Sample(MATRIX, axes=axes, arrange=lambda *floats: [cast(mul(x, 16), np.int32) for x in floats])


def _plan(*given: Any) -> Call:
    *inputs, op = given
    inputs[-1].expect_dtype_of(inputs[0])
    shape = common_shape(*inputs)
    fields = {"op": op, "dtype": inputs[0].tag(INTEGERS), "broadcast": [Spec.broadcast_to(x, shape) for x in inputs]}
    return Call(routines.BITWISE, fields | ranked(shape), shape, inputs[0].dtype)


_UNARY, _BINARY = Planner("x")(_plan), Planner("a b")(_plan)


def _number_like(name: str, number: int, other: Array) -> Array:
    Spec("the other operand", other.shape, other.dtype).tag(INTEGERS)
    return integer_like(name, number, other.dtype)  # type: ignore[no-any-return]


def _run_binary(op: str, a: Any, b: Any, out: Any) -> Array:
    if type(b) is int:
        b = _number_like("b", b, a := as_operand("a", a))
    elif type(a) is int:
        a = _number_like("a", a, b := as_operand("b", b))
    return run(_BINARY, (op,), out, a, b)


@_op(_sample())
def bitwise_and(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a & b for integers, with broadcasting."""
    return _run_binary("and", a, b, out)


@_op(_sample())
def bitwise_or(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a | b for integers, with broadcasting."""
    return _run_binary("or", a, b, out)


@_op(_sample())
def bitwise_xor(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a ^ b for integers, with broadcasting."""
    return _run_binary("xor", a, b, out)


@_op(_sample("*n"))
def bitwise_not(x: Operand, *, out: Out = None) -> Array:
    """~x for integers."""
    return run(_UNARY, ("not",), out, x)


@_op(_sample())
def bitwise_left_shift(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a << b, with broadcasting. A count that is negative, or at least the number of bits, gives 0."""
    return _run_binary("shift_left", a, b, out)


@_op(_sample())
def bitwise_right_shift(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a >> b, keeping the sign. A count that is negative, or at least the number of bits, gives 0 or -1."""
    return _run_binary("shift_right", a, b, out)
