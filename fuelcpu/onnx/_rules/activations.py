"""Unary functions of floats. One without a kernel is a few steps in the working type, which the compiler fuses."""

import math
from collections.abc import Callable

from fuelcpu import ops
from fuelcpu._compiler.arrays import X, is_float
from fuelcpu.onnx._rules.common import to, widened
from fuelcpu.onnx._rules.table import Site, translates

_HUGE = 1e18  # Its square is finite, and adding 1 to it changes nothing.


def _log1p(x: X) -> X:
    """Kahan's formula, in which the quotient undoes the rounding of 1 + x."""
    near = ops.add(x, 1)
    corrected = ops.mul(ops.log(near), ops.div(x, ops.sub(near, 1)))
    return ops.where(ops.logical_or(ops.eq(near, 1), ops.eq(x, math.inf)), x, corrected)


def _with_sign_of(x: X, of_size: X) -> X:
    return ops.where(ops.eq(x, 0), x, ops.mul(ops.sign(x), of_size))


def _half_exp(size: X) -> X:
    """Computes exp(size) / 2 in a way that overflows only if the result does."""
    root = ops.exp(ops.mul(size, 0.5))
    return ops.mul(ops.mul(root, 0.5), root)


def _sinh(x: X) -> X:
    excess = ops.expm1(size := ops.abs(x))
    small = ops.mul(ops.add(excess, ops.div(excess, ops.add(excess, 1))), 0.5)
    return _with_sign_of(x, ops.where(ops.gt(size, 40), _half_exp(size), small))


def _cosh(x: X) -> X:
    half = _half_exp(ops.abs(x))
    return ops.add(half, ops.div(0.25, half))


def _log_of_twice_if_huge(x: X, otherwise: X) -> X:
    return ops.where(ops.gt(x, _HUGE), ops.add(ops.log(x), math.log(2)), otherwise)


def _asinh(x: X) -> X:
    square, size = ops.sqr(x), ops.abs(x)
    excess = ops.add(size, ops.div(square, ops.add(ops.sqrt(ops.add(square, 1)), 1)))
    return _with_sign_of(x, _log_of_twice_if_huge(size, _log1p(excess)))


def _acosh(x: X) -> X:
    above = ops.sub(x, 1)
    return _log_of_twice_if_huge(x, _log1p(ops.add(above, ops.mul(ops.sqrt(above), ops.sqrt(ops.add(x, 1))))))


def _cosine_of_asin(x: X) -> X:
    return ops.sqrt(ops.mul(ops.sub(1, x), ops.add(x, 1)))


_KERNELS: dict[str, Callable[[X], X]] = {
    "Exp": ops.exp, "Log": ops.log, "Sqrt": ops.sqrt, "Reciprocal": ops.recip, "Sin": ops.sin, "Cos": ops.cos,
    "Atan": ops.atan, "Tanh": ops.tanh, "Erf": ops.erf, "Sigmoid": ops.sigmoid, "Softplus": ops.softplus,
    "ms:Gelu": ops.gelu_erf,
}  # fmt: skip
_FORMULAS: dict[str, Callable[[X], X]] = {
    "Log1p": _log1p,
    "Expm1": ops.expm1,
    "Tan": lambda x: ops.div(ops.sin(x), ops.cos(x)),
    "Asin": lambda x: ops.atan2(x, _cosine_of_asin(x)),
    "Acos": lambda x: ops.atan2(_cosine_of_asin(x), x),
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: ops.mul(ops.sub(_log1p(x), _log1p(ops.neg(x))), 0.5),
    "Softsign": lambda x: ops.div(x, ops.add(ops.abs(x), 1)),
    "Mish": lambda x: ops.mul(x, ops.tanh(ops.softplus(x))),
    "HardSwish": ops.hardswish,
}


def _register(name: str, function: Callable[[X], X], widens: bool) -> None:
    @translates(name)
    def rule(site: Site, x: X) -> X:
        return to(function(widened(x)), x.dtype) if widens else function(x)


for _name, _function in (_KERNELS | _FORMULAS).items():
    _register(_name, _function, _name in _FORMULAS)


def hard_sigmoid(x: X, alpha: float, beta: float) -> X:
    return ops.clamp(ops.affine(x, alpha, beta), 0, 1)


@translates("HardSigmoid")
def _hard_sigmoid(site: Site, x: X, *, alpha: float = 0.2, beta: float = 0.5) -> X:
    return hard_sigmoid(x, alpha, beta)


@translates("LeakyRelu")
def leaky_relu(site: Site, x: X, *, alpha: float = 0.01) -> X:
    if 0 < alpha <= 1:
        return ops.maximum(x, ops.mul(x, alpha))
    return ops.where(ops.lt(x, 0), ops.mul(x, alpha), x)


@translates("PRelu")
def _prelu(site: Site, x: X, slope: X) -> X:
    return ops.add(ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0), ops.mul(ops.minimum(x, 0), slope))


def _exponential_unit(x: X, scale: float, alpha: float = 1, gain: float = 1) -> X:
    wide = widened(x)
    below = ops.mul(ops.expm1(ops.div(wide, alpha) if alpha != 1 else wide), scale * gain)
    return to(ops.where(ops.gt(wide, 0), ops.mul(wide, gain) if gain != 1 else wide, below), x.dtype)


@translates("Elu")
def _elu(site: Site, x: X, *, alpha: float = 1.0) -> X:
    return _exponential_unit(x, alpha)


@translates("Selu")
def _selu(site: Site, x: X, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> X:
    return _exponential_unit(x, alpha, 1, gamma)


@translates("Celu")
def _celu(site: Site, x: X, *, alpha: float = 1.0) -> X:
    return _exponential_unit(x, alpha, alpha)


@translates("Gelu", only={"approximate": ("none", "tanh")})
def _gelu(site: Site, x: X, *, approximate: str = "none") -> X:
    return ops.gelu_erf(x) if approximate == "none" else ops.gelu_tanh(x)


@translates("Swish")
def _swish(site: Site, x: X, *, alpha: float = 1.0) -> X:
    return ops.silu(x) if alpha == 1 else ops.mul(x, ops.sigmoid(ops.mul(x, alpha)))


@translates("ms:QuickGelu")
def _quick_gelu(site: Site, x: X, *, alpha: float = 1.702) -> X:
    return _swish(site, x, alpha=alpha)
