"""Convolution and pooling."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

from fuelcpu._core import routines, scalars
from fuelcpu._core.conv_geometry import conv_fields, in_default_order, pair, parse_layout, pool_fields, window
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape, activation_name
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, run
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec, propagates
from fuelcpu.ops._types import Operand, Out, Padding, Pair, Sizes

_op = family("convolution", costly=True)


Filters: TypeAlias = Annotated[Operand | PackedWeight, "weight"]

_IMAGES = "b:batch=4 c:channels=64 yx:side=28"
_SAME = f"{_IMAGES} o=c uv=3"


def _image_fields(first: Spec, second: Spec) -> Fields:
    first.expect_rank(4)
    second.expect_rank(4)
    second.expect_dtype_of(first)
    return {"dtype": first.tag()}


def _conv(x: Spec, bias: Spec | None, fields: Fields, winograd: Any) -> Call:
    if bias:
        bias.expect_dtype_of(x)
        bias.expect_shape(fields["out_shape"][1:2])
    shape = tuple(fields["out_shape"][axis] for axis in fields["out_order"])
    return Call(routines.CONV, fields | {"winograd": scalars.flag("winograd", winograd)}, shape, x.dtype)


def _plain_filters(weight: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return weight
    if len(weight.shape) != 4:
        raise FuelTypeError(f"weight is {weight!r}, expected one of 4 axes")
    return weight._parts[0]


def _conv2d_fields(x: Spec, weight: Spec, *options: Any) -> Fields:
    *sliding, groups, activation, layout = options
    fields, orders, slide = _image_fields(x, weight), parse_layout(layout), window(*sliding)
    x_shape, w_shape = in_default_order(x.shape, orders.x_order), in_default_order(weight.shape, orders.w_order)
    out_shape = (x_shape[0], w_shape[0], *slide.outputs(x_shape[2:], w_shape[2:]))
    fields |= conv_fields((x_shape, w_shape, out_shape), slide, groups, layout)
    return fields | {"activation": activation_name(activation)}


@Planner("x weight bias? transformed? panels?")
def _conv2d(x: Spec, weight: Spec, bias: Spec | None, _transformed: Any, _panels: Any, *options: Any) -> Call:
    *rest, winograd, no_specials, rounding = options
    return _conv(
        x, bias, _conv2d_fields(x, weight, *rest) | {"no_specials": no_specials, "rounding": rounding}, winograd
    )


@_op(
    Sample(_SAME, "3x3", keys="conv2d winograd_filters", packs=True, padding=1),
    Sample(f"{_IMAGES} o=4*c uv=1", "1x1", packs=True),
    Sample(_SAME, "depthwise", axes="bcyx c1uv:@", packs=True, padding=1, groups=lambda new, n: n.c),
    axes="bcyx ocuv:@",
)
def conv2d(
    x: Operand,
    weight: Filters,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str | None = None,
    *,
    winograd: bool = True,
    out: Out = None,
) -> Array:
    """Convolves x `[n, c_in, h, w]` with `weight` `[c_out, c_in / groups, kh, kw]`, which may be packed.

    The kernel is not flipped, as in PyTorch. `stride`, `padding` and `dilation` are each one integer or (height,
    width). `layout` gives the axis order of x, the weight and the result, such as "b01f_01io_b01f" for NHWC.
    `winograd=False` makes 3x3 kernels use the direct sum, never Winograd's method.
    """
    usual = layout is None or (isinstance(layout, str) and "_oi01_" in layout)
    panels, transformed, *_ = *(weight._parts[1:] if usual and isinstance(weight, PackedWeight) else ()), None, None
    found = (weight._coding.no_specials, weight._coding.rounding) if isinstance(weight, PackedWeight) else (False, 0)
    options = (stride, padding, dilation, groups, activation, layout, winograd, *found)
    return run(_conv2d, options, out, x, _plain_filters(weight), bias, transformed, panels)


@Planner("x weight bias? -? panels?")
def _conv1d(x: Spec, weight: Spec, bias: Spec | None, _: None, _panels: Any, *options: Any) -> Call:
    stride, padding, dilation, groups, activation = options
    x.expect_rank(3)
    weight.expect_rank(3)
    sliding = (
        (1, scalars.integer("stride", stride)),
        (0, pair("padding", padding, 0)),
        (1, scalars.integer("dilation", dilation)),
    )
    if x.shape[2] < (least := window(*sliding).extents((1, weight.shape[2]))[1]):
        raise FuelValueError(f"x has length {x.shape[2]}, expected at least {least} to fit the kernel")
    x, weight = (z._replace(shape=(*z.shape[:2], 1, z.shape[2])) for z in (x, weight))
    fields = _conv2d_fields(x, weight, *sliding, groups, activation, None)
    flat = _conv(x, bias, fields, False)
    return Call(routines.CONV, flat.fields, fields["out_shape"][:2] + fields["out_shape"][3:], x.dtype)


@_op(Sample("b=1 co:channels=384 n:samples=3000 v=3", packs=True, stride=2, padding=1), axes="bcn ocv:@", key="conv2d")
def conv1d(
    x: Operand,
    weight: Filters,
    bias: Operand | None = None,
    stride: int = 1,
    padding: Pair = 0,
    dilation: int = 1,
    groups: int = 1,
    activation: str | None = None,
    *,
    out: Out = None,
) -> Array:
    """Convolves x `[n, c_in, length]` with `weight` `[c_out, c_in / groups, taps]`, which may be packed.

    The kernel is not flipped, as in PyTorch. `padding` is one integer, or (before, after).
    """
    filters: Any = weight
    panels = None
    if isinstance(weight, PackedWeight):
        if len(weight.shape) != 3 or weight.format:
            raise FuelTypeError(f"weight is {weight!r}, expected one of 3 axes that is not quantised")
        filters, panels, *_ = [*weight._filters(), None]
    return run(_conv1d, (stride, padding, dilation, groups, activation), out, x, filters, bias, None, panels)


@Planner("x weight bias? -? -?")
def _transposed(x: Spec, weight: Spec, bias: Spec | None, _: None, __: None, *options: Any) -> Call:
    *sliding, groups, output_padding, winograd, activation = options
    fields, slide = _image_fields(x, weight), window(*sliding)
    size = slide.transposed_outputs(x.shape[2:], weight.shape[2:], output_padding)
    out_shape = (x.shape[0], weight.shape[1] * scalars.integer("groups", groups, 1), *size)
    fields |= conv_fields((x.shape, weight.shape, out_shape), slide, groups)
    return _conv(x, bias, fields | {"transposed": True, "activation": activation_name(activation)}, winograd)


@_op(Sample(f"{_IMAGES} o=32 uv=4", stride=2, padding=1), axes="bcyx couv")
def conv_transpose2d(
    x: Operand,
    weight: Filters,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair | Padding = 0,
    output_padding: Pair | Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    winograd: bool = True,
    out: Out = None,
) -> Array:
    """The transpose of `conv2d`, for `weight` `[c_in, c_out / groups, kh, kw]`.

    `output_padding` extends the bottom and right edges, by less than the stride or the dilation.
    """
    options = (stride, padding, dilation, groups, output_padding, winograd, activation)
    return run(_transposed, options, out, x, _plain_filters(weight), bias, None, None)


@Planner("x weight bias? -? -?")
def _transposed1d(x: Spec, weight: Spec, bias: Spec | None, _: None, __: None, *options: Any) -> Call:
    stride, padding, dilation, groups, output_padding, activation = options
    x.expect_rank(3)
    weight.expect_rank(3)
    x, weight = (z._replace(shape=(*z.shape[:2], 1, z.shape[2])) for z in (x, weight))
    sliding = (1, stride), (0, pair("padding", padding, 0)), (1, dilation)
    flat = _transposed.plan(x, weight, bias, None, None, *sliding, groups, (0, output_padding), False, activation)
    return Call(routines.CONV, flat.fields, flat.fields["out_shape"][:2] + flat.fields["out_shape"][3:], x.dtype)


@_op(Sample("b=1 c:channels=128 n:samples=1000 o=64 v=8", stride=4, padding=2), axes="bcn cov", key="conv_transpose2d")
def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: int = 1,
    padding: Pair = 0,
    output_padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    out: Out = None,
) -> Array:
    """The transpose of `conv1d`, for `weight` `[c_in, c_out / groups, taps]`. `output_padding` extends the end."""
    options = (stride, padding, dilation, groups, output_padding, activation)
    return run(_transposed1d, options, out, x, weight, bias, None, None)


def _shape(name: str, value: Any) -> Shape:
    return scalars.sizes(name, scalars.sequence(name, value, 4))


@Planner("grad weight -? -? -?")
def _backward_input(grad: Spec, weight: Spec, _bias: None, _: None, __: None, input_shape: Any, *options: Any) -> Call:
    *sliding, groups, winograd = options
    fields, slide, shape = _image_fields(grad, weight), window(*sliding), _shape("input_shape", input_shape)
    grad.expect_shape((shape[0], weight.shape[0], *slide.outputs(shape[2:], weight.shape[2:])))
    fields |= conv_fields((grad.shape, weight.shape, shape), slide, groups)
    return _conv(grad, None, fields | {"transposed": True}, winograd)


@_op(
    Sample(_SAME, axes="boyx ocuv", input_shape=lambda new, n: (n.b, n.c, n.y, n.x), padding=1),
    axes="",
    key="conv_transpose2d",
)
def conv2d_backward_input(
    grad: Operand,
    weight: Filters,
    input_shape: Sizes,
    stride: Pair = 1,
    padding: Pair | Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    winograd: bool = True,
    out: Out = None,
) -> Array:
    """The gradient of `conv2d` for its x."""
    options = (input_shape, stride, padding, dilation, groups, winograd)
    return run(_backward_input, options, out, grad, _plain_filters(weight), None, None, None)


@Planner("x grad")
def _backward_weight(x: Spec, grad: Spec, weight_shape: Any, groups: Any, *sliding: Any) -> Call:
    fields, slide, shape = _image_fields(x, grad), window(*sliding), _shape("weight_shape", weight_shape)
    grad.expect_shape((x.shape[0], shape[0], *slide.outputs(x.shape[2:], shape[2:])))
    return Call(
        routines.CONV_WEIGHT_GRADIENT, fields | conv_fields((x.shape, shape, grad.shape), slide, groups), shape, x.dtype
    )


@_op(Sample(_SAME, axes="bcyx boyx", weight_shape=lambda new, n: (n.o, n.c, 3, 3), padding=1), axes="")
def conv2d_backward_weight(
    x: Operand,
    grad: Operand,
    weight_shape: Sizes,
    stride: Pair = 1,
    padding: Pair | Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    out: Out = None,
) -> Array:
    """The gradient of `conv2d` for its weight, summed over the batch."""
    options = (weight_shape, groups, stride, padding, dilation)
    return run(_backward_weight, options, out, x, grad)


@Planner("x")
def _max_pool(x: Spec, nan: Any, channels_last: Any, *options: Any) -> Call:
    x.expect_rank(4)
    fields: Fields = {"dtype": x.tag(), "propagate_nan": propagates(nan)}
    if scalars.flag("channels_last", channels_last):
        images, height, width, channels = x.shape
        fields |= {"channels": channels, **pool_fields((images, channels, height, width), *options)}
        return Call(routines.MAX_POOL, fields, (images, *fields["pooled"], channels), x.dtype)
    fields |= pool_fields(x.shape, *options)
    return Call(routines.MAX_POOL, fields, x.shape[:2] + fields["pooled"], x.dtype)


@_op(Sample(_IMAGES, kernel=3, stride=2, padding=1), axes="bcyx", exact=True, costly=False)
def max_pool2d(
    x: Operand,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    nan: str = "skip",
    channels_last: bool = False,
    out: Out = None,
) -> Array:
    """The maximum of each window of x `[n, c, h, w]`. The stride defaults to the kernel's size.

    NaN is skipped, unless `nan="propagate"`, and a window with no number gives -inf. With `channels_last`, x and the
    result are `[n, h, w, c]`.
    """
    return run(_max_pool, (nan, channels_last, kernel, stride, padding), out, x)


@Planner("x grad")
def _max_pool_backward(x: Spec, grad: Spec, *options: Any) -> Call:
    fields: Fields = {"propagate_nan": False, **_image_fields(x, grad), **pool_fields(x.shape, *options)}
    grad.expect_shape(x.shape[:2] + fields["pooled"])
    return Call(routines.MAX_POOL_BACKWARD, fields, x.shape, x.dtype)


@_op(Sample(f"{_IMAGES} uv=y//2", axes="bcyx bcuv", kernel=2), axes="", costly=False)
def max_pool2d_backward(
    x: Operand, grad: Operand, kernel: Pair, stride: Pair | None = None, padding: Pair = 0, *, out: Out = None
) -> Array:
    """The gradient of `max_pool2d`. Each window's gradient goes to its first maximum, in row-major order."""
    return run(_max_pool_backward, (kernel, stride, padding), out, x, grad)
