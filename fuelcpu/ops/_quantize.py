"""To and from quantised weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._errors import FuelTypeError, FuelValueError, blaming
from fuelcpu._geometry import Shape
from fuelcpu.ops import _reduce
from fuelcpu.ops._elementwise import cast, div, maximum, mul, neg
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import Coding, QuantizedWeight, checked_scale
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._tracing import making_weight

_LARGEST_FP8 = 448


def _plan_encoding(op: str, w: Spec, *rest: Any) -> Call:
    coding: Coding = rest[-1]
    routine = "nf4_quantize" if coding.format == "nf4" else "quantize"
    return Call(routine, {**coding.fields(), "dtype": w.tag()}, (w.shape[0], coding.row_bytes()), np.dtype(np.uint8))


def _plan_decoding(op: str, data: Spec, *rest: Any) -> Call:
    *_, coding, shape = rest
    return Call(
        "nf4_dequantize" if coding.format == "nf4" else "dequantize", coding.fields(), shape, np.dtype(np.float32)
    )


_to_blocks, _to_nf4 = Plan("w")(_plan_encoding), Plan("w absmax")(_plan_encoding)
_from_blocks, _from_nf4 = Plan("w")(_plan_decoding), Plan("w absmax")(_plan_decoding)


def _largest_magnitudes(w: Array, axis: int | None) -> Array:
    highest, lowest = (cast(extreme(w, axis, nan="propagate"), "f32") for extreme in (_reduce.max, _reduce.min))
    return maximum(highest, neg(lowest), nan="propagate")


def _as_fp8(w: Array, scale: Any) -> QuantizedWeight:
    largest = float(_largest_magnitudes(w, None)) if w.size else 0.0
    if not math.isfinite(largest):
        raise FuelValueError(f"w holds {largest}, expected finite weights")
    if scale is None:
        fraction, exponent = math.frexp(largest / _LARGEST_FP8)
        scale = 2.0 ** max(exponent - (fraction == 0.5), -126)
    scale, codes = checked_scale(scale), np.empty(w.shape, as_dtype("f8e4m3"))
    # A few rows at a time, so that no f32 copy of the whole weight is made.
    rows = max((1 << 20) // max(w.shape[1], 1), 1)
    for row in range(0, len(w), rows):
        cast(div(cast(w[row : row + rows], "f32"), scale), "f8e4m3", out=codes[row : row + rows])
    return QuantizedWeight._of(Coding("f8e4m3", w.shape, scale=scale), codes)


def quantize(w: Any, format: str, block_size: int = 64, scale: float | None = None) -> QuantizedWeight:
    """Quantises a finite `[n, k]` weight to a GGML format, to "nf4" or to "f8e4m3".

    `block_size` is NF4's. `scale` is fp8's: by default the smallest power of two at which nothing saturates.
    """
    w = intake("quantize", "w", w)
    with making_weight("quantize", w), blaming("quantize"):
        spec = Spec("w", w.shape, w.dtype)
        spec.expect_rank(2)
        w = cast(w, "f32") if spec.tag(FLOATS) == "f64" else w
        format = _scalars.weight_format("format", format, ("nf4", "f8e4m3"))
        if format == "f8e4m3":
            return _as_fp8(w, scale)
        if scale is not None:
            raise FuelValueError(f"scale is {scale}, expected None, since {format} has scales of its own")
        if format != "nf4":
            return QuantizedWeight._of(
                Coding(format, w.shape), run(_to_blocks, "quantize", (Coding(format, w.shape),), None, w)
            )
        coding = Coding(format, w.shape, _scalars.size("block_size", block_size))
        coding.row_bytes()
        absmax = _largest_magnitudes(w.reshape(-1, coding.block_size), 1)
        return QuantizedWeight._of(coding, run(_to_nf4, "quantize", (coding,), None, w, absmax), absmax)


def decoded(op: str, coding: Coding, parts: Sequence[Any], shape: Shape, out: Any) -> Array:
    """The values of codes, and for NF4 their scales, in any `shape` of the right size."""
    if coding.format == "f8e4m3":
        with blaming(op):
            return mul(cast(parts[0], "f32").reshape(shape), coding.scale, out=out)
    return run(_from_nf4 if coding.format == "nf4" else _from_blocks, op, (coding, shape), out, *parts)


def dequantize(w: Any, *, out: Any = None) -> Array:
    """The f32 values of a `QuantizedWeight`, packed or not."""
    w = w.unpack() if isinstance(w, PackedWeight) else w
    if not isinstance(w, QuantizedWeight):
        raise FuelTypeError(f"dequantize: w is a {type(w).__name__}, expected a QuantizedWeight")
    return decoded("dequantize", w._coding, w._parts(), w.shape, out)
