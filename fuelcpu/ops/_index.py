"""Ops that read or write by index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.geometry import indexed_along
from fuelcpu.ops._elementwise import cast, eq
from fuelcpu.ops._fill import masked_fill, pad
from fuelcpu.ops._move import select_along
from fuelcpu.ops._packed import PackedWeight, Weight
from fuelcpu.ops._quantize import decoded
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, destination, run
from fuelcpu.ops._samples import MATRIX, WEIGHT, Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Destination, Indices, Operand, Out

_op = family("movement", moves=True)


def _quantized_rows(w: PackedWeight | QuantizedWeight, indices: Any, axis: Any, out: Any) -> Array:
    indices = as_operand("indices", indices)
    scalars.one_of("axis, for a quantised weight,", axis, (0, -2))
    rows = (
        w._coded_rows(indices) if isinstance(w, PackedWeight) else [index_select(x, indices) for x in w._typed_parts()]
    )
    coding = w._coding._replace(shape=(indices.size, w.shape[1]), packed=False)
    return decoded(coding, rows, (*indices.shape, w.shape[1]), out)


@_op(
    Sample(MATRIX, axes="mn m:m"),
    *(
        Sample(WEIGHT, format or "packed", axes="nk:@ m:n", keys=key, weight=format, packs=True)
        for format, key in [
            (None, "packed_rows"),
            ("q4_k", "packed_block_rows"),
            ("nf4", "panel_rows"),
            ("int8", "int8_rows"),
        ]
    ),
    axes="kn m:k",
)
def index_select(x: Weight, indices: Indices, axis: int = 0, *, out: Out = None) -> Array:
    """Takes the slices of x at `indices` along `axis`, as `np.take` does. A negative index is an error.

    x may be a packed or quantised weight, so a tied embedding table need be stored only once. Its rows are then
    returned in f32, or in f64 if that is its type.
    """
    if isinstance(x, (PackedWeight, QuantizedWeight)):
        Spec("x", x.shape, np.dtype(bool)).expect_rank(2)
    if isinstance(x, (PackedWeight, QuantizedWeight)) and x.format:
        return _quantized_rows(x, indices, axis, out)
    if isinstance(x, PackedWeight):
        scalars.one_of("axis, for a packed weight,", axis, (0, -2))
        return x._dense_rows(indices, out)
    return select_along(x, indices, axis, out)


@Planner("x indices")
def _gather(x: Spec, indices: Spec, axis: Any) -> Call:
    fields = indexed_along("indices", indices.shape, x.shape, x.axis(axis))
    return Call(
        routines.GATHER,
        {"item_bytes": x.item_bytes(), "index_dtype": indices.index_tag(), **fields},
        indices.shape,
        x.dtype,
    )


@_op(Sample(MATRIX, axes="mn mn:n", axis=1), axes="")
def gather(x: Operand, indices: Indices, axis: int, *, out: Out = None) -> Array:
    """Takes an element of x along `axis` for each index, as `np.take_along_axis` does.

    x and `indices` must have the same size on all other axes.
    """
    return run(_gather, (axis,), out, x, indices)


@Planner("base indices src")
def _index_add(base: Spec, indices: Spec, src: Spec, axis: Any, per_element: bool) -> Call:
    axis = base.axis(axis)
    src.expect_dtype_of(base)
    fields = {
        "dtype": base.tag(),
        "index_dtype": indices.index_tag(),
        **indexed_along("src", src.shape, base.shape, axis),
    }
    indices.expect_shape(src.shape if per_element else (src.shape[axis],))
    return Call(routines.INDEX_ADD, {**fields, "per_element": per_element}, base.shape, base.dtype)


@_op(Sample(MATRIX, axes="mn m:m mn", axis=0), axes="", moves=False)
def index_add(base: Operand, indices: Indices, src: Operand, axis: int, *, out: Out = None) -> Array:
    """Returns base with slice j of src added to slice indices[j] along `axis`. Repeated indices add up, in order."""
    return run(_index_add, (axis, False), out, base, indices, src)


@_op(Sample(MATRIX, axes="mn mn:n mn", axis=1), axes="", moves=False)
def scatter_add(base: Operand, indices: Indices, src: Operand, axis: int, *, out: Out = None) -> Array:
    """Returns base with each element of src added at the position along `axis` that its index gives.

    `indices` has the shape of src. Repeated indices add up, in order.
    """
    return run(_index_add, (axis, True), out, base, indices, src)


_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "max", "min": "min", "amax": "max", "amin": "min"}


@Planner("base indices src")
def _scatter_reduce(base: Spec, indices: Spec, src: Spec, axis: Any, reduce: Any, include_self: Any) -> Call:
    fields = _index_add.plan(base, indices, src, axis, len(indices.shape) != 1).fields
    fields = fields | {"reduction": _REDUCTIONS[scalars.one_of("reduce", reduce, _REDUCTIONS)]}
    fields["skips_base"] = not scalars.flag("include_self", include_self)
    return Call(routines.SCATTER_REDUCE, fields, base.shape, base.dtype)


@_op(Sample(MATRIX, axes="mn m:m mn", axis=0, reduce="max"), axes="", moves=False)
def scatter_reduce(
    base: Operand, indices: Indices, src: Operand, axis: int, reduce: str, include_self: bool = True, *, out: Out = None
) -> Array:
    """Like `scatter_add`, but combines elements by `reduce`: "sum", "mean", "max" or "min".

    One-dimensional `indices` select whole slices, as in `index_add`. NaN propagates, as in PyTorch. With
    `include_self=False`, the values of base are kept only where no index points.
    """
    return run(_scatter_reduce, (axis, reduce, include_self), out, base, indices, src)


@Planner("source indices dest")
def _write_rows(source: Spec, indices: Spec, dest: Spec) -> Call:
    dest.expect_rank(1, or_more=True)
    source.expect_dtype_of(dest)
    source.expect_shape(indices.shape + dest.shape[1:])
    fields = {"index_dtype": indices.index_tag(), "length": dest.shape[0], "indices": indices.size}
    return Call(
        routines.WRITE_ROWS, {**fields, "row_bytes": math.prod(dest.shape[1:]) * dest.item_bytes()}, None, dest.dtype
    )


@_op(Sample(f"{MATRIX} k=2*m", axes="kn mn m:!k"), axes="")
def write_rows(dest: Destination, source: Operand, indices: Indices) -> Any:
    """Sets dest[indices[j]] = source[j] in place, and returns `dest`. If an index repeats, the last write wins."""
    run(_write_rows, (), None, source, indices, destination("dest", dest))
    return dest


@_op(
    Sample("m:tokens=2048 n:width=768 k:vocab=30522", axes="mn m:k", rows=lambda new, n: n.k),
    axes="",
    moves=False,
    key="index_add",
)
def embedding_backward(
    grad: Operand, indices: Indices, rows: int, padding_index: int | None = None, *, out: Out = None
) -> Array:
    """The gradient of an embedding table with `rows` rows, given `grad` for the rows looked up at `indices`.

    Row `padding_index` gets a gradient of zero.
    """
    grad, indices, rows = as_operand("grad", grad), as_operand("indices", indices), scalars.size("rows", rows)
    spec = Spec("grad", grad.shape, grad.dtype)
    spec.expect_shape((*indices.shape, width := spec.rows()["width"]))
    grad, indices = grad.reshape(indices.size, width), indices.reshape(indices.size)
    if padding_index is not None:
        padding = scalars.integer("padding_index", padding_index, 0, rows - 1)
        grad = masked_fill(grad, eq(cast(indices, "i64"), padding)[:, None], 0)
    zeros = pad(grad[:0], ((0, rows), (0, 0)))
    return index_add(zeros, indices, grad, 0, out=zeros if out is None else out)
