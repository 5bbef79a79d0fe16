"""Kernels that move elements without interpreting them."""

import math
from functools import partial
from typing import Annotated

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import Fields, Shape, dense_strides, ranked
from fuelcpu._kernel_list.entry import Operands, Pairs, Size, Sizes, kernel, keys
from fuelcpu._layout import Layout, as_layout

MOVABLE = (*FLOATS, "u8", "u32")
INDEXABLE = (*MOVABLE, "i16", "i32", "i64")

ItemBytes = Annotated[int, _scalars.item_bytes, "int"]


mover = partial(kernel, name="{op}_cpu", moves_bytes=True, max_ulp=0)


@mover(
    "contiguize",
    "contiguize",
    "input out",
    keys("T T", INDEXABLE),
    implied=lambda key, layouts: {"layout": layouts[0]},
    allocates=lambda layout, dtype_size: math.prod(layout.shape) * dtype_size,
)
def _contiguize(call: Operands, layout: Annotated[Layout, as_layout, "Layout"], dtype_size: ItemBytes) -> Fields:
    return {
        "item_bytes": dtype_size,
        "stride_bytes": [stride * dtype_size for stride in layout.strides],
        "offset_bytes": layout.offset * dtype_size,
        **ranked(layout.shape),
    }


def _box(dest_shape: Shape, ranges: tuple[Shape, ...], dtype_size: int) -> Fields:
    for axis, (start, end) in enumerate(_scalars.sequence("ranges", ranges, len(dest_shape))):
        if start > end:
            raise FuelValueError(f"ranges[{axis}] starts at {start}, expected at most its end, {end}")
    return {
        "item_bytes": dtype_size,
        "stride_bytes": dense_strides(dest_shape, dtype_size),
        "start": [start for start, _ in ranges],
        "extent": [end - start for start, end in ranges],
        "ring_axis": -1,
        **ranked(dest_shape),
    }


@mover("write_slice", "write_slice", "source dest", keys("T T", MOVABLE))
def _write_slice(call: Operands, dest_shape: Sizes, ranges: Pairs, dtype_size: ItemBytes) -> Fields:
    return _box(dest_shape, ranges, dtype_size)


@mover("index_select", "index_select", "source indices out", keys("T u32 T", INDEXABLE))
def _index_select(
    call: Operands, outer_count: Size, source_dim_size: Size, n_indices: Size, inner_count: Size, dtype_size: ItemBytes
) -> Fields:
    sizes = {"outer": outer_count, "length": source_dim_size, "indices": n_indices, "inner": inner_count}
    return {"item_bytes": dtype_size, "index_dtype": "u32", **sizes}


@mover("index_select", "index_select", "source indices out", (), name="index_select_f32")
def _index_select_f32(
    call: Operands, outer_count: Size, source_dim_size: Size, n_indices: Size, inner_count: Size
) -> Fields:
    return _index_select(call, outer_count, source_dim_size, n_indices, inner_count, 4)
