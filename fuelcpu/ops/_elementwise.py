"""Elementwise ops and casts."""

from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import CASTABLE
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._errors import blaming
from fuelcpu._geometry import ranked
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import Spec, common_shape, rounded

_SCALARS = (float, int, bool, np.float64)


def _map(formula: str, like: Spec, *inputs: Spec) -> Call:
    """`like` sets the dtype."""
    shape = common_shape(*inputs)
    fields = {
        "formula": f"formula_{formula}",
        "dtype": like.tag(),
        "input_dtypes": [spec.tag() for spec in inputs],
        "broadcast": [spec.broadcast_to(shape) for spec in inputs],
        **ranked(shape),
    }
    return Call("map", fields, shape, like.dtype)


@Plan("x")
def _unary(op: str, x: Spec) -> Call:
    return _map(op, x, x)


def _plan_pair(op: str, a: Spec, b: Spec, formula: str, scalar_at: int | None) -> Call:
    if scalar_at is None:
        a.tag()
        b.expect_dtype_of(a)
    return _map(formula, b if scalar_at == 0 else a, a, b)


_A_AND_B, _GATE_AND_UP = Plan("a b")(_plan_pair), Plan("gate up")(_plan_pair)


def _binary(op: str, a: Any, b: Any, out: Any, formula: str = "", plan: Plan = _A_AND_B) -> Array:
    if type(a) not in _SCALARS and type(b) not in _SCALARS:
        return run(plan, op, (formula or op, None), out, a, b)
    # A Python scalar is taken at the working precision of the other operand.
    operands, at = [a, b], int(type(b) in _SCALARS)
    operands[1 - at] = other = intake(op, plan.names[1 - at], operands[1 - at])
    value = operands[at]
    if type(value) is float and abs(value) < 1e38:
        operands[at] = np.array(value, np.float64 if other.itemsize == 8 else np.float32)
    else:
        with blaming(op):
            operands[at] = rounded(
                _scalars.real(plan.names[at], value), np.float64 if other.itemsize == 8 else np.float32
            )
    return run(plan, op, (formula or op, at), out, *operands)


def add(a: Any, b: Any, *, out: Any = None) -> Array:
    """a + b, with broadcasting."""
    return _binary("add", a, b, out)


def mul(a: Any, b: Any, *, out: Any = None) -> Array:
    """a * b, with broadcasting."""
    return _binary("mul", a, b, out)


def silu(x: Any, *, out: Any = None) -> Array:
    """x / (1 + exp(-x))."""
    return run(_unary, "silu", (), out, x)


def silu_mul(gate: Any, up: Any, *, out: Any = None) -> Array:
    """silu(gate) * up, with no rounding to a narrow type in between."""
    return _binary("silu_mul", gate, up, out, plan=_GATE_AND_UP)


@Plan("x")
def _cast(op: str, x: Spec, dtype: Any, saturate: Any) -> Call:
    target = Spec("the result", x.shape, as_dtype(dtype).newbyteorder("="))
    fields = {
        "from": x.tag(CASTABLE),
        "to": target.tag(CASTABLE),
        "count": x.size,
        "saturate": _scalars.flag("saturate", saturate),
    }
    return Call("cast", fields, x.shape, target.dtype)


def cast(x: Any, dtype: Any, saturate: bool = True, *, out: Any = None) -> Array:
    """Converts between any two of the six float types, rounding once, to nearest even.

    An fp8 target turns anything too large, infinities included, into its largest value. With `saturate=False`
    it overflows into NaN (f8e4m3) or infinity (f8e5m2).
    """
    return run(_cast, "cast", (dtype, saturate), out, x)
