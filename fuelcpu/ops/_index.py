"""Ops that read or write by index."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtype_names import working_type
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._geometry import Shape, around_axis
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._runner import Call, Plan, run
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
    n, k = shape
    fields = {"dtype": panels.tag(), "index_dtype": indices.index_tag(), "n": n, "k": k, "indices": indices.size}
    return Call("packed_rows", fields, (*indices.shape, k), as_dtype(working_type(panels.tag())))


def index_select(x: Any, indices: Any, axis: int = 0, *, out: Any = None) -> Array:
    """The slices of x at `indices` along `axis`, as `np.take`. A negative index is an error.

    A `PackedWeight` gives its rows in f32 (f64 if that is its type), so tied embeddings are held once.
    """
    if isinstance(x, PackedWeight):
        return run(_packed_rows, "index_select", (x.shape, axis), out, x._panels, indices)
    return run(_index_select, "index_select", (axis,), out, x, indices)
