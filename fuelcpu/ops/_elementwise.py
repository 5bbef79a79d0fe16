"""Elementwise ops and casts."""

import struct
from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import CASTABLE, COMPARISONS
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._errors import blaming
from fuelcpu._geometry import ranked
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import PYTHON_SCALARS, Spec, common_shape, propagates, rounded


def _map(formula: str, like: Spec, *inputs: Spec, **scalars: Any) -> Call:
    """`like` sets the dtype."""
    shape = common_shape(*inputs)
    fields = {
        "formula": f"formula_{formula}",
        "dtype": like.tag(),
        "input_dtypes": [spec.tag() for spec in inputs],
        "broadcast": [spec.broadcast_to(shape) for spec in inputs],
        **ranked(shape),
    }
    return Call("map", fields | scalars, shape, np.dtype(bool) if formula in COMPARISONS else like.dtype)


@Plan("x")
def _unary(op: str, x: Spec) -> Call:
    return _map("gelu" if op == "gelu_tanh" else op, x, x)


def _plan_pair(op: str, a: Spec, b: Spec, scalar_at: int | None, option: Any) -> Call:
    if scalar_at is None:
        a.tag()
        b.expect_dtype_of(a)
    formula = op
    if op in ("maximum", "minimum") and propagates(option):
        formula += "_propagate"
    if op == "bias_gelu" and _scalars.one_of("approximate", option, ("tanh", "none")) == "none":
        formula += "_erf"
    exponent = _scalars.int32("n", option) if op == "powi_backward" else 0
    return _map(formula, b if scalar_at == 0 else a, a, b, exponent=exponent)


_A_B, _GATE_UP, _X_BIAS, _X_GRAD, _Y_GRAD = (
    Plan(names)(_plan_pair) for names in ("a b", "gate up", "x bias", "x grad", "y grad")
)


def _binary(op: str, a: Any, b: Any, out: Any, option: Any = None, plan: Plan = _A_B) -> Array:
    if type(a) not in PYTHON_SCALARS and type(b) not in PYTHON_SCALARS:
        return run(plan, op, (None, option), out, a, b)
    # A Python scalar is taken at the working precision of the other operand.
    operands, at = [a, b], int(type(b) in PYTHON_SCALARS)
    operands[1 - at] = other = intake(op, plan.names[1 - at], operands[1 - at])
    working = np.float64 if other.itemsize == 8 else np.float32
    if -1e38 < operands[at] < 1e38:
        operands[at] = np.array(operands[at], working)
    else:
        with blaming(op):
            operands[at] = rounded(_scalars.real(plan.names[at], operands[at]), working)
    return run(plan, op, (at, option), out, *operands)


def _by_bits(op: str, **scalars: Any) -> bytes:
    """Two scalars as an option. By value, the memo would take -0 for +0."""
    try:
        return struct.pack("dd", *scalars.values())
    except (struct.error, OverflowError):
        with blaming(op):
            return struct.pack("dd", *(_scalars.real(name, value) for name, value in scalars.items()))


@Plan("x")
def _with_scalars(op: str, x: Spec, bits: bytes) -> Call:
    return _map(op, x, x, scalars=struct.unpack("dd", bits))


@Plan("x")
def _powi(op: str, x: Spec, n: Any) -> Call:
    return _map(op, x, x, exponent=_scalars.int32("n", n))


def add(a: Any, b: Any, *, out: Any = None) -> Array:
    """a + b, with broadcasting."""
    return _binary("add", a, b, out)


def sub(a: Any, b: Any, *, out: Any = None) -> Array:
    """a - b, with broadcasting."""
    return _binary("sub", a, b, out)


def mul(a: Any, b: Any, *, out: Any = None) -> Array:
    """a * b, with broadcasting."""
    return _binary("mul", a, b, out)


def div(a: Any, b: Any, *, out: Any = None) -> Array:
    """a / b, with broadcasting."""
    return _binary("div", a, b, out)


def pow(a: Any, b: Any, *, out: Any = None) -> Array:
    """a to the power b as in C, with broadcasting."""
    return _binary("pow", a, b, out)


def rem(a: Any, b: Any, *, out: Any = None) -> Array:
    """a - floor(a / b) * b, evaluated exactly, so with the sign of b. It broadcasts."""
    return _binary("rem", a, b, out)


def eq(a: Any, b: Any, *, out: Any = None) -> Array:
    """a == b as bool, with broadcasting."""
    return _binary("eq", a, b, out)


def ne(a: Any, b: Any, *, out: Any = None) -> Array:
    """a != b as bool, with broadcasting. It is the only comparison that NaN passes."""
    return _binary("ne", a, b, out)


def lt(a: Any, b: Any, *, out: Any = None) -> Array:
    """a < b as bool, with broadcasting."""
    return _binary("lt", a, b, out)


def le(a: Any, b: Any, *, out: Any = None) -> Array:
    """a <= b as bool, with broadcasting."""
    return _binary("le", a, b, out)


def gt(a: Any, b: Any, *, out: Any = None) -> Array:
    """a > b as bool, with broadcasting."""
    return _binary("gt", a, b, out)


def ge(a: Any, b: Any, *, out: Any = None) -> Array:
    """a >= b as bool, with broadcasting."""
    return _binary("ge", a, b, out)


def maximum(a: Any, b: Any, nan: str = "skip", *, out: Any = None) -> Array:
    """The greater of a and b, with broadcasting. NaN counts as absent, unless `nan="propagate"`."""
    return _binary("maximum", a, b, out, nan)


def minimum(a: Any, b: Any, nan: str = "skip", *, out: Any = None) -> Array:
    """The lesser of a and b, with broadcasting. NaN counts as absent, unless `nan="propagate"`."""
    return _binary("minimum", a, b, out, nan)


def neg(x: Any, *, out: Any = None) -> Array:
    """-x."""
    return run(_unary, "neg", (), out, x)


def abs(x: Any, *, out: Any = None) -> Array:
    """|x|."""
    return run(_unary, "abs", (), out, x)


def sqr(x: Any, *, out: Any = None) -> Array:
    """x * x."""
    return run(_unary, "sqr", (), out, x)


def sqrt(x: Any, *, out: Any = None) -> Array:
    """The square root."""
    return run(_unary, "sqrt", (), out, x)


def recip(x: Any, *, out: Any = None) -> Array:
    """1 / x."""
    return run(_unary, "recip", (), out, x)


def rsqrt(x: Any, *, out: Any = None) -> Array:
    """1 / sqrt(x)."""
    return run(_unary, "rsqrt", (), out, x)


def exp(x: Any, *, out: Any = None) -> Array:
    """e to the power x."""
    return run(_unary, "exp", (), out, x)


def log(x: Any, *, out: Any = None) -> Array:
    """The natural logarithm."""
    return run(_unary, "log", (), out, x)


def sin(x: Any, *, out: Any = None) -> Array:
    """The sine of radians, of any size."""
    return run(_unary, "sin", (), out, x)


def cos(x: Any, *, out: Any = None) -> Array:
    """The cosine of radians, of any size."""
    return run(_unary, "cos", (), out, x)


def tanh(x: Any, *, out: Any = None) -> Array:
    """The hyperbolic tangent."""
    return run(_unary, "tanh", (), out, x)


def erf(x: Any, *, out: Any = None) -> Array:
    """The error function."""
    return run(_unary, "erf", (), out, x)


def relu(x: Any, *, out: Any = None) -> Array:
    """0 where x < 0, else x, so NaN and -0 pass through."""
    return run(_unary, "relu", (), out, x)


def step(x: Any, *, out: Any = None) -> Array:
    """1 where x > 0, else 0, also for NaN."""
    return run(_unary, "step", (), out, x)


def sign(x: Any, *, out: Any = None) -> Array:
    """1 where x > 0, -1 where x < 0, else 0, also for NaN."""
    return run(_unary, "sign", (), out, x)


def floor(x: Any, *, out: Any = None) -> Array:
    """x rounded down."""
    return run(_unary, "floor", (), out, x)


def ceil(x: Any, *, out: Any = None) -> Array:
    """x rounded up."""
    return run(_unary, "ceil", (), out, x)


def round(x: Any, *, out: Any = None) -> Array:
    """x rounded to the nearest integer, with halves to the even one."""
    return run(_unary, "round", (), out, x)


def sigmoid(x: Any, *, out: Any = None) -> Array:
    """1 / (1 + exp(-x))."""
    return run(_unary, "sigmoid", (), out, x)


def silu(x: Any, *, out: Any = None) -> Array:
    """x / (1 + exp(-x))."""
    return run(_unary, "silu", (), out, x)


def gelu_tanh(x: Any, *, out: Any = None) -> Array:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))."""
    return run(_unary, "gelu_tanh", (), out, x)


def gelu_erf(x: Any, *, out: Any = None) -> Array:
    """x / 2 * (1 + erf(x / sqrt(2)))."""
    return run(_unary, "gelu_erf", (), out, x)


def softplus(x: Any, *, out: Any = None) -> Array:
    """log(1 + exp(x)), with no overflow and no threshold."""
    return run(_unary, "softplus", (), out, x)


def affine(x: Any, mul: float, add: float, *, out: Any = None) -> Array:
    """mul * x + add."""
    return run(_with_scalars, "affine", (_by_bits("affine", mul=mul, add=add),), out, x)


def clamp(x: Any, min: float, max: float, *, out: Any = None) -> Array:
    """x limited to [min, max]. NaN stays NaN. A bound may be infinite, but not NaN."""
    return run(_with_scalars, "clamp", (_by_bits("clamp", min=min, max=max),), out, x)


def powi(x: Any, n: int, *, out: Any = None) -> Array:
    """x to a 32-bit integer power, by repeated squaring. n = 0 gives 1 even for NaN."""
    return run(_powi, "powi", (n,), out, x)


def powi_backward(x: Any, grad: Any, n: int, *, out: Any = None) -> Array:
    """n * x^(n - 1) * grad, and 0 for n = 0."""
    return _binary("powi_backward", x, grad, out, n, _X_GRAD)


def relu_backward(y: Any, grad: Any, *, out: Any = None) -> Array:
    """grad where y > 0, else 0."""
    return _binary("relu_backward", y, grad, out, plan=_Y_GRAD)


def silu_mul(gate: Any, up: Any, *, out: Any = None) -> Array:
    """silu(gate) * up, with no rounding to a narrow type in between."""
    return _binary("silu_mul", gate, up, out, plan=_GATE_UP)


def bias_gelu(x: Any, bias: Any, approximate: str = "tanh", *, out: Any = None) -> Array:
    """gelu_tanh(x + bias), or gelu_erf with `approximate="none"`, with no rounding to a narrow type in between."""
    return _binary("bias_gelu", x, bias, out, approximate, _X_BIAS)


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
