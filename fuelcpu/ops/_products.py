"""Matrix products."""

import math
from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError, FuelValueError
from fuelcpu._geometry import ACTIVATIONS, Fields, Shape, dense_strides, linear_fields, paired_batches
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import Spec, vector_tag


def _readable_strides(x: Spec, byte_strides: Shape | None) -> tuple[Shape, bool]:
    """Strides in elements, and whether they are the view's own. If not, the runner makes a dense copy."""
    dense, item = dense_strides(x.shape), x.dtype.itemsize
    if byte_strides is None or not x.size:
        return dense, False
    given = [
        stride if size > 1 else item * usual for size, stride, usual in zip(x.shape, byte_strides, dense, strict=True)
    ]
    inner = [stride for size, stride in zip(x.shape[-2:], given[-2:], strict=True) if size > 1]
    if any(stride < 0 or stride % item for stride in given) or (inner and item not in inner):
        return dense, False
    return tuple(stride // item for stride in given), True


@Plan("a b bias?")
def _matmul(op: str, a: Spec, b: Spec, bias: Spec | None, a_strides: Shape, b_strides: Shape) -> Call:
    tag = a.tag((*FLOATS, "i8", "u8") if op == "matmul" else FLOATS)
    b.expect_dtype_of(a)
    a.expect_rank(1, or_more=True)
    b.expect_rank(1 if op == "matmul" else 2, or_more=True)
    (a_steps, a_in_place), (b_steps, b_in_place) = _readable_strides(a, a_strides), _readable_strides(b, b_strides)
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
        "activation": _scalars.one_of("activation", activation, ACTIVATIONS) or "identity",
    }


@Plan("x w bias?")
def _linear(
    op: str, x: Spec, w: Spec, bias: Spec | None, packed_shape: Shape | None, strides: Shape | None, activation: Any
) -> Call:
    w = w._replace(shape=packed_shape or w.shape)
    w.expect_rank(2)
    fields = _layer_fields(x, w.shape, bias, activation) | linear_fields(math.prod(x.shape[:-1]), *w.shape)
    fields |= {"b_dtype": w.companion_tag(x.tag()), "b_packed": packed_shape is not None}
    steps, in_place = _readable_strides(w, strides)
    if in_place:
        fields["b"] = {"row": steps[1], "column": steps[0]}
    return Call("matmul", fields, (*x.shape[:-1], w.shape[0]), x.dtype, strided=in_place << 2)


def linear(x: Any, w: Any, bias: Any = None, activation: str | None = None, *, out: Any = None) -> Array:
    """activation(x @ w.T + bias), for x `[..., k]` and w `[n, k]`, an array or a `PackedWeight`.

    With f32 x, w and bias may be any narrower float. Sums are in f32, or f64 for f64.
    """
    if isinstance(w, PackedWeight):
        return run(_linear, "linear", (w._shape, None, activation), out, x, w._panels, bias)
    w = intake("linear", "w", w)
    return run(_linear, "linear", (None, w.strides, activation), out, x, w, bias)
