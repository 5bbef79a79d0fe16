"""To and from quantised weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import FLOATS, Array, as_dtype
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.native import lib
from fuelcpu._core.weight_formats import QUANTIZABLE, Coding, WeightFormat, format_name
from fuelcpu.ops import _reduce
from fuelcpu.ops._elementwise import abs, cast, clamp, div, maximum, mul, neg
from fuelcpu.ops._move import concat, select_along
from fuelcpu.ops._packed import PackedWeight, Weight, encode
from fuelcpu.ops._quantized import QuantizedWeight, checked_scale
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import WEIGHT, Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out

_op = family("quantised", axes="")

_LARGEST_F32 = np.finfo(np.float32).max
_OVERFLOWING_SCALE = _LARGEST_F32 / 127
"""The int8 scale of the largest f32. The quotient was rounded up, so 127 times this scale overflows."""


@Planner("w scales")
def _decode(*parts_and_options: Any) -> Call:
    *_, coding, shape = parts_and_options
    return Call(coding.kind.decode, coding.fields(), shape, np.dtype(np.float32))


def _largest_magnitudes(w: Array, axis: int | None) -> Array:
    highest, lowest = (cast(extreme(w, axis, nan="propagate"), "f32") for extreme in (_reduce.max, _reduce.min))
    return maximum(highest, neg(lowest), nan="propagate")


def _quantize_to_floats(w: Array, kind: WeightFormat, scale: Any) -> QuantizedWeight:
    """Quantises to small floats that share one scale."""
    largest = float(_largest_magnitudes(w, None)) if w.size else 0.0
    if not math.isfinite(largest):
        raise FuelValueError(f"w holds {largest}, expected finite weights")
    if scale is None:
        fraction, exponent = math.frexp(largest / float(cast(math.inf, kind.element)))
        scale = 2.0 ** max(exponent - (fraction == 0.5), -126)
    scale, codes = checked_scale(scale), np.empty(w.shape, as_dtype(kind.element))
    # Rounding adds up to a sixteenth, which must not take a weight past the largest f32.
    reach = float(_LARGEST_F32) * 15 / 16
    # A few rows at a time, so that no f32 copy of the whole weight is made.
    rows = max((1 << 20) // max(w.shape[1], 1), 1)
    for row in range(0, len(w), rows):
        values = cast(w[row : row + rows], "f32")
        values = clamp(values, -reach, reach) if largest > reach else values
        cast(div(values, scale), kind.element, out=codes[row : row + rows])
    return QuantizedWeight._of(Coding(kind.name, w.shape, scale=scale), codes)


@_op(
    Sample(WEIGHT, "q4_k", axes="nk", format="q4_k"),
    Sample(WEIGHT, "nf4", axes="nk", keys="nf4_quantize", format="nf4"),
    Sample(WEIGHT, "int8", axes="nk", keys="int8_quantize", format="int8"),
    Sample(WEIGHT, "int16", axes="nk", keys="int16_quantize", format="int16"),
    makes_weight=True,
)
def quantize(w: Operand, format: str, block_size: int = 64, scale: float | None = None) -> QuantizedWeight:
    """Quantises a finite weight, `[n, k]` or `[experts, n, k]`, to a GGML format, "int16", "int8", "nf4" or "f8e4m3".

    `block_size` applies only to "nf4". `scale` applies only to "f8e4m3", and defaults to the smallest power of two at
    which no value saturates.
    """
    w = as_operand("w", w)
    if w.ndim == 3:
        flat = quantize(w.reshape(math.prod(w.shape[:2]), w.shape[2]), format, block_size, scale)
        return QuantizedWeight._of(flat._coding._replace(shape=w.shape), *flat._parts)
    spec = Spec("w", w.shape, w.dtype)
    spec.expect_rank(2)
    w = cast(w, "f32") if spec.tag(FLOATS) == "f64" else w
    kind = QUANTIZABLE[format_name("format", format, QUANTIZABLE)]
    if not kind.encode:
        return _quantize_to_floats(w, kind, scale)
    if scale is not None:
        raise FuelValueError(f"scale is {scale}, expected None, since {kind.name} has scales of its own")
    own_size = lib.FC_INT16_BLOCK if kind.name == "int16" else 0
    coding = Coding(kind.name, w.shape, scalars.size("block_size", block_size) if kind.has_block_size else own_size)
    coding.row_bytes()
    extras = []
    if kind.has_block_size:
        extras = [_largest_magnitudes(w.reshape(-1, coding.block_size), 1)]
    elif kind.extras:
        scales = div(abs(_largest_magnitudes(w, 1)), 127) if w.size else np.zeros(len(w), np.float32)
        extras = [np.where(scales == _OVERFLOWING_SCALE, np.nextafter(_OVERFLOWING_SCALE, 0), scales)]
    return QuantizedWeight._of(coding, run(encode, (coding,), None, w, *extras), *extras)


def decoded(coding: Coding, parts: Sequence[Any], shape: Shape, out: Any) -> Array:
    """Dequantises codes and their extras to f32, in any `shape` with the right number of elements."""
    if not coding.kind.decode:
        return mul(cast(parts[0], "f32").reshape(shape), coding.scale, out=out)
    if not coding.order:
        return run(_decode, (coding, shape), out, *parts)
    stored = run(_decode, (coding, shape), None, *parts)
    return select_along(stored, np.frombuffer(coding.order, np.int32).argsort(), -1, out)


@_op(
    Sample(WEIGHT, "q4_k", axes="nk:@", weight="q4_k"),
    Sample(WEIGHT, "nf4", axes="nk:@", keys="nf4_dequantize", weight="nf4"),
    Sample(WEIGHT, "int8", axes="nk:@", keys="int8_dequantize", weight="int8"),
    Sample(WEIGHT, "int16", axes="nk:@", keys="int16_dequantize", weight="int16"),
)
def dequantize(w: Weight, *, out: Out = None) -> Array:
    """Returns the values of a `QuantizedWeight`, packed or not, as an f32 array."""
    if not (isinstance(w, PackedWeight | QuantizedWeight) and w.format):
        raise FuelTypeError(f"w is a {type(w).__name__} that is not quantised, expected a QuantizedWeight")
    if isinstance(w, PackedWeight) and len(w.shape) == 3:
        return concat([dequantize(w._expert(at))[None] for at in range(w.shape[0])], 0, out=out)
    parts = w._coded_rows(np.arange(w.shape[0])) if isinstance(w, PackedWeight) else w._typed_parts()
    return decoded(w._coding._replace(packed=False), parts, w.shape, out)
