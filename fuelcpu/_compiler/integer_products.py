"""Exact matrix products and convolutions of 8-bit integers with zero points, as quantised models use them.

`fc_integer_product_params` in kernels/params.h says what the op computes. The op is not public: only front ends and
passes record it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, X, constant, copy_into, expanded, moved, sliced, uninitialised
from fuelcpu._compiler.evaluation import evaluate
from fuelcpu._compiler.ir import Weight
from fuelcpu._core import routines
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import activation_name
from fuelcpu._core.native import lib
from fuelcpu._core.sizes import has_sizes
from fuelcpu._core.weight_formats import Coding
from fuelcpu.ops import _packed
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Call, Planner, run
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._tracing import active_tracer
from fuelcpu.ops._types import Operand

U8, I8, I32 = map(np.dtype, (np.uint8, np.int8, np.int32))


@Planner("x w x_zero x_scale? w_zero? offsets? scales? bias? residual?")
def _plan_integer_linear(x: Spec, *rest: Any) -> Call:
    scales, (coding, code_dtype, activation) = rest[5], rest[-3:]
    n, k = coding.shape
    x.expect_shape((*x.shape[:-1], k))
    fields = {"code_dtype": code_dtype, "packed": coding.packed, "activation": activation_name(activation)}
    fields |= {"m": math.prod(x.shape[:-1]), "n": n, "k": k}
    return Call(routines.INTEGER_PRODUCT, fields, (*x.shape[:-1], n), F32 if scales else I32)


def _integer_linear(
    x: Operand, w: _packed.Weight, code_dtype: str, x_zero: Operand, x_scale: Operand | None = None,
    w_zero: Operand | None = None, offsets: Operand | None = None, scales: Operand | None = None,
    bias: Operand | None = None, activation: str | None = None, residual: Operand | None = None,
) -> Array:  # fmt: skip
    weight: Any = w
    operands = x, weight._parts[0], x_zero, x_scale, w_zero, offsets, scales, bias, residual
    return run(_plan_integer_linear, (weight._coding, code_dtype, activation), None, *operands)


INTEGER_LINEAR = OpDef(_integer_linear, "quantised", name="integer_linear")


def takes(x: X, weight: X) -> bool:
    """Whether the integer product supports these operands' dtypes and sizes."""
    deepest = lib.FC_MOST_INTEGER_PRODUCT_DEPTH
    is_sized = not has_sizes(weight.shape) and weight.size and max(weight.shape[0], weight[0].size) <= deepest
    return bool(x.ndim and is_sized and x.dtype in (U8, I8) and weight.dtype in (U8, I8))


def by_column(values: X, count: int) -> X:
    """Turns one value, or `count` values, into the dense vector with an element for each column that the op takes."""
    return values.reshape((count,)) if values.size == count else ops.contiguize(expanded(values.reshape(()), (count,)))


def _zero_points(zero: X, dtype: Any, count: int) -> X:
    """The weight's zero points, adjusted for the conversion of its codes to signed bytes. None if they are all 0."""
    zero = ops.sub(constant(0, I32) if zero is None else ops.cast(zero, I32), 128 * (dtype == U8))
    graph = active_tracer().graph
    return None if graph.is_constant(zero) and not evaluate(graph, zero).any() else by_column(zero, count)


def linear(x: X, w: X, x_zero: X, w_zero: X, **finishing: X) -> X:
    """Records (x - x_zero) @ (w - w_zero).T. `finishing` may have any of the op's arguments from `offsets` on."""
    count = w.shape[0]
    codes: X = w.view(U8) if w.dtype == I8 else ops.bitwise_xor(w, 128)
    codes = codes if codes.form.is_dense else ops.contiguize(codes)
    weight = Weight(Coding("int8", w.shape), (codes, constant(np.ones((count, 1)), F32)))
    x_zero = constant(0, F32) if x_zero is None else ops.cast(x_zero.reshape(()), F32)
    given = {"w_zero": _zero_points(w_zero, w.dtype, count), **finishing}
    return active_tracer().apply(INTEGER_LINEAR, (x, weight, short_name(x.dtype), x_zero), given)


def _padded(pixels: X, pads: Sequence[tuple[Any, Any]], zero: X) -> X:
    sizes = pixels.shape[1:-1]
    padded = uninitialised(
        (pixels.shape[0], *(size + sum(sides) for size, sides in zip(sizes, pads, strict=True)), pixels.shape[-1]),
        pixels.dtype,
    )
    inner = padded
    for axis, (size, (before, _)) in enumerate(zip(sizes, pads, strict=True), 1):
        for border in sliced(inner, axis, 0, before), sliced(inner, axis, before + size, None):
            copy_into(border, zero)
        inner = sliced(inner, axis, before, before + size)
    copy_into(inner, pixels)
    return padded


def convolution(
    x: X, w: X, x_zero: X, w_zero: X, strides: Sequence[int], pads: Sequence[Any], dilations: Sequence[int],
    **finishing: X,
) -> X:  # fmt: skip
    """Records an integer convolution with one group and any number of spatial axes, by im2col.

    Each pixel's window is copied into a row. The elements are bytes, so that costs little beside the product.
    """
    pixels, kernel = moved(x, 1, -1), w.shape[2:]
    if any(side for sides in pads for side in sides) or (math.prod(kernel) > 1 and not pixels.form.is_dense):
        pixels = _padded(
            pixels, pads, constant(0, x.dtype) if x_zero is None else ops.cast(x_zero.reshape(()), x.dtype)
        )
    axes = [*zip(pixels.shape[1:-1], pixels.strides[1:-1], kernel, strides, dilations, strict=True)]
    counts = [(size - (taps - 1) * dilation - 1) // stride + 1 for size, _, taps, stride, dilation in axes]
    if not all(count > 0 for count in counts) or x.shape[1] != w.shape[1]:
        raise FuelValueError("the kernel does not fit the input")
    steps = [step * stride for _, step, _, stride, _ in axes] + [step * dilation for _, step, _, _, dilation in axes]
    windows = pixels.viewed((x.shape[0], *counts, *kernel, w.shape[1]), (pixels.strides[0], *steps, pixels.strides[-1]))
    filters = moved(w, 1, -1).reshape((w.shape[0], -1))
    rows = windows.reshape((x.shape[0], *counts, filters.shape[1]))
    return moved(linear(rows, filters, x_zero, w_zero, **finishing), -1, 1)
