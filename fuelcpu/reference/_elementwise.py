"""Elementwise ops and casts."""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, is_integral, moved, number, op, plain, scalar, wide

# Short name: NumPy's name, fraction bits, smallest normal exponent, largest value.
_FORMATS = {
    "f64": ("float64", 52, -1022, np.finfo(np.float64).max),
    "f32": ("float32", 23, -126, (2 - 2.0**-23) * 2.0**127),
    "bf16": ("bfloat16", 7, -126, (2 - 2.0**-7) * 2.0**127),
    "f16": ("float16", 10, -14, 65504.0),
    "f8e4m3": ("float8_e4m3fn", 3, -6, 448.0),
    "f8e5m2": ("float8_e5m2", 2, -14, 57344.0),
}


def _pair(a: Any, b: Any) -> tuple[Array, Array]:
    """Returns two operands in float64. A Python scalar is first rounded to the type that the other is computed in."""
    first, second = (scalar(x, other) if isinstance(x, int | float) else wide(x) for x, other in ((a, b), (b, a)))
    return first, second


def _number_pair(a: Any, b: Any) -> tuple[Array, Array]:
    """Returns two operands as `_pair` does, except that they stay integers if every array among them is integral."""
    arrays = [x for x in (a, b) if not isinstance(x, int | float)]
    if not arrays or not all(map(is_integral, arrays)):
        return _pair(a, b)
    first, second = (np.asarray(x, plain(arrays[0]).dtype) if isinstance(x, int | float) else plain(x) for x in (a, b))
    return first, second


def _sigmoid(x: Array, factor: Any = 1.0) -> Any:
    """Returns factor * sigmoid(x). Far below zero, e^x is taken in two halves, since it may underflow on its own."""
    return np.where(x < -700, factor * np.exp(x / 2) * np.exp(x / 2), factor / (1 + np.exp(-x)))


@cache
def _compiled(function: Callable[[float], float]) -> Any:
    import numba

    return numba.vectorize(["float64(float64)"])(lambda x: function(x))  # type: ignore[no-untyped-call]


def _each(function: Callable[[float], float], x: Array) -> Any:
    """Applies a function of the math module that NumPy lacks to each element.

    Large arrays use numba, if it is installed.
    """
    if x.size > 1 << 17 and find_spec("numba"):
        return _compiled(function)(x)
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _binary(name: str, function: Callable[[Array, Array], Any], pair: Any = _number_pair) -> Callable[..., Array]:
    def compute(a: Any, b: Any) -> Any:
        return function(*pair(a, b))

    compute.__name__ = compute.__qualname__ = name
    return op(compute)


def _unary(name: str, function: Callable[[Array], Any], as_operand: Any = wide) -> Callable[..., Array]:
    def compute(x: Any) -> Any:
        return function(as_operand(x))

    compute.__name__ = compute.__qualname__ = name
    return op(compute)


def _power(a: Array, b: Array) -> Any:
    # Given one exponent for all, NumPy takes short cuts, such as a square root, that differ from C at -0 and -inf.
    return np.power(*(np.array(x, ndmin=1) for x in np.broadcast_arrays(a, b))).reshape(np.broadcast(a, b).shape)


add = _binary("add", np.add)
sub = _binary("sub", np.subtract)
mul = _binary("mul", np.multiply)
div = _binary("div", np.divide, _pair)
pow = _binary("pow", _power, _pair)
rem = _binary("rem", np.remainder)
floor_div = _binary("floor_div", np.floor_divide)
logical_and = _binary("logical_and", np.logical_and, lambda a, b: (wide(a), wide(b)))
logical_or = _binary("logical_or", np.logical_or, lambda a, b: (wide(a), wide(b)))
logical_xor = _binary("logical_xor", np.logical_xor, lambda a, b: (wide(a), wide(b)))
bitwise_and = _binary("bitwise_and", np.bitwise_and)
bitwise_or = _binary("bitwise_or", np.bitwise_or)
bitwise_xor = _binary("bitwise_xor", np.bitwise_xor)
bitwise_left_shift = _binary("bitwise_left_shift", np.left_shift)
bitwise_right_shift = _binary("bitwise_right_shift", np.right_shift)
eq = _binary("eq", np.equal)
ne = _binary("ne", np.not_equal)
lt = _binary("lt", np.less)
le = _binary("le", np.less_equal)
gt = _binary("gt", np.greater)
ge = _binary("ge", np.greater_equal)

neg = _unary("neg", np.negative, number)
abs = _unary("abs", np.abs, number)
logical_not = _unary("logical_not", np.logical_not)
bitwise_not = _unary("bitwise_not", np.invert, number)
sqr = _unary("sqr", np.square)
sqrt = _unary("sqrt", np.sqrt)
recip = _unary("recip", np.reciprocal)
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x))
exp = _unary("exp", np.exp)
log = _unary("log", np.log)
exp2 = _unary("exp2", np.exp2)
expm1 = _unary("expm1", np.expm1)
hardsigmoid = _unary("hardsigmoid", lambda x: np.clip(x + 3, 0, 6) / 6)
hardswish = _unary("hardswish", lambda x: x * (np.clip(x + 3, 0, 6) / 6))
log2 = _unary("log2", np.log2)
log10 = _unary("log10", np.log10)
sin = _unary("sin", np.sin)
cos = _unary("cos", np.cos)
atan = _unary("atan", np.arctan)
atan2 = _binary("atan2", np.arctan2, _pair)
tanh = _unary("tanh", np.tanh)
erf = _unary("erf", lambda x: _each(math.erf, x))
relu = _unary("relu", lambda x: np.where(x < 0, 0.0, x))
step = _unary("step", lambda x: np.where(x > 0, 1.0, 0.0))
sign = _unary("sign", lambda x: np.select([x > 0, x < 0], [1.0, -1.0]))
floor = _unary("floor", np.floor)
ceil = _unary("ceil", np.ceil)
round = _unary("round", np.rint)
sigmoid = _unary("sigmoid", _sigmoid)
silu = _unary("silu", lambda x: _sigmoid(x, x))
softplus = _unary("softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))
gelu_tanh = _unary("gelu_tanh", lambda x: _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x), x))
gelu_erf = _unary("gelu_erf", lambda x: x / 2 * _each(math.erfc, -x / math.sqrt(2)))


@op
def maximum(a: Any, b: Any, nan: str = "skip") -> Any:
    return (np.fmax if nan == "skip" else np.maximum)(*_number_pair(a, b))


@op
def minimum(a: Any, b: Any, nan: str = "skip") -> Any:
    return (np.fmin if nan == "skip" else np.minimum)(*_number_pair(a, b))


@op
def where(cond: Any, a: Any, b: Any) -> Any:
    return np.where(plain(cond) != 0, *(x if isinstance(x, int | float) else moved(x) for x in (a, b)))


@op
def affine(x: Any, mul: float, add: float) -> Any:
    return scalar(mul, x) * wide(x) + scalar(add, x)


@op
def clamp(x: Any, min: float | None = None, max: float | None = None) -> Any:
    if is_integral(x):
        return np.clip(plain(x).astype(object), -np.inf if min is None else min, np.inf if max is None else max).astype(
            plain(x).dtype
        )
    return np.clip(wide(x), scalar(-np.inf if min is None else min, x), scalar(np.inf if max is None else max, x))


@op
def powi(x: Any, n: int) -> Any:
    return _power(wide(x), wide(n))


@op
def powi_backward(x: Any, grad: Any, n: int) -> Any:
    x, grad = _pair(x, grad)
    return np.where(n == 0, 0.0, n * powi(x, n - 1) * grad)


@op
def relu_backward(y: Any, grad: Any) -> Any:
    y, grad = _pair(y, grad)
    return np.where(y > 0, grad, 0.0)


def _gate_slope(u: Array, stretch: Array) -> Any:
    """Returns the derivative of x * sigmoid(u), where `stretch` is x * du/dx."""
    both = _sigmoid(u) * _sigmoid(-u)
    return _sigmoid(u) + np.where(both == 0, 0, stretch * both)


@op
def silu_backward(x: Any, grad: Any) -> Any:
    x, grad = _pair(x, grad)
    return _gate_slope(x, x) * grad


@op
def gelu_backward(x: Any, grad: Any, approximate: str = "tanh") -> Any:
    x, grad = _pair(x, grad)
    if approximate == "none":
        return (_each(math.erfc, -x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)) * grad
    factor = 2 * math.sqrt(2 / math.pi)
    return _gate_slope(factor * (x + 0.044715 * x * x * x), factor * (x + 3 * 0.044715 * x * x * x)) * grad


@op
def silu_mul(gate: Any, up: Any) -> Any:
    gate, up = _pair(gate, up)
    return silu(gate) * up


@op
def bias_gelu(x: Any, bias: Any, approximate: str = "tanh") -> Any:
    return (gelu_tanh if approximate == "tanh" else gelu_erf)(add(x, bias))


def _as_integers(x: Array, dtype: Any) -> Array:
    if x.dtype.kind != "f" or dtype == np.bool_:
        return x.astype(dtype)
    limits, whole = np.iinfo(dtype), np.trunc(np.nan_to_num(x))
    over = whole >= float(limits.max + 1)
    return np.where(over, dtype.type(limits.max), np.where(over, 0, np.maximum(whole, limits.min)).astype(dtype))


@op
def cast(x: Any, dtype: Any, saturate: bool = True) -> Any:
    """Rounds each element to a float `dtype`, and returns the values in float64.

    Integer and bool results have `dtype`.
    """
    known = {alias: short for short, (long, *_) in _FORMATS.items() for alias in (short, long)}
    short = {f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    name = str(dtype).removeprefix("torch.")
    name = name if name in known else np.dtype(short.get(name, name if "torch" in str(dtype) else dtype)).name
    if name not in known:
        return _as_integers(number(x), np.dtype(name))
    _, fraction_bits, lowest, largest = _FORMATS[name := known[name]]
    x = plain(x).astype(np.longdouble) if is_integral(x) else wide(x)
    step = np.maximum(np.frexp(x)[1] - 1, lowest) - fraction_bits
    rounded = np.ldexp(np.rint(np.ldexp(x, -step)), step).astype(np.float64)
    beyond = largest if saturate and name.startswith("f8") else np.nan if name == "f8e4m3" else np.inf
    return np.where(np.abs(rounded) > largest, np.copysign(beyond, rounded), rounded)


def activated(x: Any, activation: str | None) -> Any:
    return (
        {"relu": relu, "silu": silu, "gelu_tanh": gelu_tanh, "gelu_erf": gelu_erf}[activation](x) if activation else x
    )
