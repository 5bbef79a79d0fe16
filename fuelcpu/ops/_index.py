"""Ops that read or write by index."""

import math
from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import working_type
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._errors import blaming
from fuelcpu._geometry import Shape, around_axis, indexed_along
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._quantize import decoded
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._runner import Call, Plan, destination, intake, run
from fuelcpu.ops._spec import Spec


@Plan("x indices")
def _index_select(op: str, x: Spec, indices: Spec, axis: Any) -> Call:
    axis = x.axis(axis)
    fields = {
        "item_bytes": x.item_bytes(),
        "index_dtype": indices.index_tag(),
        "indices": indices.size,
        **around_axis(x.shape, axis),
    }
    return Call("index_select", fields, x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)


@Plan("x indices")
def _packed_rows(op: str, panels: Spec, indices: Spec, shape: Shape, axis: Any) -> Call:
    _scalars.one_of("axis, for a packed weight,", axis, (0, -2))
    panels._replace(shape=shape).expect_rank(2)
    n, k = shape
    fields = {"dtype": panels.tag(), "index_dtype": indices.index_tag(), "n": n, "k": k, "indices": indices.size}
    return Call("packed_rows", fields, (*indices.shape, k), as_dtype(working_type(panels.tag())))


def _quantized_rows(w: PackedWeight | QuantizedWeight, indices: Any, axis: Any, out: Any) -> Array:
    indices = intake("index_select", "indices", indices)
    with blaming("index_select"):
        _scalars.one_of("axis, for a quantised weight,", axis, (0, -2))
    packed = isinstance(w, PackedWeight)
    rows = w._coded_rows("index_select", indices) if packed else [index_select(part, indices) for part in w._parts()]  # type: ignore[union-attr]
    coding = w._coding._replace(shape=(indices.size, w.shape[1]), packed=False)
    return decoded("index_select", coding, rows, (*indices.shape, w.shape[1]), out)


def index_select(x: Any, indices: Any, axis: int = 0, *, out: Any = None) -> Array:
    """The slices of x at `indices` along `axis`, as `np.take`. A negative index is an error.

    A packed or quantised weight gives its rows in f32 (f64 if that is its type), so tied embeddings are held once.
    """
    if isinstance(x, (PackedWeight, QuantizedWeight)):
        if x.format:
            return _quantized_rows(x, indices, axis, out)
        return run(_packed_rows, "index_select", (x.shape, axis), out, x._data, indices)
    return run(_index_select, "index_select", (axis,), out, x, indices)


@Plan("x indices")
def _gather(op: str, x: Spec, indices: Spec, axis: Any) -> Call:
    fields = indexed_along("indices", indices.shape, x.shape, x.axis(axis))
    return Call(
        "gather", {"item_bytes": x.item_bytes(), "index_dtype": indices.index_tag(), **fields}, indices.shape, x.dtype
    )


def gather(x: Any, indices: Any, axis: int, *, out: Any = None) -> Array:
    """An element of x along `axis` for each index, as `np.take_along_axis`. The other axes must be equal."""
    return run(_gather, "gather", (axis,), out, x, indices)


@Plan("base indices src")
def _index_add(op: str, base: Spec, indices: Spec, src: Spec, axis: Any) -> Call:
    axis, per_element = base.axis(axis), op == "scatter_add"
    src.expect_dtype_of(base)
    fields = {
        "dtype": base.tag(),
        "index_dtype": indices.index_tag(),
        **indexed_along("src", src.shape, base.shape, axis),
    }
    indices.expect_shape(src.shape if per_element else (src.shape[axis],))
    return Call("index_add", {**fields, "per_element": per_element}, base.shape, base.dtype)


def index_add(base: Any, indices: Any, src: Any, axis: int, *, out: Any = None) -> Array:
    """base, with slice j of src added to slice indices[j] along `axis`. Repeats add up, in order."""
    return run(_index_add, "index_add", (axis,), out, base, indices, src)


def scatter_add(base: Any, indices: Any, src: Any, axis: int, *, out: Any = None) -> Array:
    """base, with each element of src added where its index says along `axis`. Repeats add up, in order."""
    return run(_index_add, "scatter_add", (axis,), out, base, indices, src)


@Plan("source indices dest")
def _write_rows(op: str, source: Spec, indices: Spec, dest: Spec) -> Call:
    dest.expect_rank(1, or_more=True)
    source.expect_dtype_of(dest)
    source.expect_shape(indices.shape + dest.shape[1:])
    fields = {"index_dtype": indices.index_tag(), "length": dest.shape[0], "indices": indices.size}
    return Call("write_rows", {**fields, "row_bytes": math.prod(dest.shape[1:]) * dest.item_bytes()}, None, dest.dtype)


def write_rows(dest: Any, source: Any, indices: Any) -> Any:
    """dest[indices[j]] = source[j], where the last of any repeats wins. Returns `dest`."""
    run(_write_rows, "write_rows", (), None, source, indices, destination("write_rows", "dest", dest))
    return dest
