"""The shapes and layouts of convolutions. `ops`, `pbp` and the kernel list share this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape
from fuelcpu._core.native import lib

DEFAULT_LAYOUT = "bf01_oi01_bf01"
PARTITIONS: int = lib.FC_PARTITIONS

PBP_DTYPES = ("f32", "bf16", "f16")
PBP_LAYOUTS = {
    "conv2d_pbp_0f1b_0i1o_01fb_experimental_1": "0f1b_0i1o_01fb",
    "conv2d_pbp_fb01_io01_01bf_kernel_experimental_1": "fb01_io01_01bf",
}


class Orders(NamedTuple):
    """The axis order of each operand, outermost first. Axes are numbered as in the default layout."""

    x_order: Shape
    w_order: Shape
    out_order: Shape


def parse_layout(layout: Any) -> Orders:
    usual = DEFAULT_LAYOUT.split("_")
    codes = usual if layout is None else layout.split("_") if isinstance(layout, str) else []
    if list(map(sorted, codes)) != list(map(sorted, usual)):
        raise FuelValueError(
            f"layout is {layout!r}, expected {DEFAULT_LAYOUT!r} with each group's letters in any order"
        )
    return Orders(*(tuple(map(letters.index, code)) for letters, code in zip(usual, codes, strict=True)))


def in_default_order(shape: Sequence[int], order: Shape) -> Shape:
    return tuple(shape[order.index(axis)] for axis in range(4))


def pair(name: str, value: Any, low: int = 1) -> Shape:
    """Checks an option that is one integer for both axes, or (height, width), and returns it as a pair."""
    both = [value] * 2 if hasattr(value, "__index__") and not getattr(value, "ndim", 0) else value
    return tuple(scalars.integer(name, item, low) for item in scalars.sequence(name, both, 2))


class Window(NamedTuple):
    """How a kernel slides over an image. Each field is (height, width), and `before` and `after` are padding."""

    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape

    def extents(self, kernel: Sequence[int]) -> Shape:
        """Returns the size of the dilated kernel minus the total padding, for each axis."""
        rows = zip(kernel, self.dilation, self.before, self.after, strict=True)
        return tuple((scalars.integer("the kernel's size", k, 1) - 1) * d + 1 - b - a for k, d, b, a in rows)

    def outputs(self, size: Sequence[int], kernel: Sequence[int]) -> Shape:
        counts = tuple((n - e) // s + 1 for n, e, s in zip(size, self.extents(kernel), self.stride, strict=True))
        if any(count < 1 for count in counts):
            raise FuelValueError(
                f"the image is {tuple(size)}, expected at least {self.extents(kernel)} to fit the kernel"
            )
        return counts

    def transposed_outputs(self, size: Sequence[int], kernel: Sequence[int], output_padding: Any) -> Shape:
        extra, limits = pair("output_padding", output_padding, 0), tuple(map(max, self.stride, self.dilation))
        if extra[0] >= limits[0] or extra[1] >= limits[1]:
            raise FuelValueError(f"output_padding is {extra}, expected less than {limits}: the stride or the dilation")
        counts = tuple(
            (n - 1) * s + e + x for n, s, e, x in zip(size, self.stride, self.extents(kernel), extra, strict=True)
        )
        if any(count < 0 for count in counts):
            raise FuelValueError(f"the padding leaves an output of {counts}, expected no negative size")
        return counts


def window(stride: Any, padding: Any, dilation: Any = 1) -> Window:
    """Checks the options and builds a `Window`. `padding` may also be ((top, bottom), (left, right))."""
    nested = isinstance(padding, list | tuple) and any(isinstance(item, list | tuple) for item in padding)
    sides = [
        pair("padding", item, 0) for item in (scalars.sequence("padding", padding, 2) if nested else [padding] * 2)
    ]
    before, after = zip(*sides, strict=True) if nested else sides
    return Window(pair("stride", stride), before, after, pair("dilation", dilation))


def conv_fields(shapes: Sequence[Shape], sliding: Window, groups: Any, layout: Any = None) -> Fields:
    """Builds a convolution's parameters. `shapes` are those of x, the weight and the output, in the default order."""
    names = ("x_shape", "w_shape", "out_shape")
    fields: Fields = {name: scalars.sequence(name, shape, 4) for name, shape in zip(names, shapes, strict=True)}
    return (
        fields | sliding._asdict() | parse_layout(layout)._asdict() | {"groups": scalars.integer("groups", groups, 1)}
    )


def pool_fields(shape: Shape, kernel: Any, stride: Any, padding: Any) -> Fields:
    kernel, padding = pair("kernel", kernel), pair("padding", padding, 0)
    sliding = window(kernel if stride is None else stride, padding)
    sizes = {"planes": shape[0] * shape[1], "size": shape[2:], "pooled": sliding.outputs(shape[2:], kernel)}
    return {**sizes, "kernel": kernel, "stride": sliding.stride, "padding": padding}


def replication_factor(h_dilated: int, c_in: int, dilation: int = 1) -> int:
    """Returns how many rows of the dilated filter share a partition tile.

    It is the largest multiple of `dilation`, up to `h_dilated`, whose product with `c_in` is at most 128, or else 1.
    """
    given = {"h_dilated": h_dilated, "c_in": c_in, "dilation": dilation}
    height, channels, step = (scalars.integer(name, value, 1) for name, value in given.items())
    return min(height, PARTITIONS // channels) // step * step or 1


def partition_rows(filter_height: int, c_in: int, dilation: int) -> tuple[int, int]:
    """Returns the replication factor, and the number of rows of the undilated filter that it covers."""
    factor = replication_factor((filter_height - 1) * dilation + 1, max(c_in, 1), dilation)
    return factor, max(factor // dilation, 1)


def pbp_fields(layout: str, shapes: Sequence[Shape], padding: Any, stride: Any, dilation: Any) -> Fields:
    """Checks a pbp kernel's arguments and builds its parameters. `shapes` are in the axis order of `layout`.

    The checks keep the order and the wording of AWS Neuron's, which its users know.
    """
    x, w, out = (
        in_default_order(scalars.sequence(f"the shape of {name}", shape, 4), order)
        for name, shape, order in zip(("img", "filter", "out"), shapes, parse_layout(layout), strict=True)
    )
    for guard, found, expected in [
        ("c_in_assert != C_in", w[1], x[1]),
        ("c_out_assert != C_out", out[1], w[0]),
        ("batch_assert != N_batch", out[0], x[0]),
        ("stride != (1, 1)", pair("stride", 1 if stride is None else stride, -(2**63)), (1, 1)),
    ]:
        if found != expected:
            raise FuelValueError(f"{guard}: got {found}, expected {expected}")
    try:
        sliding = window(1, padding)
    except FuelValueError as error:
        raise FuelValueError(f"Only supports positive paddings: {error}") from None
    sliding = sliding._replace(dilation=pair("rhs_dilation", 1 if dilation is None else dilation))
    for name, found, size, extent in zip(("H_out", "W_out"), out[2:], x[2:], sliding.extents(w[2:]), strict=True):
        if found != size - extent + 1:
            raise FuelValueError(f"{name} is {found}, expected {size - extent + 1}")
    if w[2] > PARTITIONS:
        raise FuelValueError(f"H_filter > 128: got {w[2]}")
    return conv_fields((x, w, out), sliding, 1, layout) | {
        "tile_rows": partition_rows(w[2], w[1], sliding.dilation[0])[1]
    }
