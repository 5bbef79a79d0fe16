"""Ops that mix an array with a fill value: selection and padding."""

from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import CASTABLE
from fuelcpu._dtypes import Array, Dtype, short_name
from fuelcpu._errors import FuelValueError, blaming
from fuelcpu._geometry import padded, padded_shape, ranked
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._runner import Call, Plan, intake, run
from fuelcpu.ops._spec import PYTHON_SCALARS, Spec, common_shape

_PAD_MODES = ("constant", "reflect", "replicate")


def _element(op: str, name: str, value: Any, dtype: Dtype) -> Array:
    """A scalar as a 0-d array. A float is rounded once, and any other type must hold the value exactly."""
    if getattr(value, "dtype", None) is dtype and value.shape == ():
        return intake(op, name, value)
    if dtype.char in "fd" and type(value) in PYTHON_SCALARS and not 1e38 < abs(value) != np.inf:
        return np.array(value, dtype)
    with blaming(op):
        if short_name(dtype) in CASTABLE:
            return cast(_scalars.real(name, value), dtype)
        if type(value) is int and value == 0:
            return np.zeros((), dtype)
        try:
            with np.errstate(all="ignore"):
                element = np.array(value).astype(dtype)
            exact = element.shape == () and (dtype.kind not in "biu" or element.item() == value)
        except (OverflowError, TypeError, ValueError):
            exact = False
        if not exact:
            raise FuelValueError(f"{name} is {value!r}, expected one value that fits {dtype}")
    return element


def _plan_select(op: str, mask: Spec, a: Spec, b: Spec) -> Call:
    mask.expect_mask()
    b.expect_dtype_of(a)
    shape = b.shape if op == "masked_fill" else common_shape(mask, a, b)
    fields = {"item_bytes": b.item_bytes(), "broadcast": [spec.broadcast_to(shape) for spec in (mask, a, b)]}
    return Call("select", fields | ranked(shape), shape, b.dtype)


_where, _masked_fill = Plan("cond a b")(_plan_select), Plan("mask value x")(_plan_select)


def where(cond: Any, a: Any, b: Any, *, out: Any = None) -> Array:
    """a where the bool or uint8 `cond` is nonzero, else b, with broadcasting. Either may be a Python scalar."""
    if type(b) in PYTHON_SCALARS:
        a = intake("where", "a", a)
        b = _element("where", "b", b, a.dtype)
    elif type(a) in PYTHON_SCALARS:
        b = intake("where", "b", b)
        a = _element("where", "a", a, b.dtype)
    return run(_where, "where", (), out, cond, a, b)


def masked_fill(x: Any, mask: Any, value: Any, *, out: Any = None) -> Array:
    """x, with the scalar `value` where the bool or uint8 `mask` is nonzero. The mask broadcasts to x."""
    x = intake("masked_fill", "x", x)
    return run(_masked_fill, "masked_fill", (), out, mask, _element("masked_fill", "value", value, x.dtype), x)


def _mode_tag(mode: Any) -> int:
    return _PAD_MODES.index(_scalars.one_of("mode", mode, _PAD_MODES))


@Plan("x value?")
def _pad(op: str, x: Spec, value: Spec | None, padding: Any, mode: Any) -> Call:
    padding = _scalars.size_pairs("padding", padding)
    fields = {"item_bytes": x.item_bytes(), **padded(x.shape, padding, _mode_tag(mode))}
    return Call("pad", fields, padded_shape(x.shape, padding), x.dtype)


def pad(x: Any, padding: Any, mode: str = "constant", value: Any = 0, *, out: Any = None) -> Array:
    """Pads by one (before, after) for each axis, first axis first.

    "constant" fills with `value`, "reflect" mirrors without repeating the edge, and "replicate" repeats the edge.
    """
    x = intake("pad", "x", x)
    fill = _element("pad", "value", value, x.dtype) if mode == "constant" else None
    return run(_pad, "pad", (padding, mode), out, x, fill)


@Plan("grad")
def _pad_backward(op: str, grad: Spec, padding: Any, mode: Any) -> Call:
    padding = _scalars.size_pairs("padding", padding)
    shape = padded_shape(grad.shape, padding, sign=-1)
    if min(shape, default=0) < 0:
        raise FuelValueError(f"grad has shape {grad.shape}, expected one that holds the padding {padding}")
    return Call("pad_backward", {"dtype": grad.tag(), **padded(shape, padding, _mode_tag(mode))}, shape, grad.dtype)


def pad_backward(grad: Any, padding: Any, mode: str = "constant", *, out: Any = None) -> Array:
    """The gradient of `pad`: for each input element, the f64 sum of `grad` over the places it was copied to."""
    return run(_pad_backward, "pad_backward", (padding, mode), out, grad)
