"""Kernels on arrays: NumPy's, ml_dtypes', and any CPU tensor that speaks DLPack. See docs/ops.md."""

from fuelcpu.ops._attention import attention, attention_backward, paged_attention
from fuelcpu.ops._conv import (
    conv2d,
    conv2d_backward_input,
    conv2d_backward_weight,
    conv_transpose2d,
    max_pool2d,
    max_pool2d_backward,
)
from fuelcpu.ops._elementwise import (
    abs,
    add,
    affine,
    bias_gelu,
    cast,
    ceil,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    floor,
    ge,
    gelu_erf,
    gelu_tanh,
    gt,
    le,
    log,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    powi,
    powi_backward,
    recip,
    relu,
    relu_backward,
    rem,
    round,
    rsqrt,
    sigmoid,
    sign,
    silu,
    silu_mul,
    sin,
    softplus,
    sqr,
    sqrt,
    step,
    sub,
    tanh,
)
from fuelcpu.ops._fill import masked_fill, pad, pad_backward, where
from fuelcpu.ops._index import gather, index_add, index_select, scatter_add, write_rows
from fuelcpu.ops._move import concat, contiguize, flip, roll, tril, triu, write_slice, write_slice_rotating
from fuelcpu.ops._packed import pack
from fuelcpu.ops._products import fused_linear, linear, matmul, nf4_matmul, qmatmul
from fuelcpu.ops._quantize import dequantize, quantize
from fuelcpu.ops._reduce import argmax, argmin, cumsum, max, max_to, max_to_backward, mean, min, sum, sum_to
from fuelcpu.ops._rows import (
    add_layer_norm,
    cross_entropy,
    cross_entropy_backward,
    layer_norm,
    layer_norm_backward,
    log_softmax,
    log_softmax_backward,
    rms_norm,
    rms_norm_backward,
    rope,
    softmax,
    softmax_backward,
)
from fuelcpu.ops._scan import causal_conv1d, selective_scan, ssd_chunk_scan

__all__ = [
    "abs", "add", "add_layer_norm", "affine", "argmax", "argmin", "attention", "attention_backward", "bias_gelu",
    "cast", "causal_conv1d", "ceil", "clamp", "concat", "contiguize", "conv2d", "conv2d_backward_input",
    "conv2d_backward_weight", "conv_transpose2d", "cos", "cross_entropy", "cross_entropy_backward", "cumsum",
    "dequantize", "div", "eq", "erf", "exp", "flip", "floor", "fused_linear", "gather", "ge", "gelu_erf", "gelu_tanh",
    "gt", "index_add", "index_select", "layer_norm", "layer_norm_backward", "le", "linear", "log", "log_softmax",
    "log_softmax_backward", "lt", "masked_fill", "matmul", "max", "max_pool2d", "max_pool2d_backward", "max_to",
    "max_to_backward", "maximum", "mean", "min", "minimum", "mul", "ne", "neg", "nf4_matmul", "pack", "pad",
    "pad_backward", "paged_attention", "pow", "powi", "powi_backward", "qmatmul", "quantize", "recip", "relu",
    "relu_backward", "rem", "rms_norm", "rms_norm_backward", "roll", "rope", "round", "rsqrt", "scatter_add",
    "selective_scan", "sigmoid", "sign", "silu", "silu_mul", "sin", "softmax", "softmax_backward", "softplus", "sqr",
    "sqrt", "ssd_chunk_scan", "step", "sub", "sum", "sum_to", "tanh", "tril", "triu", "where", "write_rows",
    "write_slice", "write_slice_rotating",
]  # fmt: skip
