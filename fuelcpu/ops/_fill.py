"""Ops that fill an array with given numbers: selection, padding and ranges."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import CASTABLE, Array, Dtype, as_dtype, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, padded, padded_shape, ranked
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._spec import PYTHON_SCALARS, Spec, common_shape
from fuelcpu.ops._types import DtypeLike, Mask, Operand, Out, Padding, Tensor

_op = family("movement", moves=True)

_Element: TypeAlias = float | np.generic | Tensor
_PAD_MODES = ("constant", "reflect", "replicate")


def _scalar_array(name: str, value: Any, dtype: Dtype) -> Array:
    """Converts a scalar to a 0-d array. A float dtype rounds it once, and any other must hold it exactly."""
    if getattr(value, "dtype", None) is dtype and value.shape == ():
        return as_operand(name, value)
    if dtype.char in "fd" and type(value) in PYTHON_SCALARS and not 1e38 < abs(value) != np.inf:
        return np.array(value, dtype)
    if short_name(dtype) in CASTABLE:
        return cast(scalars.real(name, value), dtype)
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


def _plan_select(mask: Spec, a: Spec, b: Spec, like_b: bool) -> Call:
    mask.expect_mask()
    b.expect_dtype_of(a)
    shape = b.shape if like_b else common_shape(mask, a, b)
    fields = {"item_bytes": b.item_bytes(), "broadcast": [spec.broadcast_to(shape) for spec in (mask, a, b)]}
    return Call(routines.SELECT, fields | ranked(shape), shape, b.dtype)


_where, _masked_fill = Planner("cond a b")(_plan_select), Planner("mask value x")(_plan_select)


@_op(axes="*n:? *n *n", elementwise=True)
def where(cond: Mask, a: Operand, b: Operand, *, out: Out = None) -> Array:
    """Takes a where the bool or uint8 `cond` is nonzero, else b, with broadcasting. a or b may be a Python scalar."""
    if type(b) in PYTHON_SCALARS:
        a = as_operand("a", a)
        b = _scalar_array("b", b, a.dtype)
    elif type(a) in PYTHON_SCALARS:
        b = as_operand("b", b)
        a = _scalar_array("a", a, b.dtype)
    return run(_where, (False,), out, cond, a, b)


@_op(Sample(MATRIX, value=2), axes="*n *n:?", elementwise=True)
def masked_fill(x: Operand, mask: Mask, value: _Element, *, out: Out = None) -> Array:
    """x, with the scalar `value` where the bool or uint8 `mask` is nonzero. The mask broadcasts to x."""
    x = as_operand("x", x)
    return run(_masked_fill, (True,), out, mask, _scalar_array("value", value, x.dtype), x)


def _mode_tag(mode: Any) -> int:
    return _PAD_MODES.index(scalars.one_of("mode", mode, _PAD_MODES))


def _padding(mode: str, margin: int = 0, **more: Any) -> Sample:
    sizes = f"b:planes=256 s:side=56 y=s+{margin}"
    return Sample(sizes, axes="byy", padding=((0, 0), (2, 2), (2, 2)), mode=mode, **more)


@Planner("x value?")
def _pad(x: Spec, value: Spec | None, padding: Any, mode: Any) -> Call:
    padding = scalars.size_pairs("padding", padding)
    fields = {"item_bytes": x.item_bytes(), **padded(x.shape, padding, _mode_tag(mode))}
    return Call(routines.PAD, fields, padded_shape(x.shape, padding), x.dtype)


@_op(
    *(
        _padding(mode, keys="pad pad_const" if mode == "constant" else f"pad_{mode}", variant=mode)
        for mode in _PAD_MODES
    )
)
def pad(x: Operand, padding: Padding, mode: str = "constant", value: _Element = 0, *, out: Out = None) -> Array:
    """Pads x. `padding` has one (before, after) pair for each axis, starting with the first axis.

    "constant" fills with `value`, "reflect" mirrors without repeating the edge, and "replicate" repeats the edge.
    """
    x = as_operand("x", x)
    fill = _scalar_array("value", value, x.dtype) if mode == "constant" else None
    return run(_pad, (padding, mode), out, x, fill)


@Planner("grad")
def _pad_backward(grad: Spec, padding: Any, mode: Any) -> Call:
    padding = scalars.size_pairs("padding", padding)
    shape = padded_shape(grad.shape, padding, sign=-1)
    if any(size < 0 for size in shape):
        raise FuelValueError(f"grad has shape {grad.shape}, expected one that holds the padding {padding}")
    return Call(
        routines.PAD_BACKWARD, {"dtype": grad.tag(), **padded(shape, padding, _mode_tag(mode))}, shape, grad.dtype
    )


@_op(_padding("reflect", 4), axes="", moves=False)
def pad_backward(grad: Operand, padding: Padding, mode: str = "constant", *, out: Out = None) -> Array:
    """The gradient of `pad`: for each input element, the f64 sum of `grad` over the places it was copied to."""
    return run(_pad_backward, (padding, mode), out, grad)


COUNTING_TYPES = ("i32", "i64", "f32", "f64")


def arange_fields(tag: str, count: int, start: Any, step: Any) -> Fields:
    if tag in ("f32", "f64"):
        reals = {"real_start": scalars.real("start", start), "real_step": scalars.real("step", step)}
        return {"dtype": tag, "count": count, **reals}
    limit = 2**31 if tag == "i32" else 2**63
    start, step = scalars.integer("start", start, -limit, limit - 1), scalars.integer("step", step)
    if count:
        scalars.integer("the last element", start + (count - 1) * step, -limit, limit - 1)
    return {"dtype": tag, "count": count, "start": start, "step": step}


@Planner("")
def _arange(count: Any, dtype: Any, start: Any, step: Any) -> Call:
    result = Spec("the result", (scalars.size("count", count),), as_dtype(dtype).newbyteorder("="))
    fields = arange_fields(result.tag(COUNTING_TYPES), result.size, start, step)
    return Call(routines.ARANGE, fields, result.shape, result.dtype)


@_op(Sample("n:count=1048576", count=lambda new, n: n.n, start=3, step=2), axes="", moves=False, exact=True)
def arange(count: int, dtype: DtypeLike = "i64", start: float = 0, step: float = 1, *, out: Out = None) -> Array:
    """Returns `count` numbers, where element i is start + i * step.

    i32 and i64 are exact. f32 and f64 are computed in f64.
    """
    return run(_arange, (count, dtype, start, step), out)
