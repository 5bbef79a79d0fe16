"""Ops that move elements of any size without interpreting them."""

import math
from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError, FuelValueError
from fuelcpu._geometry import Fields, Shape, around_axis, flipped, ranked
from fuelcpu.ops._runner import Call, Plan, contiguous_copy, destination, intake, run
from fuelcpu.ops._spec import Spec


def contiguize(x: Any, *, out: Any = None) -> Array:
    """A C-contiguous copy of any view."""
    return contiguous_copy("contiguize", intake("contiguize", "x", x), out)


def _box(source: Spec, dest: Spec, strides: Shape) -> Fields:
    dest.expect_rank(1, or_more=True)
    source.expect_rank(len(dest.shape))
    source.expect_dtype_of(dest)
    return {"item_bytes": dest.item_bytes(), "stride_bytes": strides, "extent": source.shape, **ranked(dest.shape)}


@Plan("source dest")
def _write_slice(op: str, source: Spec, dest: Spec, strides: Shape, start: Any) -> Call:
    start = [
        _scalars.position(f"start[{at}]", x) for at, x in enumerate(_scalars.sequence("start", start, len(dest.shape)))
    ]
    return Call(
        "write_slice", {**_box(source, dest, strides), "start": start, "ring_axis": -1}, None, dest.dtype, strided=0b1
    )


def write_slice(dest: Any, source: Any, start: Any) -> Any:
    """Copies `source` into the box of `dest` that begins at `start`, one index for each axis. Returns `dest`."""
    view = destination("write_slice", "dest", dest)
    run(_write_slice, "write_slice", (view.strides, start), None, source, view)
    return dest


@Plan("source dest")
def _write_ring(op: str, source: Spec, dest: Spec, strides: Shape, position: Any, axis: Any, modulus: Any) -> Call:
    fields, axis = _box(source, dest, strides), dest.axis(axis)
    source.expect_shape((*dest.shape[:axis], source.shape[axis], *dest.shape[axis + 1 :]))
    fields["start"] = [0] * axis + [_scalars.position("position", position)]
    fields["modulus"] = dest.shape[axis] if modulus is None else _scalars.size("modulus", modulus)
    return Call("write_slice", {**fields, "ring_axis": axis}, None, dest.dtype, strided=0b1)


def write_slice_rotating(dest: Any, source: Any, position: int, axis: int = 0, modulus: int | None = None) -> Any:
    """Writes slice r of `source` to slice (position + r) % modulus of `dest` along `axis`. Returns `dest`.

    `modulus` defaults to the axis's length.
    """
    view = destination("write_slice_rotating", "dest", dest)
    run(_write_ring, "write_slice_rotating", (view.strides, position, axis, modulus), None, source, view)
    return dest


@Plan("x")
def _flip(op: str, x: Spec, axis: Any) -> Call:
    return Call("contiguize", flipped(**around_axis(x.shape, x.axis(axis)), item=x.item_bytes()), x.shape, x.dtype)


def flip(x: Any, axis: int, *, out: Any = None) -> Array:
    """A copy with one axis reversed."""
    return run(_flip, "flip", (axis,), out, x)


@Plan("x")
def _roll(op: str, x: Spec, shift: Any, axis: Any) -> Call:
    fields = {"item_bytes": x.item_bytes(), "shift": _scalars.integer("shift", shift)}
    return Call("roll", fields | around_axis(x.shape, x.axis(axis)), x.shape, x.dtype)


def roll(x: Any, shift: int, axis: int, *, out: Any = None) -> Array:
    """A copy with one axis rotated: a shift of 1 turns 1 2 3 into 3 1 2."""
    return run(_roll, "roll", (shift, axis), out, x)


@Plan("*arrays")
def _concat(op: str, *specs_and_axis: Any) -> Call:
    *specs, axis = specs_and_axis
    if not specs:
        raise FuelValueError("got 0 arrays, expected at least 1")
    first, axis = specs[0], specs[0].axis(axis)
    first.item_bytes()
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for spec in specs:
        spec.expect_dtype_of(first)
        spec.expect_rank(len(first.shape))
        spec.expect_shape((*before, spec.shape[axis], *after))
    return Call(
        "concat", {"outer": math.prod(before)}, (*before, sum(spec.shape[axis] for spec in specs), *after), first.dtype
    )


def concat(arrays: Any, axis: int = 0, *, out: Any = None) -> Array:
    """Joins a list of arrays of one dtype along an existing axis."""
    if not isinstance(arrays, list | tuple):
        raise FuelTypeError(f"concat: arrays is a {type(arrays).__name__}, expected a list of arrays")
    return run(_concat, "concat", (axis,), out, *arrays)


@Plan("x")
def _triangular(op: str, x: Spec, diagonal: Any) -> Call:
    x.expect_rank(2, or_more=True)
    fields = {
        "item_bytes": x.item_bytes(),
        "batch": math.prod(x.shape[:-2]),
        "rows": x.shape[-2],
        "columns": x.shape[-1],
    }
    fields |= {"diagonal": _scalars.integer("diagonal", diagonal), "keep_upper": op == "triu"}
    return Call("triangular", fields, x.shape, x.dtype)


def triu(x: Any, diagonal: int = 0, *, out: Any = None) -> Array:
    """Keeps element (i, j) of the last two axes where j - i >= diagonal, and zeroes the rest."""
    return run(_triangular, "triu", (diagonal,), out, x)


def tril(x: Any, diagonal: int = 0, *, out: Any = None) -> Array:
    """Keeps element (i, j) of the last two axes where j - i <= diagonal, and zeroes the rest."""
    return run(_triangular, "tril", (diagonal,), out, x)
