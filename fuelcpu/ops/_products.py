"""Matrix products."""

import math
from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import Shape, linear_fields
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec, vector_tag

_ACTIVATIONS = (None, "relu", "silu", "gelu_tanh", "gelu_erf")


@Plan("x w bias?")
def _linear(op: str, x: Spec, w: Spec, bias: Spec | None, packed_shape: Shape | None, activation: Any) -> Call:
    w = w._replace(shape=packed_shape or w.shape)
    x.expect_rank(1, or_more=True)
    w.expect_rank(2)
    (n, k), tag = w.shape, x.tag()
    if x.shape[-1] != k:
        raise FuelValueError(f"x has shape {x.shape}, expected a last axis of {k} for w of shape {w.shape}")
    fields = {
        "dtype": tag,
        "b_dtype": w.companion_tag(tag),
        "bias_dtype": vector_tag(bias, tag, n),
        "activation": _scalars.one_of("activation", activation, _ACTIVATIONS) or "identity",
        "b_packed": packed_shape is not None,
        **linear_fields(math.prod(x.shape[:-1]), n, k),
    }
    return Call("matmul", fields, (*x.shape[:-1], n), x.dtype)


def linear(x: Any, w: Any, bias: Any = None, activation: str | None = None, *, out: Any = None) -> Array:
    """activation(x @ w.T + bias), for x `[..., k]` and w `[n, k]`, an array or a `PackedWeight`.

    With f32 x, w and bias may be any narrower float. Sums are in f32, or f64 for f64.
    """
    if isinstance(w, PackedWeight):
        return run(_linear, "linear", (w._shape, activation), out, x, w._panels, bias)
    return run(_linear, "linear", (None, activation), out, x, w, bias)
