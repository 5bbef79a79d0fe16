"""Elementwise ops, with PyTorch's promotion and its rules for NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import map_arg

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, X, is_float, is_value, with_axis, working
from fuelcpu._core.dtypes import Dtype, as_dtype
from fuelcpu._core.sizes import Size, sample_of
from fuelcpu.torch._aten.arrays import full, rounded, to
from fuelcpu.torch._aten.table import Function, Site, expect, translates

add, sub, mul, div, where = list[Any]([ops.add, ops.sub, ops.mul, ops.div, ops.where])
eq, ne, lt, le, gt, ge = list[Any]([ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge])
both, either = list[Any]([ops.logical_and, ops.logical_or])

NO_REDUCTION, MEAN_LOSS = 0, 1
"""Two of PyTorch's codes for how a loss is reduced."""


def wide(x: X) -> X:
    """Widens a narrow float to the type that arithmetic on it is done in."""
    return to(x, working(x.dtype))


def scaled(x: X, factor: float) -> X:
    return x if factor == 1 else mul(x, factor)


def _operands(dtype: Dtype, *given: Any) -> list[Any]:
    """Converts operands to `dtype`. Numbers stay numbers, which our ops take at their working precision."""
    number = float if is_float(dtype) else int
    has_room = working(dtype) == dtype  # A narrow float cannot hold a symbolic size, which is then pinned.
    operands = [to(x, dtype) if is_value(x) or (type(x) is Size and has_room) else number(x) for x in given]
    return operands if any(map(is_value, operands)) else [to(given[0], dtype), *operands[1:]]


def _in_type(x: Any, dtype: Dtype) -> Any:
    """Converts a tensor to `dtype`. A number stays a number, but is rounded if the dtype is a narrow float."""
    return to(x, dtype) if is_value(x) else x if working(dtype) == dtype else rounded(x, dtype)


def _exact_operands(dtype: Dtype, *given: Any) -> list[Any]:
    """Like `_operands`, but rounds numbers to `dtype`, as PyTorch does for all but a second factor or a divisor."""
    return _operands(dtype, *(_in_type(x, dtype) for x in given))


def _factors(dtype: Dtype, a: Any, b: Any) -> list[Any]:
    """Converts the operands of a product or a quotient. A scalar `b` keeps its precision, without promoting `a`."""
    precise = is_value(b) and not b.shape and b.dtype != dtype
    return _operands(working(dtype) if precise else dtype, _in_type(a, dtype), b)


def _unary(op: Any, site: Site, x: X) -> X:
    return op(to(x, site.dtype))


def _rounding(op: Any, site: Site, x: X) -> X:
    return op(x) if is_float(x.dtype) else x


def _truncated(x: X) -> X:
    return ops.where(ops.lt(x, 0), ops.ceil(x), ops.floor(x))


_SAME_NAMES = "neg abs sqrt rsqrt exp log log2 log10 sin cos tanh erf sigmoid silu"

for _name in _SAME_NAMES.split():
    translates(_name)(partial(_unary, getattr(ops, _name)))
translates("reciprocal")(partial(_unary, ops.recip))
for _name, _op in {"floor": ops.floor, "ceil": ops.ceil, "round": ops.round, "trunc": _truncated}.items():
    translates(_name)(partial(_rounding, _op))


def _composite(names: str) -> Callable[[Function], Function]:
    """Registers a function of floats that takes several steps. It gets its operands widened to the working type."""

    def register(function: Function) -> Function:
        def translate(site: Site, *given: Any, **options: Any) -> X:
            expect(is_float(site.dtype), "it is not on floats")
            operands = [to(x, working(site.dtype)) if is_value(x) else x for x in given]
            return to(function(*operands, **options), site.dtype)

        translates(names)(translate)
        return function

    return register


@_composite("log1p")
def _log1p(x: X) -> X:
    """Kahan's formula, in which the quotient undoes the rounding of 1 + x."""
    total = ops.add(x, 1)
    corrected = ops.mul(ops.log(total), ops.div(x, ops.sub(total, 1)))
    return ops.where(ops.logical_or(ops.eq(total, 1), ops.eq(x, math.inf)), x, corrected)


for _name in ("exp2", "expm1", "hardsigmoid", "hardswish"):
    _composite(_name)(getattr(ops, _name))
_composite("tan")(lambda x: ops.div(ops.sin(x), ops.cos(x)))
_composite("mish")(lambda x: ops.mul(x, ops.tanh(ops.softplus(x))))
_composite("tanh_backward")(lambda grad, y: ops.mul(grad, ops.sub(1, ops.sqr(y))))
_composite("sigmoid_backward")(lambda grad, y: ops.mul(ops.mul(grad, ops.sub(1, y)), y))
_composite("native_dropout_backward")(lambda grad, kept, scale: ops.mul(grad, ops.mul(kept, scale)))


@_composite("leaky_relu")
def _leaky_relu(x: X, slope: float) -> X:
    below = ops.mul(x, slope)
    return ops.maximum(x, below) if 0 < slope <= 1 else ops.where(ops.gt(x, 0), x, below)


@_composite("elu")
def _elu(x: X, alpha: float, scale: float, input_scale: float) -> X:
    below = ops.expm1(scaled(ops.minimum(x, 0, nan="propagate"), input_scale))
    return ops.add(scaled(ops.relu(x), scale), scaled(below, alpha * scale))


@_composite("softplus")
def _softplus(x: X, beta: float, threshold: float) -> X:
    steep = scaled(x, beta)
    smooth = ops.softplus(steep)
    return ops.where(ops.gt(steep, threshold), x, smooth if beta == 1 else ops.div(smooth, beta))


@translates("smooth_l1_loss_backward")
def _smooth_l1_backward(site: Site, grad: X, x: X, target: X, reduction: int, beta: float) -> X:
    expect(beta > 0, "its beta is 0")
    grad, x, target = _operands(working(site.dtype), grad, x, target)
    slope = ops.clamp(div(sub(x, target), beta), -1, 1)
    return to(mul(slope, div(grad, x.size) if reduction == MEAN_LOSS else grad), site.dtype)


@translates("relu")
def _relu(site: Site, x: X) -> X:
    return ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0)


@translates("sign sgn")
def _sign(site: Site, x: X) -> X:
    return ops.sign(x) if is_float(x.dtype) else ops.clamp(x, -1, 1)


@translates("gelu")
def _gelu(site: Site, x: X, approximate: str = "none") -> X:
    return {"none": ops.gelu_erf, "tanh": ops.gelu_tanh}[approximate](x)


@translates("gelu_backward")
def _gelu_backward(site: Site, grad: X, x: X, approximate: str = "none") -> X:
    return ops.gelu_backward(x, grad, approximate=approximate)


@translates("silu_backward")
def _silu_backward(site: Site, grad: X, x: X) -> X:
    return ops.silu_backward(x, grad)


@translates("threshold_backward")
def _threshold_backward(site: Site, grad: X, x: X, threshold: float) -> X:
    return where(le(x, threshold), 0, to(grad, site.dtype))


def _arithmetic(op: Any, site: Site, a: Any, b: Any, alpha: float = 1) -> X:
    if site.dtype == BOOL:
        expect(alpha == 1 and op in (ops.add, ops.mul), "it is on bools")
        return (either if op is ops.add else both)(to(a, BOOL), to(b, BOOL))
    if op is ops.mul and not is_value(b) and b == 1 and is_value(a):
        return to(a, site.dtype)
    if op not in (ops.add, ops.sub):
        return to(op(*_factors(site.dtype, a, b)), site.dtype)
    a, b = _exact_operands(site.dtype, a, b)
    if alpha != 1:
        a, b, alpha = _operands(working(site.dtype), a, b, _in_type(alpha, site.dtype))
        b = scaled(b, alpha) if is_value(b) else b * alpha
    return to(op(a, b), site.dtype)


for _name in ("add", "sub", "mul", "div"):
    translates(f"{_name}.Tensor,Scalar")(partial(_arithmetic, getattr(ops, _name)))
translates("remainder.Tensor,Scalar,Scalar_Tensor")(lambda s, *x: ops.rem(*_exact_operands(s.dtype, *x)))


@translates("rsub.Tensor,Scalar")
def _subtract_from(site: Site, a: X, b: Any, alpha: float = 1) -> X:
    return _arithmetic(ops.sub, site, b, a, alpha)


@translates("div.Tensor_mode,Scalar_mode floor_divide.,Scalar")
def _divide(site: Site, a: X, b: Any, rounding_mode: str | None = "floor") -> X:
    if rounding_mode != "trunc":
        return _arithmetic(ops.floor_div if rounding_mode else ops.div, site, a, b)
    if is_float(site.dtype):
        # PyTorch rounds the quotient to a narrow type before it truncates, unless the divisor is a scalar.
        dtype = site.dtype if is_value(b) and b.shape else working(site.dtype)
        return to(_truncated(div(*_operands(dtype, *_factors(site.dtype, a, b)))), site.dtype)
    a, b = to(a, site.dtype), to(b, site.dtype)
    too_low = both(ne(ops.rem(a, b), 0), ne(lt(a, 0), lt(b, 0)))
    return add(ops.floor_div(a, b), to(too_low, site.dtype))


@translates("pow.Tensor_Scalar,Tensor_Tensor,Scalar")
def _power(site: Site, x: Any, exponent: Any) -> X:
    if is_value(exponent):
        return ops.pow(*_exact_operands(site.dtype, x, exponent))
    x = to(x, site.dtype)
    if exponent == 2:
        return mul(x, x)
    if root := type(exponent) is float and {0.5: ops.sqrt, -0.5: ops.rsqrt}.get(exponent):
        return root(x)
    return x if exponent == 1 else ops.pow(*_exact_operands(site.dtype, x, exponent))


@translates("addcmul")
def _add_product(site: Site, x: X, a: X, b: X, value: float = 1, combine: Any = mul) -> X:
    x, a, b = _operands(working(site.dtype), x, a, b)
    return to(add(x, combine(scaled(a, value), b)), site.dtype)


translates("prims::fma")(lambda site, a, b, x: _add_product(site, x, a, b))
translates("addcdiv")(partial(_add_product, combine=div))


@translates("addr")
def _add_outer_product(site: Site, x: X, a: X, b: X, beta: float = 1, alpha: float = 1) -> X:
    expect(site.dtype != BOOL, "it is on bools")
    x, a, b, beta, alpha = _operands(working(site.dtype), *_exact_operands(site.dtype, x, a, b, beta, alpha))
    product = mul(with_axis(scaled(a, alpha), 1), b)
    return to(add(scaled(x, beta), product) if beta else product, site.dtype)


def _extreme(op: Any, site: Site, a: X, b: Any) -> X:
    if site.dtype == BOOL:
        return (either if op is ops.maximum else both)(to(a, BOOL), to(b, BOOL))
    return op(*_exact_operands(site.dtype, a, b), nan="propagate")


translates("maximum clamp_min.,Tensor")(partial(_extreme, ops.maximum))
translates("minimum clamp_max.,Tensor")(partial(_extreme, ops.minimum))


@translates("clamp.,Tensor hardtanh")
def _clamp(site: Site, x: X, low: Any, high: Any) -> X:
    if is_float(site.dtype) and all(type(bound) in (int, float) for bound in (low, high)) and low <= high:
        return ops.clamp(*_exact_operands(site.dtype, x, low, high))
    for op, bound in ((ops.maximum, low), (ops.minimum, high)):
        x = x if bound is None else _extreme(op, site, x, bound)
    return x


def _compare(op: Any, site: Site, a: X, b: Any) -> X:
    examples = map_arg(site.node.args, lambda node: node.meta["val"])
    common = as_dtype(torch.result_type(examples[0], examples[1] if is_value(b) else sample_of(b)))
    return op(*_exact_operands(common, a, b))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(f"{_name}.Tensor,Scalar")(partial(_compare, getattr(ops, _name)))


def _bitwise(name: str, site: Site, *operands: Any) -> X:
    op = getattr(ops, f"logical_{name}" if site.dtype == BOOL else f"bitwise_{name}")
    return op(*(to(x, site.dtype) for x in operands))


for _name in ("and", "or", "xor"):
    translates(f"logical_{_name} bitwise_{_name}.Tensor,Scalar")(partial(_bitwise, _name))
translates("logical_not bitwise_not")(partial(_bitwise, "not"))
for _name in ("left_shift", "right_shift"):
    translates(f"bitwise_{_name}.Tensor,Tensor_Scalar __{_name[0]}shift__.Tensor,Scalar")(partial(_bitwise, _name))


@translates("isnan")
def _is_nan(site: Site, x: X) -> X:
    return ne(x, x)


@translates("isinf")
def _is_infinite(site: Site, x: X) -> X:
    return eq(ops.abs(x), math.inf) if is_float(x.dtype) else full(x.shape, False, BOOL)


@translates("where.self")
def _where(site: Site, condition: X, a: X, b: X) -> X:
    return where(condition, to(a, site.dtype), to(b, site.dtype))


@translates("masked_fill.Scalar,Tensor")
def _masked_fill(site: Site, x: X, mask: X, value: Any) -> X:
    return where(mask, to(value, site.dtype) if is_value(value) else fill_value(value, site.dtype), x)


def fill_value(number: Any, dtype: Dtype) -> X:
    """Converts a fill value to `dtype`. One that overflows a float is left to PyTorch, which raises its own error."""
    if type(number) is Size and dtype.itemsize >= 4:
        return to(number, dtype)
    number = int(number) if type(number) is Size else number
    expect(not is_float(dtype) or math.isinf(rounded(number, dtype)) == math.isinf(number), "its value overflows")
    return to(number, dtype)
