"""AWS Neuron's two experimental `conv2d_pbp` kernels, with their layouts, guards and order of summation.

They are reached only by name. `ops.conv2d` takes the same layouts, and is faster.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fuelcpu._core import routines, scalars
from fuelcpu._core.conv_geometry import (
    PARTITIONS,
    PBP_DTYPES,
    PBP_LAYOUTS,
    pair,
    partition_rows,
    pbp_fields,
    replication_factor,
)
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.geometry import Shape
from fuelcpu._core.pickled_names import publish
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Call, Planner, as_operand, destination, run
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out

__all__ = [
    "PartitionTile",
    "TilePlan",
    "conv2d_pbp_0f1b_0i1o_01fb_experimental_1",
    "conv2d_pbp_fb01_io01_01bf_kernel_experimental_1",
    "replication_factor",
    "tile_plan",
]

_MOST_COLUMNS = 512


class PartitionTile(NamedTuple):
    """The part of the filter that one matrix product sums over.

    Row h of channel c lies in partition h * len(channels) + c.
    """

    channels: range
    filter_rows: range
    filter_column: int


class TilePlan(NamedTuple):
    """How a convolution is split into tiles for 128 partitions. `h_rep` is the `replication_factor`."""

    h_rep: int
    partition_tiles: list[PartitionTile]
    """The tiles of the sum, in the order that their f32 results are added."""
    filter_tiles: list[range]
    column_tiles: list[range]
    """Ranges of output pixels, counted over the whole batch."""


def _cut(total: int, size: int) -> list[range]:
    return [range(first, min(first + size, total)) for first in range(0, total, size)]


def tile_plan(batch: int, c_in: int, c_out: int, out_size: Any, filter_size: Any, rhs_dilation: Any = None) -> TilePlan:
    """Splits a convolution into matrix products of at most 128 partitions, 128 filters and 512 columns."""
    with error_prefix("tile_plan"):
        batch, c_in, c_out = map(scalars.size, ("batch", "c_in", "c_out"), (batch, c_in, c_out))
        (height, width), (rows, columns) = pair("out_size", out_size), pair("filter_size", filter_size)
        h_rep, tile_rows = partition_rows(rows, c_in, pair("rhs_dilation", rhs_dilation or 1)[0])
    tiles = [
        PartitionTile(channels, some, column)
        for channels in _cut(c_in, PARTITIONS)
        for some in _cut(rows, tile_rows)
        for column in range(columns)
    ]
    return TilePlan(h_rep, tiles, _cut(c_out, PARTITIONS), _cut(batch * height * width, _MOST_COLUMNS))


@Planner("img filter -? -? -?")
def _pbp(img: Spec, filter: Spec, _bias: None, _: None, __: None, layout: str, out_shape: Shape, *options: Any) -> Call:
    filter.expect_dtype_of(img)
    fields = pbp_fields(layout, (img.shape, filter.shape, out_shape), *options)
    return Call(routines.CONV, {"dtype": img.tag(PBP_DTYPES), **fields}, out_shape, img.dtype)


def _check_keywords(op: str, shapes: Sequence[Shape], rhs_dilation: Any, given: dict[str, Any]) -> None:
    """Checks that each keyword that Neuron defines asks only for what the kernel does anyway."""
    if pair("lhs_dilation", given.get("lhs_dilation", 1)) != (1, 1):
        if rhs_dilation is not None and pair("rhs_dilation", rhs_dilation) != (1, 1):
            raise FuelValueError("rhs_dilation is not supported when lhs_dilation is enabled")
        raise FuelValueError(f"lhs_dilation is {given['lhs_dilation']}, expected None or (1, 1)")
    for name in ("groups", "feature_group_count", "batch_group_count"):
        scalars.one_of(name, given.get(name, 1), [1])
    for name, expected in (("srcs_shapes", shapes[:2]), ("dsts_shapes", shapes[2:])):
        if name in given and scalars.nested_sizes(name, given[name]) != tuple(expected):
            raise FuelValueError(f"{name} is {given[name]}, expected the operands' own, {list(expected)}")
    for name in ("in_perm", "kern_perm", "out_perm"):
        if name in given:
            raise FuelValueError(f"{name} is {given[name]}, expected None: the layouts are fixed as {PBP_LAYOUTS[op]}")


def _convolve(img: Operand, filter: Operand, layout: str, options: tuple[Any, ...], *, out: Out) -> Any:
    return run(_pbp, (layout, *options), out, img, filter, None, None, None)


_OPS = {name: OpDef(_convolve, "convolution", name=name).public() for name in PBP_LAYOUTS}


def _checked(op: str, img: Any, filter: Any, out: Any, options: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with error_prefix(op):
        shapes = as_operand("img", img).shape, as_operand("filter", filter).shape, destination("out", out).shape
        _check_keywords(op, shapes, options[2], {name: value for name, value in keywords.items() if value is not None})
    return _OPS[op](img, filter, PBP_LAYOUTS[op], (shapes[2], *options), out=out)


def conv2d_pbp_0f1b_0i1o_01fb_experimental_1(
    img: Any,
    filter: Any,
    out: Any,
    padding: Any,
    stride: Any = (1, 1),
    rhs_dilation: Any = None,
    groups: Any = None,
    **keywords: Any,
) -> Any:
    """Convolves `img` with `filter` into `out`, and returns `out`.

    `img` is (H, C_in, W, N), `filter` is (H_f, C_in, W_f, C_out), and `out` is (H_out, W_out, C_out, N). `padding` is
    (pH, pW) or [[top, bottom], [left, right]].
    """
    op = "conv2d_pbp_0f1b_0i1o_01fb_experimental_1"
    return _checked(op, img, filter, out, (padding, stride, rhs_dilation), keywords | {"groups": groups})


def conv2d_pbp_fb01_io01_01bf_kernel_experimental_1(
    img: Any,
    filter: Any,
    out: Any,
    padding: Any,
    stride: Any = (1, 1),
    rhs_dilation: Any = None,
    groups: Any = None,
    **keywords: Any,
) -> Any:
    """Convolves `img` with `filter` into `out`, and returns `out`.

    `img` is (C_in, N, H, W), `filter` is (C_in, C_out, H_f, W_f), and `out` is (H_out, W_out, N, C_out). `padding` is
    (pH, pW) or [[top, bottom], [left, right]].
    """
    op = "conv2d_pbp_fb01_io01_01bf_kernel_experimental_1"
    return _checked(op, img, filter, out, (padding, stride, rhs_dilation), keywords | {"groups": groups})


publish(__name__, __all__)
