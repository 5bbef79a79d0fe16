"""Matrix products."""

import math
from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS, GGML_FORMATS, QUANTIZED_INPUTS
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError, FuelValueError, blaming
from fuelcpu._geometry import Fields, Shape, activation_name, linear_fields, paired_batches
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantized import Coding, QuantizedWeight
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import Spec, readable_strides, vector_tag


@Plan("a b bias?")
def _matmul(op: str, a: Spec, b: Spec, bias: Spec | None, a_strides: Shape, b_strides: Shape) -> Call:
    tag = a.tag((*FLOATS, "i8", "u8") if op == "matmul" else FLOATS)
    b.expect_dtype_of(a)
    a.expect_rank(1, or_more=True)
    b.expect_rank(1 if op == "matmul" else 2, or_more=True)
    (a_steps, a_in_place), (b_steps, b_in_place) = readable_strides(a, a_strides), readable_strides(b, b_strides)
    # A vector is one row on the left, and one column on the right.
    *a_batch, (m, a_row), (k, a_column) = [(1, 0)] * (len(a.shape) == 1) + [*zip(a.shape, a_steps, strict=True)]
    *b_batch, (depth, b_row), (n, b_column) = [*zip(b.shape, b_steps, strict=True)] + [(1, 1)] * (len(b.shape) == 1)
    if depth != k:
        raise FuelValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, expected equal inner sizes: {k} is not {depth}"
        )
    if op == "fused_linear" and bias is None:
        raise FuelTypeError("bias is None, expected an array")
    batch, fields = paired_batches(a_batch, b_batch)
    fields["a"] |= {"row": a_row, "column": a_column}
    fields["b"] |= {"row": b_row, "column": b_column}
    fields |= {"dtype": tag, "b_dtype": tag, "bias_dtype": vector_tag(bias, tag, n), "m": m, "n": n, "k": k}
    shape = batch + (m,) * (len(a.shape) > 1) + (n,) * (len(b.shape) > 1)
    return Call("matmul", fields, shape, a.dtype, strided=a_in_place << 3 | b_in_place << 2)


def matmul(a: Any, b: Any, *, out: Any = None) -> Array:
    """a @ b by NumPy's rules, for floats, int8 and uint8. A transposed view is read in place.

    A batch axis of a may also be a multiple of b's, as with GQA heads: neighbouring matrices of a then share one
    of b. An integer product is exact, and is clamped to its type once, at the end.
    """
    a, b = intake("matmul", "a", a), intake("matmul", "b", b)
    return run(_matmul, "matmul", (a.strides, b.strides), out, a, b, None)


def fused_linear(a: Any, b: Any, bias: Any, *, out: Any = None) -> Array:
    """matmul(a, b) + bias, for b `[..., k, n]` and bias `[n]`, with no rounding to a narrow type in between."""
    a, b = intake("fused_linear", "a", a), intake("fused_linear", "b", b)
    return run(_matmul, "fused_linear", (a.strides, b.strides), out, a, b, bias)


def _layer_fields(x: Spec, shape: Shape, bias: Spec | None, activation: Any) -> Fields:
    """What `linear` checks and passes on whatever its weight is made of."""
    x.expect_rank(1, or_more=True)
    if x.shape[-1] != shape[1]:
        raise FuelValueError(f"x has shape {x.shape}, expected a last axis of {shape[1]} for w of shape {shape}")
    return {
        "dtype": x.tag(),
        "bias_dtype": vector_tag(bias, x.tag(), shape[0]),
        "activation": activation_name(activation),
    }


def _plan_dense(
    op: str, x: Spec, w: Spec, bias: Spec | None, coding: Coding | None, strides: Shape | None, activation: Any
) -> Call:
    w = w._replace(shape=coding.shape) if coding else w
    w.expect_rank(2)
    fields = _layer_fields(x, w.shape, bias, activation) | linear_fields(math.prod(x.shape[:-1]), *w.shape)
    if coding and coding.format:
        fields |= {"dtype": x.tag(QUANTIZED_INPUTS), "b_dtype": "f8e4m3", "b_scale": coding.scale}
    else:
        fields["b_dtype"] = w.companion_tag(x.tag())
    fields["b_packed"] = bool(coding and coding.packed)
    steps, in_place = readable_strides(w, strides)
    if in_place:
        fields["b"] = {"row": steps[1], "column": steps[0]}
    return Call("matmul", fields, (*x.shape[:-1], w.shape[0]), x.dtype, strided=in_place << 2)


def _plan_coded(op: str, x: Spec, *rest: Any) -> Call:
    *_, bias, coding, activation = rest
    x.tag(QUANTIZED_INPUTS)
    fields = {**coding.fields(), **_layer_fields(x, coding.shape, bias, activation), "m": math.prod(x.shape[:-1])}
    return Call(
        "nf4_matmul" if coding.format == "nf4" else "qmatmul", fields, (*x.shape[:-1], coding.shape[0]), x.dtype
    )


_dense, _blocks, _nf4 = (
    Plan("x w bias?")(_plan_dense),
    Plan("x w bias?")(_plan_coded),
    Plan("x w absmax bias?")(_plan_coded),
)


def _apply(op: str, x: Any, w: PackedWeight | QuantizedWeight, bias: Any, activation: Any, out: Any) -> Array:
    coding = w._coding
    if coding.format in GGML_FORMATS:
        return run(_blocks, op, (coding, activation), out, x, w._data, bias)
    if coding.format == "nf4":
        return run(_nf4, op, (coding, activation), out, x, w._data, w._absmax, bias)
    return run(_dense, op, (coding, None, activation), out, x, w._data, bias)


def linear(x: Any, w: Any, bias: Any = None, activation: str | None = None, *, out: Any = None) -> Array:
    """activation(x @ w.T + bias), for x `[..., k]` and w `[n, k]`: an array, `PackedWeight` or `QuantizedWeight`.

    With f32 x, w and bias may be any narrower float. Sums are in f32, or f64 for f64.
    """
    if isinstance(w, (PackedWeight, QuantizedWeight)):
        return _apply("linear", x, w, bias, activation, out)
    w = intake("linear", "w", w)
    return run(_dense, "linear", (None, w.strides, activation), out, x, w, bias)


def qmatmul(x: Any, w: Any, *, out: Any = None) -> Array:
    """x @ w.T for a `QuantizedWeight`, packed or not. With a GGML format, x is quantised to 8 bits first."""
    if not (isinstance(w, (PackedWeight, QuantizedWeight)) and w.format):
        raise FuelTypeError(f"qmatmul: w is a {type(w).__name__} that is not quantised, expected a QuantizedWeight")
    return _apply("qmatmul", x, w, None, None, out)


def nf4_matmul(x: Any, packed: Any, absmax: Any, block_size: int = 64, *, out: Any = None) -> Array:
    """x @ w.T for NF4 codes `[n, k / 2]`, with even k in the low nibble, and f32 scales `[n, k / block_size]`."""
    packed, absmax = intake("nf4_matmul", "packed", packed), intake("nf4_matmul", "absmax", absmax)
    with blaming("nf4_matmul"):
        codes, scales = Spec("packed", packed.shape, packed.dtype), Spec("absmax", absmax.shape, absmax.dtype)
        codes.tag(["u8"])
        codes.expect_rank(2)
        scales.tag(["f32"])
        coding = Coding("nf4", (len(packed), 2 * packed.shape[1]), _scalars.size("block_size", block_size))
        coding.row_bytes()
        if scales.size != (expected := math.prod(coding.shape) // coding.block_size):
            raise FuelValueError(
                f"absmax holds {scales.size} scales, expected {expected} for nf4 of shape {coding.shape}"
            )
    return run(_nf4, "nf4_matmul", (coding, None), out, x, packed, absmax, None)
