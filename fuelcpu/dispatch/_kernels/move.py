"""Indexing, movement, masks and padding."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import FLOATS
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape, dense_strides, flipped, indexed_along, padded, padded_shape, ranked
from fuelcpu._core.layout import Layout, as_layout
from fuelcpu.dispatch._kernels.entry import Bytes, Flag, ItemBytes, Operands, Pairs, Signed, Size, Sizes, kernel, keys

MOVABLE = (*FLOATS, "u8", "u32")
INDEXABLE = (*MOVABLE, "i16", "i32", "i64")

mover = partial(kernel, name="{op}_cpu", max_ulp=0)


@mover(
    "contiguize",
    routines.CONTIGUIZE,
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


def _expect_bytes(name: str, buffer: memoryview, expected: int) -> None:
    """Checks the length of a buffer for which the general routine would accept other lengths too."""
    if len(buffer) != expected:
        raise FuelValueError(f"{name} holds {len(buffer)} bytes, expected {expected}")


def _slice_fields(dest_shape: Shape, ranges: tuple[Shape, ...], dtype_size: int) -> Fields:
    for axis, (start, end) in enumerate(scalars.sequence("ranges", ranges, len(dest_shape))):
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


@mover("write_slice", routines.WRITE_SLICE, "source dest", keys("T T", MOVABLE))
def _write_slice(call: Operands, dest_shape: Sizes, ranges: Pairs, dtype_size: ItemBytes) -> Fields:
    return _slice_fields(dest_shape, ranges, dtype_size)


@mover(
    "write_slice_rotating",
    routines.WRITE_SLICE,
    "source position_bytes dest",
    keys("T T", MOVABLE),
    slots="source dest",
)
def _write_slice_rotating(
    call: Operands, dest_shape: Sizes, axis: Size, modulus: Size, ranges: Pairs, dtype_size: ItemBytes
) -> Fields:
    position, fields = call.buffers["position_bytes"], _slice_fields(dest_shape, ranges, dtype_size)
    if len(position) < 4:
        raise FuelValueError(f"position_bytes holds {len(position)} bytes, expected at least 4")
    fields["start"][scalars.integer("axis", axis, 0, len(dest_shape) - 1)] = int.from_bytes(position[:4], sys.byteorder)
    return fields | {"ring_axis": axis, "modulus": modulus}


@mover("write_rows", routines.WRITE_ROWS, "source indices dest", keys("T u32 T", INDEXABLE), name=None)
def _write_rows(call: Operands, dest_rows: Size, n_indices: Size, inner_count: Size, dtype_size: ItemBytes) -> Fields:
    return {"row_bytes": inner_count * dtype_size, "index_dtype": "u32", "length": dest_rows, "indices": n_indices}


def _also_as_f32(routine: routines.Routine, buffers: str, pattern: str) -> Callable[[Callable[..., Fields]], None]:
    """Registers `<op>_cpu`, and also `<op>_f32`, which fixes the last parameter, `dtype_size`, at 4."""

    op = routine.name

    def add(preset: Callable[..., Fields]) -> None:
        mover(op, routine, buffers, keys(pattern, INDEXABLE))(preset)
        mover(op, routine, buffers, (), name="{op}_f32")(partial(preset, dtype_size=4))

    return add


@_also_as_f32(routines.INDEX_SELECT, "source indices out", "T u32 T")
def _index_select(
    call: Operands, outer_count: Size, source_dim_size: Size, n_indices: Size, inner_count: Size, dtype_size: ItemBytes
) -> Fields:
    sizes = {"outer": outer_count, "length": source_dim_size, "indices": n_indices, "inner": inner_count}
    return {"item_bytes": dtype_size, "index_dtype": "u32", **sizes}


@_also_as_f32(routines.GATHER, "source indices out", "T u32 T")
def _gather(call: Operands, source_shape: Sizes, output_shape: Sizes, dim: Size, dtype_size: ItemBytes) -> Fields:
    scalars.integer("dim", dim, 0, len(source_shape) - 1)
    return {"item_bytes": dtype_size, "index_dtype": "u32", **indexed_along("out", output_shape, source_shape, dim)}


@_also_as_f32(routines.CONCAT, "*inputs out", "T T")
def _concat(
    call: Operands, outer_count: Size, input_dim_sizes: Sizes, inner_count: Size, dtype_size: ItemBytes
) -> Fields:
    inputs = call.buffers["inputs"]
    for at, size in enumerate(scalars.sequence("input_dim_sizes", input_dim_sizes, len(inputs))):
        _expect_bytes(f"inputs[{at}]", inputs[at], outer_count * size * inner_count * dtype_size)
    return {"outer": outer_count}


@kernel("index_add", routines.INDEX_ADD, "base indices src out", keys("T u32 T T"))
def _index_add(call: Operands, outer_count: Size, base_dim_size: Size, n_indices: Size, inner_count: Size) -> Fields:
    sizes = {"outer": outer_count, "length": base_dim_size, "indices": n_indices, "inner": inner_count}
    return {"dtype": call.dtype, "index_dtype": "u32", "per_element": False, **sizes}


@kernel("scatter_add", routines.INDEX_ADD, "base indices src out", keys("T u32 T T"))
def _scatter_add(call: Operands, base_shape: Sizes, src_shape: Sizes, dim: Size) -> Fields:
    scalars.integer("dim", dim, 0, len(base_shape) - 1)
    return {
        "dtype": call.dtype,
        "index_dtype": "u32",
        "per_element": True,
        **indexed_along("src", src_shape, base_shape, dim),
    }


@mover("flip", routines.CONTIGUIZE, "input out", keys("T T", MOVABLE))
def _flip(call: Operands, outer: Size, dim_size: Size, inner: Size, dtype_size: ItemBytes) -> Fields:
    _expect_bytes("input", call.buffers["input"], outer * dim_size * inner * dtype_size)
    return flipped(outer, dim_size, inner, dtype_size)


@mover("roll", routines.ROLL, "input out", keys("T T", MOVABLE))
def _roll(call: Operands, outer: Size, dim_size: Size, inner: Size, shift: Signed, dtype_size: ItemBytes) -> Fields:
    return {"item_bytes": dtype_size, "outer": outer, "length": dim_size, "inner": inner, "shift": shift}


@mover(
    "triu", routines.TRIANGULAR, "input out", keys("T T", MOVABLE), name=None, implied=lambda *_: {"keep_upper": True}
)
@mover(
    "tril", routines.TRIANGULAR, "input out", keys("T T", MOVABLE), name=None, implied=lambda *_: {"keep_upper": False}
)
@mover("triangular", routines.TRIANGULAR, "input out", ())
def _triangular(
    call: Operands, batch_count: Size, rows: Size, cols: Size, diagonal: Signed, keep_upper: Flag, dtype_size: ItemBytes
) -> Fields:
    sizes = {"batch": batch_count, "rows": rows, "columns": cols}
    return {"item_bytes": dtype_size, "diagonal": diagonal, "keep_upper": keep_upper, **sizes}


@mover("masked_fill", routines.SELECT, "input mask out", keys("T u8 T", MOVABLE), slots="mask fill_bytes input out")
def _masked_fill(call: Operands, fill_bytes: Bytes, dtype_size: ItemBytes) -> Fields:
    count = call.elements("input", dtype_size)
    return {"item_bytes": dtype_size, "fill_bytes": fill_bytes, "broadcast": [0, 1, 0], **ranked([count])}


def _padding(in_shape: Shape, out_shape: Shape, padding: tuple[Shape, ...], mode: int) -> Fields:
    if out_shape != (expected := padded_shape(in_shape, padding)):
        raise FuelValueError(f"out_shape is {out_shape}, expected {expected}")
    return padded(in_shape, padding, mode)


@mover("pad", routines.PAD, "input out", keys("T T", MOVABLE), name=None)
def _pad(
    call: Operands,
    in_shape: Sizes,
    out_shape: Sizes,
    padding: Pairs,
    dtype_size: ItemBytes,
    mode_tag: Size,
    *,
    fill_bytes: Bytes = b"",
) -> Fields:
    return {"item_bytes": dtype_size, "fill_bytes": fill_bytes, **_padding(in_shape, out_shape, padding, mode_tag)}


@mover("pad_const", routines.PAD, "input out", ())
def _pad_const(
    call: Operands, in_shape: Sizes, out_shape: Sizes, padding: Pairs, dtype_size: ItemBytes, fill_bytes: Bytes
) -> Fields:
    return _pad(call, in_shape, out_shape, padding, dtype_size, 0, fill_bytes=fill_bytes)


mover("pad_reflect", routines.PAD, "input out", ())(partial(_pad, mode_tag=1))
mover("pad_replicate", routines.PAD, "input out", ())(partial(_pad, mode_tag=2))


@kernel("pad_backward", routines.PAD_BACKWARD, "grad_out grad_in", keys("T T"))
def _pad_backward(call: Operands, in_shape: Sizes, out_shape: Sizes, padding: Pairs, mode_tag: Size) -> Fields:
    return {"dtype": call.dtype, **_padding(in_shape, out_shape, padding, mode_tag)}
