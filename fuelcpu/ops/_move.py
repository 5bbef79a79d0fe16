"""Ops that move elements of any size without interpreting them."""

from __future__ import annotations

import math
from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape, around_axis, flipped, ranked
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, contiguous_copy, destination, run
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Destination, Operand, Operands, Out, Position, Positions

_op = family("movement", moves=True)


@_op(Sample(MATRIX, arrange=lambda x: [x.T]))
def contiguize(x: Operand, *, out: Out = None) -> Array:
    """Returns a C-contiguous copy of x, whatever its strides."""
    return contiguous_copy(as_operand("x", x), out)


@Planner("x indices")
def _index_select(x: Spec, indices: Spec, axis: Any) -> Call:
    axis = x.axis(axis)
    fields = {
        "item_bytes": x.item_bytes(),
        "index_dtype": indices.index_tag(),
        "indices": indices.size,
        **around_axis(x.shape, axis),
    }
    return Call(routines.INDEX_SELECT, fields, x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)


def select_along(x: Any, indices: Any, axis: Any, out: Any = None) -> Array:
    return run(_index_select, (axis,), out, x, indices)


def _slice_fields(source: Spec, dest: Spec, strides: Shape) -> Fields:
    dest.expect_rank(1, or_more=True)
    source.expect_rank(len(dest.shape))
    source.expect_dtype_of(dest)
    return {"item_bytes": dest.item_bytes(), "stride_bytes": strides, "extent": source.shape, **ranked(dest.shape)}


@Planner("source dest")
def _write_slice(source: Spec, dest: Spec, strides: Shape, start: Any) -> Call:
    start = [
        scalars.position(f"start[{at}]", x) for at, x in enumerate(scalars.sequence("start", start, len(dest.shape)))
    ]
    return Call(
        routines.WRITE_SLICE,
        {**_slice_fields(source, dest, strides), "start": start, "ring_axis": -1},
        None,
        dest.dtype,
        strided=0b1,
    )


@_op(Sample(f"{MATRIX} k=2*m", axes="kn mn", start=(1, 0)), axes="")
def write_slice(dest: Destination, source: Operand, start: Positions) -> Any:
    """Copies `source` into `dest` in place, starting at `start`, which has an index for each axis. Returns `dest`."""
    view = destination("dest", dest)
    run(_write_slice, (view.strides, start), None, source, view)
    return dest


@Planner("source dest")
def _write_ring(source: Spec, dest: Spec, strides: Shape, position: Any, axis: Any, modulus: Any) -> Call:
    fields, axis = _slice_fields(source, dest, strides), dest.axis(axis)
    source.expect_shape((*dest.shape[:axis], source.shape[axis], *dest.shape[axis + 1 :]))
    fields["start"] = [0] * axis + [scalars.position("position", position)]
    fields["modulus"] = dest.shape[axis] if modulus is None else scalars.size("modulus", modulus)
    return Call(routines.WRITE_SLICE, {**fields, "ring_axis": axis}, None, dest.dtype, strided=0b1)


@_op(Sample(f"{MATRIX} k=2*m", axes="kn mn", position=lambda new, n: 3 * n.m // 2), axes="")
def write_slice_rotating(
    dest: Destination, source: Operand, position: Position, axis: int = 0, modulus: int | None = None
) -> Any:
    """Writes slice r of `source` to slice (position + r) % modulus of `dest` along `axis`. Returns `dest`.

    `modulus` defaults to the axis's length.
    """
    view = destination("dest", dest)
    run(_write_ring, (view.strides, position, axis, modulus), None, source, view)
    return dest


@Planner("x")
def _flip(x: Spec, axis: Any) -> Call:
    return Call(
        routines.CONTIGUIZE, flipped(**around_axis(x.shape, x.axis(axis)), item=x.item_bytes()), x.shape, x.dtype
    )


@_op(Sample(MATRIX, axis=1))
def flip(x: Operand, axis: int, *, out: Out = None) -> Array:
    """A copy with one axis reversed."""
    return run(_flip, (axis,), out, x)


@Planner("x")
def _roll(x: Spec, shift: Any, axis: Any) -> Call:
    fields = {"item_bytes": x.item_bytes(), "shift": scalars.integer("shift", shift)}
    return Call(routines.ROLL, fields | around_axis(x.shape, x.axis(axis)), x.shape, x.dtype)


@_op(Sample(MATRIX, shift=100, axis=1))
def roll(x: Operand, shift: int, axis: int, *, out: Out = None) -> Array:
    """A copy with one axis rotated: a shift of 1 turns 1 2 3 into 3 1 2."""
    return run(_roll, (shift, axis), out, x)


@Planner("*arrays")
def _concat(*specs_and_axis: Any) -> Call:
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
        routines.CONCAT,
        {"outer": math.prod(before)},
        (*before, sum(spec.shape[axis] for spec in specs), *after),
        first.dtype,
    )


@_op(Sample(MATRIX, axes="mn mn", arrange=lambda *parts: [list(parts)], axis=1), axes="")
def concat(arrays: Operands, axis: int = 0, *, out: Out = None) -> Array:
    """Joins a list of arrays of one dtype along an existing axis."""
    if not isinstance(arrays, list | tuple):
        raise FuelTypeError(f"arrays is a {type(arrays).__name__}, expected a list of arrays")
    return run(_concat, (axis,), out, *arrays)


@Planner("x")
def _triangular(x: Spec, diagonal: Any, keep_upper: bool) -> Call:
    x.expect_rank(2, or_more=True)
    fields = {
        "item_bytes": x.item_bytes(),
        "batch": math.prod(x.shape[:-2]),
        "rows": x.shape[-2],
        "columns": x.shape[-1],
    }
    fields |= {"diagonal": scalars.integer("diagonal", diagonal), "keep_upper": keep_upper}
    return Call(routines.TRIANGULAR, fields, x.shape, x.dtype)


@_op(Sample(MATRIX, keys="triu triangular"), axes="mn")
def triu(x: Operand, diagonal: int = 0, *, out: Out = None) -> Array:
    """Keeps element (i, j) of the last two axes where j - i >= diagonal, and zeroes the rest."""
    return run(_triangular, (diagonal, True), out, x)


@_op(axes="mn")
def tril(x: Operand, diagonal: int = 0, *, out: Out = None) -> Array:
    """Keeps element (i, j) of the last two axes where j - i <= diagonal, and zeroes the rest."""
    return run(_triangular, (diagonal, False), out, x)
