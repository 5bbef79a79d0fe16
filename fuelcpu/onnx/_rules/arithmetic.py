"""Elementwise arithmetic, comparisons and logic, with constant folding on known integers."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, F64, X, is_float
from fuelcpu._core.sizes import Size
from fuelcpu.onnx._known import folded
from fuelcpu.onnx._rules.common import full, to, widened
from fuelcpu.onnx._rules.table import Raw, Site, translates


def _is_number(x: Any) -> bool:
    return type(x) is np.ndarray and x.size == 1 and x.dtype.kind in "fiu"


def _with_rank(x: X, rank: int) -> X:
    return x[(None,) * (rank - x.ndim)] if rank > x.ndim else x


def operands(site: Site, a: Any, b: Any) -> tuple[Any, Any]:
    """Converts two operands for an op. A one-element constant becomes a number, which is no input of a fused chain."""
    if _is_number(b) and a.dtype == b.dtype:
        return _with_rank(site.as_value(a), b.ndim), b.item()
    if _is_number(a) and a.dtype == b.dtype:
        return a.item(), _with_rank(site.as_value(b), a.ndim)
    return site.as_value(a), site.as_value(b)


def _binary(name: str, kernel: Callable[..., Any], on_numbers: Callable[..., Any], dtype: Any = None) -> None:
    @translates(name)
    def rule(site: Site, a: Raw, b: Raw) -> Any:
        known = folded(on_numbers, (a, b), dtype or a.dtype)
        return kernel(*operands(site, a, b)) if known is None else known


def _truncating_div(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def divided(a: Any, b: Any) -> X:
    """Divides as ONNX does, which rounds a quotient of integers towards zero."""
    dtype = (b if isinstance(a, int | float) else a).dtype
    if is_float(dtype):
        return ops.div(a, b)
    quotient = ops.floor_div(a, b)
    if dtype.kind == "u":
        return quotient
    return ops.add(quotient, ops.cast(ops.logical_and(ops.lt(quotient, 0), ops.ne(ops.rem(a, b), 0)), dtype))


_binary("Add", ops.add, operator.add)
_binary("Sub", ops.sub, operator.sub)
_binary("Mul", ops.mul, operator.mul)
_binary("Div", divided, _truncating_div)
_binary("Equal", ops.eq, operator.eq, BOOL)
_binary("Less", ops.lt, operator.lt, BOOL)
_binary("LessOrEqual", ops.le, operator.le, BOOL)
_binary("Greater", ops.gt, operator.gt, BOOL)
_binary("GreaterOrEqual", ops.ge, operator.ge, BOOL)
_binary("And", ops.logical_and, operator.and_)
_binary("Or", ops.logical_or, operator.or_)
_binary("Xor", ops.logical_xor, operator.xor)
_binary("BitwiseAnd", ops.bitwise_and, lambda a, b: int(a) & int(b))
_binary("BitwiseOr", ops.bitwise_or, lambda a, b: int(a) | int(b))
_binary("BitwiseXor", ops.bitwise_xor, lambda a, b: int(a) ^ int(b))


@translates("BitShift", only={"direction": ("LEFT", "RIGHT")})
def _shift(site: Site, a: X, b: X, *, direction: str) -> X:
    return (ops.bitwise_left_shift if direction == "LEFT" else ops.bitwise_right_shift)(a, b)


@translates("Mod")
def _mod(site: Site, a: Raw, b: Raw, *, fmod: int = 0) -> Any:
    known = folded((lambda a, b: a - _truncating_div(a, b) * b) if fmod else operator.mod, (a, b), a.dtype)
    if known is not None:
        return known
    a, b = site.as_value(a), site.as_value(b)
    if not fmod:
        return ops.rem(a, b)
    if not is_float(a.dtype):
        return ops.sub(a, ops.mul(divided(a, b), b))
    size = ops.rem(ops.abs(a), ops.abs(b))
    return ops.where(ops.lt(a, 0), ops.neg(size), size)


@translates("Pow")
def _pow(site: Site, a: Raw, b: Raw) -> Any:
    if _is_number(b) and is_float(a.dtype):
        return ops.pow(_with_rank(site.as_value(a), b.ndim), float(b.item()))
    if _is_number(b) and b.item() in range(1, 9):
        known = folded(lambda base, count: base ** int(count), (a, b), a.dtype)
        return reduce(ops.mul, [_with_rank(site.as_value(a), b.ndim)] * int(b.item())) if known is None else known
    a, b = site.as_value(a), site.as_value(b)
    if a.dtype == b.dtype and is_float(a.dtype):
        return ops.pow(a, b)
    power = ops.pow(to(a, F64), to(b, F64))
    if not is_float(a.dtype):  # The cast truncates, so round a power that is nearly an integer.
        nearest = ops.round(power)
        power = ops.where(ops.le(ops.abs(ops.sub(power, nearest)), ops.mul(ops.abs(nearest), 2**-49)), nearest, power)
    return to(power, a.dtype)


def _variadic(name: str, kernel: Callable[..., Any], on_numbers: Callable[..., Any]) -> None:
    @translates(name)
    def rule(site: Site, first: Raw, *others: Raw) -> Any:
        for other in others:
            known = folded(on_numbers, (first, other), first.dtype)
            first = kernel(*operands(site, first, other)) if known is None else known
        return first


_variadic("Sum", ops.add, operator.add)
_variadic("Max", partial(ops.maximum, nan="propagate"), max)
_variadic("Min", partial(ops.minimum, nan="propagate"), min)


@translates("Mean")
def _mean(site: Site, *parts: X) -> X:
    return to(ops.div(reduce(ops.add, map(widened, parts)), len(parts)), parts[0].dtype)


@translates("Where")
def _where(site: Site, condition: Raw, a: Raw, b: Raw) -> Any:
    known = folded(lambda flag, a, b: a if flag else b, (condition, a, b), a.dtype)
    return ops.where(*map(site.as_value, (condition, a, b))) if known is None else known


@translates("Clip")
def _clip(site: Site, x: Raw, min: Raw = None, max: Raw = None) -> Any:
    low, high = (np.array(bound, x.dtype) if type(bound) is float else bound for bound in (min, max))
    if is_float(x.dtype) and all(bound is None or _is_number(bound) for bound in (low, high)):
        least, most = (
            usual if bound is None else bound.item() for bound, usual in [(low, -math.inf), (high, math.inf)]
        )
        if least <= most:
            return ops.clamp(site.as_value(x), least, most)
    for bound, kernel, sign in [(low, ops.maximum, 1), (high, ops.minimum, -1)]:
        if bound is not None:
            pair = x, bound.reshape(())
            known = folded(lambda a, b, sign=sign: a if sign * (a - b) >= 0 else b, pair, x.dtype)
            x = kernel(*operands(site, *pair), nan="propagate") if known is None else known
    return x


def _unary(name: str, kernel: Callable[[X], X], on_number: Callable[[Any], Any]) -> None:
    @translates(name)
    def rule(site: Site, x: Raw) -> Any:
        known = folded(on_number, (x,), x.dtype)
        return kernel(site.as_value(x)) if known is None else known


def _sign(x: X) -> X:
    if is_float(x.dtype):
        return ops.where(ops.ne(x, x), x, ops.sign(x))
    return ops.sub(to(ops.gt(x, 0), x.dtype), to(ops.lt(x, 0), x.dtype))


_unary("Neg", ops.neg, operator.neg)
_unary("Abs", ops.abs, abs)
_unary("Not", ops.logical_not, operator.not_)
_unary("BitwiseNot", ops.bitwise_not, lambda x: -x - 1)
_unary("Sign", _sign, lambda x: (x > 0) - (x < 0))
_unary("Relu", lambda x: ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0), lambda x: max(x, 0))


def _rounding(name: str, kernel: Callable[[X], X]) -> None:
    @translates(name)
    def rule(site: Site, x: Raw) -> Any:
        is_whole = hasattr(x, "items") and all(type(item) in (int, Size) for item in x.items.flat)
        return x if is_whole or not is_float(x.dtype) else kernel(site.as_value(x))


_rounding("Floor", ops.floor)
_rounding("Ceil", ops.ceil)
_rounding("Round", ops.round)


@translates("IsNaN")
def _is_nan(site: Site, x: X) -> X:
    return ops.ne(x, x)


@translates("IsInf")
def _is_inf(site: Site, x: X, *, detect_negative: int = 1, detect_positive: int = 1) -> X:
    if not (detect_negative or detect_positive):
        return full(x.shape, False, BOOL)
    x = widened(x)
    return ops.eq(ops.abs(x) if detect_negative and detect_positive else x, math.inf if detect_positive else -math.inf)
