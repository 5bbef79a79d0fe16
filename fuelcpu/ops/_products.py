"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import FLOATS, QUANTIZED_INPUTS, Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape, activation_name, linear_fields, paired_batches
from fuelcpu._core.weight_formats import FORMATS, QUANTIZABLE, Coding
from fuelcpu.ops._formulas import binary
from fuelcpu.ops._move import select_along
from fuelcpu.ops._packed import PackedWeight, Weight
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._registry import OPS, family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec, readable_strides, row_stride, vector_tag
from fuelcpu.ops._types import Indices, Operand, Out

_op = family("products", costly=True)
_quantized_op = family("quantised", costly=True, axes="")
_SQUARE = "m:m=768 k:k=768 n:n=768"

GATED = ("gated",)
"""A pseudo-activation that makes a layer return silu(gate) * value. Only the compiler passes it.

The weight's rows must interleave gates and values, as described at `fc_qmatmul_params` in kernels/params.h.
"""


@Planner("a b bias? -?")
def _matmul(a: Spec, b: Spec, bias: Spec | None, _: None, a_strides: Shape, b_strides: Shape, activation: Any) -> Call:
    tag = a.tag((*FLOATS, "i8", "u8") if bias is None and activation is None else FLOATS)
    b.expect_dtype_of(a)
    a.expect_rank(1, or_more=True)
    b.expect_rank(2 if bias else 1, or_more=True)
    (a_steps, a_in_place), (b_steps, b_in_place) = readable_strides(a, a_strides), readable_strides(b, b_strides)
    # A vector is one row on the left, and one column on the right.
    *a_batch, (m, a_row), (k, a_column) = [(1, 0)] * (len(a.shape) == 1) + [*zip(a.shape, a_steps, strict=True)]
    *b_batch, (depth, b_row), (n, b_column) = [*zip(b.shape, b_steps, strict=True)] + [(1, 1)] * (len(b.shape) == 1)
    if depth != k:
        raise FuelValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, expected equal inner sizes: {k} is not {depth}"
        )
    batch, fields = paired_batches(a_batch, b_batch)
    fields["a"] |= {"row": a_row, "column": a_column}
    fields["b"] |= {"row": b_row, "column": b_column}
    fields |= {"dtype": tag, "b_dtype": tag, "bias_dtype": vector_tag(bias, tag, n), "m": m, "n": n, "k": k}
    fields["activation"] = activation_name(activation)
    shape = batch + (m,) * (len(a.shape) > 1) + (n,) * (len(b.shape) > 1)
    return Call(routines.MATMUL, fields, shape, a.dtype, strided=a_in_place << 4 | b_in_place << 3)


@_op(
    Sample(_SQUARE),
    Sample("*:batch=64 m:m=64 k:k=32 n:n=64", "batched"),
    Sample(_SQUARE, "i8", arithmetic="int8", arrange=lambda *pair: [x.astype(np.int8).clip(-1, 1) for x in pair]),
    axes="*mk *kn",
)
def matmul(
    a: Operand, b: Operand, *, bias: Operand | None = None, activation: str | None = None, out: Out = None
) -> Array:
    """activation(a @ b + bias), by NumPy's rules, for floats, int8 and uint8. A transposed view is read in place.

    A batch axis of a may also be a multiple of b's, as with GQA heads: consecutive matrices of a then share one matrix
    of b. An integer product is summed exactly, and is clamped to its type once, at the end. Only floats take an
    activation or a bias. The bias is `[n]` for b `[..., k, n]`.
    """
    a, b = as_operand("a", a), as_operand("b", b)
    return run(_matmul, (a.strides, b.strides, activation), out, a, b, bias, None)


@_op(Sample("m:m=16 k:k=2048 n:n=2048"), axes="*mk kn n", wraps="matmul")
def fused_linear(a: Operand, b: Operand, bias: Operand, *, out: Out = None) -> Array:
    """matmul(a, b) + bias, for b `[..., k, n]` and bias `[n]`, with no rounding to a narrow type in between."""
    if bias is None:
        raise FuelTypeError("bias is None, expected an array")
    return matmul(a, b, bias=bias, out=out)


def _layer_fields(x: Spec, shape: Shape, bias: Spec | None, activation: Any, residual: Spec | None = None) -> Fields:
    """Checks the arguments of `linear`, and builds the parameters that do not depend on the weight's format."""
    x.expect_rank(1, or_more=True)
    if x.shape[-1] != shape[1]:
        raise FuelValueError(f"x has shape {x.shape}, expected a last axis of {shape[1]} for w of shape {shape}")
    if residual:
        residual.expect_like(x._replace(shape=(*x.shape[:-1], shape[0])))
    return {
        "dtype": x.tag(),
        "bias_dtype": vector_tag(bias, x.tag(), shape[0]),
        "activation": activation_name(activation),
    }


@Planner("x w bias? residual?")
def _dense(
    x: Spec,
    w: Spec,
    bias: Spec | None,
    residual: Spec | None,
    coding: Coding | None,
    activation: Any,
    x_strides: Shape,
    strides: Shape | None = None,
) -> Call:
    w = w._replace(shape=coding.shape) if coding else w
    w.expect_rank(2)
    fields = _layer_fields(x, w.shape, bias, activation, residual) | linear_fields(math.prod(x.shape[:-1]), *w.shape)
    if coding and coding.format:
        fields |= {"dtype": x.tag(QUANTIZED_INPUTS), "b_dtype": coding.kind.element, "b_scale": coding.scale}
    else:
        fields["b_dtype"] = w.companion_tag(x.tag())
    fields |= (
        {"b_packed": coding.packed, "b_no_specials": coding.no_specials, "rounding": coding.rounding} if coding else {}
    )
    steps, in_place = readable_strides(w, strides)
    if in_place:
        fields["b"] = {"row": steps[1], "column": steps[0]}
    if row := row_stride(x, x_strides):
        fields["a"] = {"row": row, "column": 1}
    return Call(routines.MATMUL, fields, (*x.shape[:-1], w.shape[0]), x.dtype, strided=bool(row) << 4 | in_place << 3)


def _plan_coded(x: Spec, *rest: Any) -> Call:
    coding, activation = rest[-2:]
    activation = None if (is_gated := activation == GATED) else activation
    bias = rest[1 + len(coding.kind.extras) + coding.kind.takes_balance]
    residual = rest[-3] if coding.kind.takes_residual else None
    x.tag(QUANTIZED_INPUTS)
    fields = (
        coding.fields() | _layer_fields(x, coding.shape, bias, activation, residual) | {"m": math.prod(x.shape[:-1])}
    )
    fields["gated"] = is_gated
    return Call(coding.kind.multiply, fields, (*x.shape[:-1], coding.shape[0] >> is_gated), x.dtype)


# Each quantised format's planner, and whether its routine takes a balance and a residual.
_PLANNERS: dict[str | None, tuple[Planner, bool, bool]] = {
    name: (
        Planner(" ".join(["x w", *format.multiply.reads.split()[2:]]))(_plan_coded),
        format.takes_balance,
        format.takes_residual,
    )
    for name, format in FORMATS.items()
    if format.multiply is not routines.MATMUL
}


def _coded_linear(
    x: Any, w: PackedWeight | QuantizedWeight, bias: Any, activation: Any, out: Any, residual: Any = None
) -> Array:
    coding = w._coding
    if len(coding.shape) != 2:
        raise FuelValueError(f"w has shape {coding.shape}, expected 2 axes")
    if coding.order:
        x = as_operand("x", x)
        _layer_fields(Spec("x", x.shape, x.dtype), coding.shape, None, activation)
        x = select_along(x, np.frombuffer(coding.order, np.int32), -1)
        coding = coding._replace(order=b"")  # The order is too long for a cache key.
    if coded := _PLANNERS.get(coding.format):
        plan, takes_balance, takes_residual = coded
        parts = (*w._parts, None)[:3] if takes_balance else w._parts
        return run(plan, (coding, activation), out, x, *parts, bias, *[residual] * takes_residual)
    x = as_operand("x", x)
    return run(_dense, (coding, activation, x.strides), out, x, w._parts[0], bias, residual)


def _layer(variant: str, m: int, k: int, n: int, **more: Any) -> Sample:
    return Sample(f"*:m={m} k:k={k} n:n={n}", variant, axes="*k nk:@", **more)


def _quantized_layer(format: str, use: str, rows: int) -> Sample:
    keys = {"int8": "int8_matmul int8_pack", "int16": "int16_matmul"}.get(format, "qmatmul pack_blocks")
    return _layer(f"{format} {use}", rows, 2048, 1024, keys=keys, weight=format, packs=True, arithmetic="int8")


@_op(_layer("decode", 1, 2048, 4096, packs=True), _layer("prompt", 512, 576, 1536, packs=True), axes="*k nk")
def linear(
    x: Operand,
    w: Weight,
    bias: Operand | None = None,
    activation: str | None = None,
    *,
    residual: Operand | None = None,
    out: Out = None,
) -> Array:
    """activation(x @ w.T + bias + residual), for x `[..., k]` and w `[n, k]`.

    w is an array, a `PackedWeight` or a `QuantizedWeight`. If x is f32, w and bias may be any narrower float. Sums are
    in f32, or in f64 for f64. `residual` has the result's shape and dtype, and is added as a separate `add` would add
    it: in a narrow type, the product is rounded first.
    """
    if residual is None or _kernel_takes_residual(as_operand("x", x), w):
        return _linear(x, w, bias, activation, residual, out)
    return _add_and_activate(_linear(x, w, bias, None, None, None), residual, activation, out)


def _linear(x: Any, w: Any, bias: Any, activation: Any, residual: Any, out: Any) -> Array:
    if isinstance(w, (PackedWeight, QuantizedWeight)):
        return _coded_linear(x, w, bias, activation, out, residual)
    x, w = as_operand("x", x), as_operand("w", w)
    return run(_dense, (None, activation, x.strides, w.strides), out, x, w, bias, residual)


def _kernel_takes_residual(x: Array, w: Any) -> bool:
    """Kernels read a residual only in the working type, and not for every format."""
    is_coded = isinstance(w, (PackedWeight, QuantizedWeight))
    return x.dtype.itemsize >= 4 and (not is_coded or w._coding.kind.takes_residual)


def _add_and_activate(y: Array, residual: Any, activation: Any, out: Any) -> Array:
    residual = as_operand("residual", residual)
    Spec("residual", residual.shape, residual.dtype).expect_like(Spec("x", y.shape, y.dtype))
    if activation is None:
        return binary("add", y, residual, out)
    activated: Array = OPS[activation_name(activation)].body(binary("add", y, residual, None), out=out)
    return activated


@Planner("x w scales? bias? ids")
def _grouped(x: Spec, w: Spec, _scales: Any, bias: Spec | None, ids: Spec, coding: Coding | None) -> Call:
    w = w._replace(shape=coding.shape) if coding else w
    w.expect_rank(3)
    ids.expect_rank(1, or_more=True)
    (experts, n, k), own_rows = w.shape, len(x.shape) > len(ids.shape)
    x.expect_shape((*(ids.shape if own_rows else ids.shape[:-1]), k))
    fields: Fields = {"dtype": x.tag(), "index_dtype": ids.index_tag(), "own_rows": own_rows}
    if coding and coding.format:
        fields |= coding.fields() | {"dtype": x.tag(QUANTIZED_INPUTS), "weight_dtype": coding.kind.element}
        fields |= {"product": f"by_{coding.kind.multiply.name}", "scale": coding.scale}
    else:
        fields["weight_dtype"] = w.companion_tag(x.tag())
    if bias:
        bias.expect_shape((experts, n))
    fields |= (
        {"packed": coding.packed, "no_specials": coding.no_specials, "rounding": coding.rounding} if coding else {}
    )
    fields |= {"experts": experts, "tokens": math.prod(ids.shape[:-1]), "slots": ids.shape[-1], "n": n, "k": k}
    fields["bias_dtype"] = bias.companion_tag(x.tag()) if bias else x.tag()
    return Call(routines.GROUPED_LINEAR, fields, (*ids.shape, n), x.dtype)


@_op(
    Sample("e:experts=4 k:k=2048 n:n=2048", "decode", axes="1k enk:@ 1e:!e", packs=True),
    Sample("m:tokens=128 e:experts=16 k:k=1024 n:n=1024", "prompt", axes="mk enk:@ m4:e", packs=True),
    axes="",
)
def grouped_linear(x: Operand, w: Weight, ids: Indices, bias: Operand | None = None, *, out: Out = None) -> Array:
    """Applies the experts that `ids` picks: out[t, s] = linear(x[t], w[ids[t, s]], bias[ids[t, s]]).

    w is `[experts, n, k]`, in any format, packed or not, and `ids` is `[tokens, slots]`. x is `[tokens, k]`, or
    `[tokens, slots, k]` to give each slot its own row. An expert that no token picks is not read.
    """
    if isinstance(w, PackedWeight) and w._is_filters:
        w = w._parts[0]
    if not isinstance(w, (PackedWeight, QuantizedWeight)):
        return run(_grouped, (None,), out, x, w, None, bias, ids)
    return run(_grouped, (w._coding,), out, x, *(*w._parts, None)[:2], bias, ids)


@_quantized_op(
    *(_quantized_layer(format, "decode", 1) for format in QUANTIZABLE if FORMATS[format].activation_block),
    _quantized_layer("int16", "decode", 1),
    *(_quantized_layer(format, "prompt", 128) for format in ("q4_0", "q8_0", "q4_k", "int8", "int16")),
    wraps="linear",
)
def qmatmul(x: Operand, w: Weight, *, out: Out = None) -> Array:
    """x @ w.T for a `QuantizedWeight`, packed or not. With a GGML format, int8 or int16, x is quantised first."""
    if not (isinstance(w, (PackedWeight, QuantizedWeight)) and w.format):
        raise FuelTypeError(f"w is a {type(w).__name__} that is not quantised, expected a QuantizedWeight")
    return linear(x, w, out=out)


@_quantized_op(_layer("", 1, 2048, 2048, weight="nf4", arrange=lambda x, w: [x, w.data, w.absmax]), wraps="linear")
def nf4_matmul(x: Operand, packed: Operand, absmax: Operand, block_size: int = 64, *, out: Out = None) -> Array:
    """x @ w.T for NF4 codes `[n, k / 2]`, with even k in the low nibble, and f32 scales `[n, k / block_size]`."""
    packed, absmax = as_operand("packed", packed), as_operand("absmax", absmax)
    codes, scales = Spec("packed", packed.shape, packed.dtype), Spec("absmax", absmax.shape, absmax.dtype)
    codes.tag(["u8"])
    codes.expect_rank(2)
    scales.tag(["f32"])
    coding = Coding("nf4", (int(packed.shape[0]), 2 * int(packed.shape[1])), scalars.size("block_size", block_size))
    coding.row_bytes()
    if scales.size != (expected := math.prod(coding.shape) // coding.block_size):
        raise FuelValueError(f"absmax holds {scales.size} scales, expected {expected} for nf4 of shape {coding.shape}")
    return linear(x, QuantizedWeight._of_parts(coding, (packed, absmax)), out=out)
