"""Elementwise ops and casts.

The first two arguments of `@formula` are the op's rough cost in cycles per vector, and its largest error in ULP.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import CASTABLE, INTEGERS, Array, as_dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu.ops._formulas import binary, formula, plan_formula, planner, unary
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, plain, run
from fuelcpu.ops._samples import LONG_ROWS, MATRIX, Sample
from fuelcpu.ops._spec import PYTHON_SCALARS, Spec, integer_like, propagates
from fuelcpu.ops._types import DtypeLike, Operand, Out

_op = family("elementwise")
_GELU_NOTE = "for x < 0, add 4 unit roundoffs of the working type times |x|"


@formula(1, 0.5, integers=True)
def add(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a + b, with broadcasting."""


@formula(1, 0.5, integers=True)
def sub(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a - b, with broadcasting."""


@formula(1, 0.5, integers=True)
def mul(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a * b, with broadcasting."""


@formula(4, 0.5, roundoffs=4)
def div(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a / b, with broadcasting."""


_SMALL_EXPONENTS = {-4, -3, 5, *(halves / 2 for halves in range(-5, 9) if halves)}
"""The exponents for which multiplications and a square root stay within `pow`'s error bound."""


def _halves_if_small(exponent: Any) -> int:
    return int(2 * exponent) if type(exponent) in PYTHON_SCALARS and exponent in _SMALL_EXPONENTS else 0


@Planner("a b")
def _small_power(a: Spec, b: Spec, name: str, scalar_at: int, halves: int) -> Call:
    return plan_formula((a, b), name, scalar_at, exponent=halves)


@formula(35, 4, flops=10, roundoffs=16, axes="*n:+ *n")
def pow(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a to the power b as in C, with broadcasting."""
    halves = _halves_if_small(b)
    return binary("pow", a, b, out, _small_power, halves) if halves else binary("pow", a, b, out)


@formula(8, 0.5, roundoffs=2, integers=True, refuses="iu")
def rem(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """The remainder a - floor(a / b) * b, with broadcasting. It is evaluated exactly, and has the sign of b."""


@formula(14, 2, integers=True, roundoffs=4, refuses="iu")
def floor_div(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a / b rounded down, as Python's // gives it, with broadcasting. An integer divisor of 0 is an error."""


@formula(2, 0, predicate=True, integers=True)
def eq(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a == b as bool, with broadcasting."""


@formula(2, 0, predicate=True, integers=True)
def ne(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a != b as bool, with broadcasting. It is the only comparison that NaN passes."""


@formula(2, 0, predicate=True, integers=True)
def lt(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a < b as bool, with broadcasting."""


@formula(2, 0, predicate=True, integers=True)
def le(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a <= b as bool, with broadcasting."""


@formula(2, 0, predicate=True, integers=True)
def gt(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a > b as bool, with broadcasting."""


@formula(2, 0, predicate=True, integers=True)
def ge(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """a >= b as bool, with broadcasting."""


@formula(1, 0, also=("maximum_propagate", 3, {"nan": "propagate"}), integers=True)
def maximum(a: Operand, b: Operand, nan: str = "skip", *, out: Out = None) -> Array:
    """The greater of a and b, with broadcasting. NaN counts as absent, unless `nan="propagate"`."""
    return binary("maximum_propagate" if propagates(nan) else "maximum", a, b, out)


@formula(1, 0, also=("minimum_propagate", 3, {"nan": "propagate"}), integers=True)
def minimum(a: Operand, b: Operand, nan: str = "skip", *, out: Out = None) -> Array:
    """The lesser of a and b, with broadcasting. NaN counts as absent, unless `nan="propagate"`."""
    return binary("minimum_propagate" if propagates(nan) else "minimum", a, b, out)


@formula(1, 0, integers=True)
def neg(x: Operand, *, out: Out = None) -> Array:
    """-x."""


@formula(1, 0, integers=True)
def abs(x: Operand, *, out: Out = None) -> Array:
    """|x|."""


@formula(1, 0.5)
def sqr(x: Operand, *, out: Out = None) -> Array:
    """x * x."""


@formula(5, 0.5, roundoffs=4, axes="*n:+")
def sqrt(x: Operand, *, out: Out = None) -> Array:
    """The square root."""


@formula(4, 0.5, roundoffs=4)
def recip(x: Operand, *, out: Out = None) -> Array:
    """1 / x."""


@formula(9, 1.5, axes="*n:+")
def rsqrt(x: Operand, *, out: Out = None) -> Array:
    """1 / sqrt(x)."""


@formula(6, 3, flops=10)
def exp(x: Operand, *, out: Out = None) -> Array:
    """e to the power x."""


@formula(8, 3, flops=10, axes="*n:+")
def log(x: Operand, *, out: Out = None) -> Array:
    """The natural logarithm."""


@formula(7, 2, flops=10)
def exp2(x: Operand, *, out: Out = None) -> Array:
    """2 to the power x. It is exact on whole numbers."""


@formula(7, 4, flops=10)
def expm1(x: Operand, *, out: Out = None) -> Array:
    """exp(x) - 1, accurate also for x near 0."""


@formula(3, 2, flops=4)
def hardsigmoid(x: Operand, *, out: Out = None) -> Array:
    """clamp(x + 3, 0, 6) / 6."""


@formula(3, 3, flops=5)
def hardswish(x: Operand, *, out: Out = None) -> Array:
    """x * hardsigmoid(x)."""


@formula(9, 3, flops=10, axes="*n:+")
def log2(x: Operand, *, out: Out = None) -> Array:
    """The logarithm to base 2. It is exact on powers of 2."""


@formula(9, 3, flops=10, axes="*n:+")
def log10(x: Operand, *, out: Out = None) -> Array:
    """The logarithm to base 10. It is exact on powers of 10."""


@formula(7, 3, flops=10)
def sin(x: Operand, *, out: Out = None) -> Array:
    """The sine of x, in radians of any magnitude."""


@formula(7, 3, flops=10)
def cos(x: Operand, *, out: Out = None) -> Array:
    """The cosine of x, in radians of any magnitude."""


@formula(12, 3, flops=10)
def atan(x: Operand, *, out: Out = None) -> Array:
    """The arc tangent."""


@formula(18, 3, flops=10)
def atan2(a: Operand, b: Operand, *, out: Out = None) -> Array:
    """The angle of the point (b, a), from -pi to pi as in C, with broadcasting."""


@formula(12, 3, flops=10, roundoffs=16)
def tanh(x: Operand, *, out: Out = None) -> Array:
    """The hyperbolic tangent."""


@formula(14, 3, flops=10)
def erf(x: Operand, *, out: Out = None) -> Array:
    """The error function."""


@formula(1, 0)
def relu(x: Operand, *, out: Out = None) -> Array:
    """0 where x < 0, else x, so NaN and -0 pass through."""


@formula(3, 0, in_place=False)
def step(x: Operand, *, out: Out = None) -> Array:
    """1 where x > 0, else 0. NaN gives 0."""


@formula(3, 0)
def sign(x: Operand, *, out: Out = None) -> Array:
    """1 where x > 0, -1 where x < 0, else 0. NaN gives 0."""


@formula(3, 0)
def floor(x: Operand, *, out: Out = None) -> Array:
    """x rounded down."""


@formula(3, 0)
def ceil(x: Operand, *, out: Out = None) -> Array:
    """x rounded up."""


@formula(3, 0)
def round(x: Operand, *, out: Out = None) -> Array:
    """x rounded to the nearest integer, with halves to the even one."""


@formula(8, 3, flops=10)
def sigmoid(x: Operand, *, out: Out = None) -> Array:
    """1 / (1 + exp(-x))."""


@formula(8, 3, flops=10)
def silu(x: Operand, *, out: Out = None) -> Array:
    """x / (1 + exp(-x))."""


@formula(10, 3, flops=10, notes=_GELU_NOTE, key="gelu")
def gelu_tanh(x: Operand, *, out: Out = None) -> Array:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))."""


@formula(14, 3, flops=10, notes=_GELU_NOTE)
def gelu_erf(x: Operand, *, out: Out = None) -> Array:
    """x / 2 * (1 + erf(x / sqrt(2)))."""


@formula(18, 3, flops=10, in_place=False)
def softplus(x: Operand, *, out: Out = None) -> Array:
    """log(1 + exp(x)), with no overflow and no threshold."""


@formula(1, None, Sample(MATRIX, mul=2, add=3), flops=2)
def affine(x: Operand, mul: float, add: float, *, out: Out = None) -> Array:
    """mul * x + add, for scalars `mul` and `add`."""
    return unary("affine", x, out, mul, add)


def _clamp_integers(x: Array, low: Any, high: Any, out: Any) -> Array:
    limits = np.iinfo(x.dtype)
    low, high = (plain(usual if bound is None else bound) for bound, usual in [(low, -math.inf), (high, math.inf)])
    if not scalars.real("min", low) <= scalars.real("max", high):
        raise FuelValueError(f"min is {low} and max is {high}, expected numbers with min <= max")
    low = integer_like("min", limits.min if low < limits.min else low, x.dtype)
    high = integer_like("max", limits.max if high > limits.max else high, x.dtype)
    return binary("minimum", binary("maximum", x, low, None), high, out)


@formula(1, 0, Sample(MATRIX, min=-1, max=1), flops=2)
def clamp(x: Operand, min: float | None = None, max: float | None = None, *, out: Out = None) -> Array:
    """x limited to [min, max]. NaN stays NaN. A bound may be None or infinite, but not NaN."""
    if (x := as_operand("x", x)).dtype.kind in "iu":
        return _clamp_integers(x, min, max, out)
    return unary("clamp", x, out, -math.inf if min is None else min, math.inf if max is None else max)


@formula(4, None, Sample(MATRIX, n=3), flops=2)
def powi(x: Operand, n: int, *, out: Out = None) -> Array:
    """x to a 32-bit integer power, by repeated squaring. n = 0 gives 1 even for NaN."""
    return unary("powi", x, out, n)


@formula(5, None, Sample(MATRIX, n=3), flops=2, buffers="x upstream")
def powi_backward(x: Operand, grad: Operand, n: int, *, out: Out = None) -> Array:
    """The gradient of `powi`: n * x^(n - 1) * grad, or 0 if n is 0."""
    return binary("powi_backward", x, grad, out, planner("x grad"), n)


@formula(1, 0, buffers="y upstream")
def relu_backward(y: Operand, grad: Operand, *, out: Out = None) -> Array:
    """The gradient of `relu`, from its output y: grad where y > 0, else 0."""
    return binary("relu_backward", y, grad, out, planner("y grad"))


@formula(12, None, flops=14, buffers="x upstream")
def silu_backward(x: Operand, grad: Operand, *, out: Out = None) -> Array:
    """The gradient of `silu`, from its input."""
    return binary("silu_backward", x, grad, out, planner("x grad"))


@formula(15, None, flops=18, buffers="x upstream", also=("gelu_erf_backward", 22, {"approximate": "none"}))
def gelu_backward(x: Operand, grad: Operand, approximate: str = "tanh", *, out: Out = None) -> Array:
    """The gradient of `gelu_tanh`, or of `gelu_erf` with `approximate="none"`, from its input."""
    exact = scalars.one_of("approximate", approximate, ("tanh", "none")) == "none"
    return binary("gelu_erf_backward" if exact else "gelu_backward", x, grad, out, planner("x grad"))


@formula(9, 4, flops=11, buffers="gate up")
def silu_mul(gate: Operand, up: Operand, *, out: Out = None) -> Array:
    """silu(gate) * up, with no rounding to a narrow type in between."""
    return binary("silu_mul", gate, up, out, planner("gate up"))


@formula(
    10,
    None,
    Sample(LONG_ROWS),
    flops=11,
    notes=_GELU_NOTE,
    axes="*n n",
    also=("bias_gelu_erf", 14, {"approximate": "none"}),
)
def bias_gelu(x: Operand, bias: Operand, approximate: str = "tanh", *, out: Out = None) -> Array:
    """gelu_tanh(x + bias), or gelu_erf with `approximate="none"`, with no rounding to a narrow type in between."""
    exact = scalars.one_of("approximate", approximate, ("tanh", "none")) == "none"
    return binary("bias_gelu_erf" if exact else "bias_gelu", x, bias, out, planner("x bias"))


@Planner("x")
def _cast(x: Spec, dtype: Any, saturate: Any) -> Call:
    target = Spec("the result", x.shape, as_dtype(dtype).newbyteorder("="))
    fields = {
        "from": x.number_tag(CASTABLE + INTEGERS),
        "to": target.number_tag(CASTABLE + INTEGERS),
        "from_bool": x.dtype == np.bool_,
        "to_bool": target.dtype == np.bool_,
        "count": x.size,
        "saturate": scalars.flag("saturate", saturate),
    }
    return Call(routines.CAST, fields, x.shape, target.dtype)


@_op(Sample(MATRIX, "to f16", dtype="f16"), exact=True, elementwise=True)
def cast(x: Operand, dtype: DtypeLike, saturate: bool = True, *, out: Out = None) -> Array:
    """Converts between any two float, integer or bool types. A float result is rounded once, to nearest even.

    A float becomes an integer by truncation, saturating, with NaN as 0, and an integer becomes another by wrapping.
    An fp8 target turns anything too large, infinities included, into its largest value. With `saturate=False`
    it overflows into NaN (f8e4m3) or infinity (f8e5m2).
    """
    return run(_cast, (dtype, saturate), out, x)
