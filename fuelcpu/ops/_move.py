"""Ops that move elements of any size without interpreting them."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._dtypes import Array
from fuelcpu._geometry import Fields, Shape, ranked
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
    start = _scalars.sizes("start", _scalars.sequence("start", start, len(dest.shape)))
    return Call(
        "write_slice", {**_box(source, dest, strides), "start": start, "ring_axis": -1}, None, dest.dtype, strided=0b1
    )


def write_slice(dest: Any, source: Any, start: Any) -> Any:
    """Copies `source` into the box of `dest` that begins at `start`, one index for each axis. Returns `dest`."""
    view = destination("write_slice", "dest", dest)
    run(_write_slice, "write_slice", (view.strides, start), None, source, view)
    return dest
