"""Quantised ops. Quantising and dequantising become plain steps, which the compiler moves into integer products."""

from functools import partial
from typing import Any

import numpy as np

from fuelcpu import QuantizedWeight, ops
from fuelcpu._compiler import evaluate, integer_products, key_of, weights
from fuelcpu._compiler.arrays import F32, F64, X, expanded, is_float, sliced, with_axis
from fuelcpu._core.dtypes import Dtype
from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._rules.activations import leaky_relu
from fuelcpu.onnx._rules.common import along, axis_of, expect, is_zero, to, widened
from fuelcpu.onnx._rules.convolution import AUTO_PADS, convolved, sliding
from fuelcpu.onnx._rules.indexing import wrap_negative
from fuelcpu.onnx._rules.pooling import average_pool
from fuelcpu.onnx._rules.reductions import softmax_like
from fuelcpu.onnx._rules.table import Site, translates
from fuelcpu.onnx._types import dtype_of
from fuelcpu.ops._tracing import tracing

U8, I32 = np.dtype(np.uint8), np.dtype(np.int32)


def _broadcast_scales(values: X, x: X, axis: int, block_size: int) -> X:
    """Reshapes scales or zero points to broadcast to x, repeating each over its block if there are blocks."""
    if not block_size:
        return along(values, axis, x.ndim)
    axis = axis_of(axis, x.ndim)
    blocks = expanded(with_axis(values, axis + 1), (*values.shape[: axis + 1], block_size, *values.shape[axis + 1 :]))
    joined = blocks.reshape((*values.shape[:axis], values.shape[axis] * block_size, *values.shape[axis + 1 :]))
    return sliced(joined, axis, 0, x.shape[axis])


def quantised(x: X, scale: X, zero: X, dtype: Dtype) -> X:
    steps, limits = ops.round(widened(ops.div(x, scale))), np.iinfo(dtype)
    return ops.cast(ops.clamp(ops.add(steps, to(zero or 0, steps.dtype)), limits.min, limits.max), dtype)


def dequantised(codes: X, scale: X, zero: X) -> X:
    wide = widened(scale)
    values = to(codes, wide.dtype)
    return ops.mul(values if zero is None else ops.sub(values, to(zero, wide.dtype)), wide)


@translates("QuantizeLinear ms:QuantizeLinear")
def _quantize(
    site: Site, x: X, scale: X, zero: X = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
    precision: int = 0, saturate: int = 1,
) -> X:  # fmt: skip
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else U8
    exact = dtype_of(precision) if precision else scale.dtype if is_float(scale.dtype) else F32
    scale, zero = (values and _broadcast_scales(values, x, axis, block_size) for values in (scale, zero))
    x, scale = to(x, exact), to(scale, exact)
    if not is_float(dtype):
        return quantised(x, scale, zero, dtype)
    steps = widened(ops.div(x, scale))
    return ops.cast(ops.add(steps, to(zero, steps.dtype)) if zero else steps, dtype, bool(saturate))


@translates("DequantizeLinear ms:DequantizeLinear")
def _dequantize(
    site: Site, x: X, scale: X, zero: X = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> X:
    zero = None if is_zero(site, zero) else _broadcast_scales(zero, x, axis, block_size)
    made = dequantised(x, _broadcast_scales(scale, x, axis, block_size), zero)
    return to(made, dtype_of(output_dtype) if output_dtype else scale.dtype)


@translates("DynamicQuantizeLinear")
def _dynamic_quantize(site: Site, x: X) -> tuple[X, X, X]:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    span = ops.sub(high, low)
    scale = ops.where(ops.eq(span, 0), 1.0, ops.div(span, 255))
    zero = ops.clamp(ops.round(ops.div(ops.neg(low), scale)), 0, 255)
    return quantised(x, scale, zero, U8), scale, ops.cast(zero, U8)


def _minus_zero_point(x: X, zero: X) -> X:
    """Subtracts the zero point in f64, which holds any sum of products of the results exactly."""
    return ops.sub(to(x, F64), to(zero or 0, F64))


def _is_per_tensor(zero: X) -> bool:
    return zero is None or zero.size == 1


@translates("MatMulInteger")
def _matmul_integer(site: Site, a: X, b: X, a_zero: X = None, b_zero: X = None) -> X:
    if b.ndim == 2 and _is_per_tensor(a_zero) and integer_products.takes(a, b):
        return integer_products.linear(a, b.mT, a_zero, b_zero)
    a_zero = a_zero[:, None] if a_zero and a_zero.ndim == 1 and a.ndim > 1 else a_zero
    return to(to(ops.matmul(_minus_zero_point(a, a_zero), _minus_zero_point(b, b_zero)), np.dtype(np.int64)), I32)


@translates("ConvInteger", only=AUTO_PADS)
def _conv_integer(
    site: Site, x: X, w: X, x_zero: X = None, w_zero: X = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> X:  # fmt: skip
    slide = sliding(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    if group == 1 and integer_products.takes(x, w):
        return integer_products.convolution(x, w, x_zero, w_zero, slide.strides, slide.pads, slide.dilations)
    return to(
        convolved(
            _minus_zero_point(x, x_zero), _minus_zero_point(w, w_zero and along(w_zero, 0, w.ndim)), None, slide, group
        ),
        I32,
    )


def _scaled_sums(sums: X, scales: X, bias: X) -> X:
    made = ops.mul(to(sums, F32), scales)
    return ops.add(made, bias) if bias else made


@translates("ms:MatMulIntegerToFloat")
def matmul_to_float(
    site: Site, a: X, b: X, a_scale: X, b_scale: X, a_zero: X = None, b_zero: X = None, bias: X = None
) -> X:
    scales = ops.mul(to(a_scale, F32), to(b_scale, F32))
    return to(_scaled_sums(_matmul_integer(site, a, b, a_zero, b_zero), scales, bias and to(bias, F32)), b_scale.dtype)


@translates("ms:DynamicQuantizeMatMul")
def _dynamic_matmul(site: Site, x: X, b: X, b_scale: X, b_zero: X = None, bias: X = None) -> X:
    codes, scale, zero = _dynamic_quantize(site, x)
    return matmul_to_float(site, codes, b, scale, b_scale, zero, b_zero, bias)


@translates("QLinearMatMul")
def _qlinear_matmul(site: Site, a: X, a_scale: X, a_zero: X, b: X, b_scale: X, b_zero: X, scale: X, zero: X) -> X:
    a_scale, scale, zero = (x[:, None] if x.ndim == 1 and x.size > 1 else x for x in (a_scale, scale, zero))
    factor = ops.div(ops.mul(to(a_scale, F32), to(b_scale, F32)), to(scale, F32))
    return quantised(
        _scaled_sums(_matmul_integer(site, a, b, a_zero, b_zero), factor, None), to(1, F32), zero, zero.dtype
    )


@translates("QLinearConv", only=AUTO_PADS)
def _qlinear_conv(
    site: Site, x: X, x_scale: X, x_zero: X, w: X, w_scale: X, w_zero: X, scale: X, zero: X, bias: X = None, *,
    auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1, kernel_shape: Any = None, pads: Any = None,
    strides: Any = None,
) -> X:  # fmt: skip
    options: Any = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads, "strides": strides}
    sums = _conv_integer(site, x, w, x_zero, w_zero, **options)
    sums = ops.add(sums, along(bias, 1, x.ndim)) if bias else sums
    factor = along(ops.div(ops.mul(x_scale, w_scale), scale), 1, x.ndim)
    return quantised(_scaled_sums(sums, factor, None), to(1, F32), zero, zero.dtype)


@translates("ms:QGemm")
def _quantised_gemm(
    site: Site, a: X, a_scale: X, a_zero: X, b: X, b_scale: X, b_zero: X, bias: X = None, scale: X = None,
    zero: X = None, *, alpha: float = 1, transA: int = 0, transB: int = 0,
) -> X:  # fmt: skip
    sums = _matmul_integer(site, a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    made = _scaled_sums(ops.add(sums, bias) if bias else sums, ops.mul(ops.mul(a_scale, b_scale), alpha), None)
    return quantised(made, scale, zero, zero.dtype if zero else U8) if scale else made


@translates("ms:QLinearAdd ms:QLinearMul")
def _qlinear_arithmetic(
    site: Site, a: X, a_scale: X, a_zero: X = None, b: X = None, b_scale: X = None, b_zero: X = None, scale: X = None,
    zero: X = None,
) -> X:  # fmt: skip
    kernel = ops.add if site.node.op.endswith("Add") else ops.mul
    return quantised(kernel(dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero)), scale, zero, a.dtype)


@translates("ms:QLinearGlobalAveragePool", only={"channels_last": (0,)})
def _qlinear_pool(site: Site, x: X, x_scale: X, x_zero: X, scale: X, zero: X, *, channels_last: int = 0) -> X:
    return quantised(ops.mean(dequantised(x, x_scale, x_zero), (*range(2, x.ndim),), True), scale, zero, x.dtype)


@translates("ms:QLinearAveragePool", only=AUTO_PADS | {"channels_last": (0,)})
def _qlinear_average_pool(
    site: Site, x: X, x_scale: X, x_zero: X = None, scale: X = None, zero: X = None, *, kernel_shape: Any,
    auto_pad: str = "NOTSET", ceil_mode: int = 0, channels_last: int = 0, count_include_pad: int = 0, pads: Any = None,
    strides: Any = None,
) -> X:  # fmt: skip
    means = average_pool(
        site, dequantised(x, x_scale, x_zero), kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return quantised(means, scale, zero, x.dtype)


@translates("ms:QLinearSigmoid")
def _qlinear_sigmoid(site: Site, x: X, x_scale: X, x_zero: X = None, scale: X = None, zero: X = None) -> X:
    return quantised(ops.sigmoid(dequantised(x, x_scale, x_zero)), scale, zero, x.dtype)


@translates("ms:QLinearLeakyRelu")
def _qlinear_leaky_relu(
    site: Site, x: X, x_scale: X, x_zero: X = None, scale: X = None, zero: X = None, *, alpha: float = 0.01
) -> X:
    return quantised(leaky_relu(site, dequantised(x, x_scale, x_zero), alpha=alpha), scale, zero, x.dtype)


@translates("ms:QLinearSoftmax")
def _qlinear_softmax(
    site: Site, x: X, x_scale: X, x_zero: X = None, scale: X = None, zero: X = None, *, opset: int, axis: int = -1
) -> X:
    return quantised(softmax_like(ops.softmax, dequantised(x, x_scale, x_zero), axis, opset), scale, zero, x.dtype)


@translates("ms:QLinearConcat")
def _qlinear_concat(site: Site, scale: X, zero: X, *triples: X, axis: int) -> X:
    parts = map(dequantised, triples[::3], triples[1::3], triples[2::3])
    return ops.concat([quantised(part, scale, zero, zero.dtype) for part in parts], axis)


@translates("ms:QLinearWhere")
def _qlinear_where(
    site: Site, condition: X, a: X, a_scale: X, a_zero: X, b: X, b_scale: X, b_zero: X, scale: X, zero: X
) -> X:
    chosen = ops.where(condition, dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero))
    return quantised(chosen, scale, zero, a.dtype)


@translates("ms:GatherBlockQuantized", only={"bits": (0, 4, 8), "gather_axis": (0,), "quantize_axis": (1, -1)})
def _gather_blocks(
    site: Site, table: X, indices: X, scales: X, zeros: X = None, *, bits: int = 4, block_size: int = 128,
    gather_axis: int = 0, quantize_axis: int = 1,
) -> X:  # fmt: skip
    """The reader sets `bits` to 0 if the table had a 4-bit type, whose codes it has widened to a byte each."""

    def rows(x: X) -> X:
        codes = ops.index_select(x, wrap_negative(indices, x.shape[0]))
        if bits != 4 or x is scales:
            return codes
        pairs = ops.concat([ops.bitwise_and(codes, 15)[..., None], ops.bitwise_right_shift(codes, 4)[..., None]], -1)
        return pairs.reshape((*indices.shape, 2 * x.shape[1]))

    expect(table.ndim == 2, f"the table has {table.ndim} axes, expected 2")
    codes = rows(table)
    zero = _broadcast_scales(rows(zeros), codes, -1, block_size) if zeros else to(2**bits // 2, U8)
    return to(dequantised(codes, _broadcast_scales(rows(scales), codes, -1, block_size), zero), scales.dtype)


@translates("ms:MatMulNBits", only={"bits": (2, 4, 8)})
def _matmul_nbits(
    site: Site, x: X, codes: X, scales: X, zeros: X = None, order: X = None, bias: X = None, *, K: int, N: int,
    block_size: int, accuracy_level: int = 0, bits: int = 4,
) -> X:  # fmt: skip
    graph, parts = site.builder.graph, (codes, scales, zeros)
    if order or not graph.is_constant(parts):
        raise Unsupported("fuelcpu lacks weights that are inputs, or that have a g_idx")

    def packed(*sizes: Any) -> Any:
        with tracing(None):
            arrays: list[Any] = [y and evaluate(graph, y) for y in parts]
            return ops.pack(QuantizedWeight.from_matmul_nbits(*arrays, *sizes))

    sizes = (N, K), bits, block_size
    weight = weights.derived((*sizes, *(y and key_of(graph, y) for y in parts)), partial(packed, *sizes))
    return ops.linear(x, weight, bias)
