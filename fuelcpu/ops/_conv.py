"""Convolution and pooling."""

from typing import Any

from fuelcpu import _scalars
from fuelcpu._conv_geometry import conv_fields, in_default_order, parse_layout, pool_fields, window
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelTypeError
from fuelcpu._geometry import Fields, Shape, activation_name
from fuelcpu.ops._packed import PackedWeight
from fuelcpu.ops._runner import Call, Plan, run
from fuelcpu.ops._spec import Spec


def _images(first: Spec, second: Spec) -> Fields:
    first.expect_rank(4)
    second.expect_rank(4)
    second.expect_dtype_of(first)
    return {"dtype": first.tag()}


def _conv(x: Spec, bias: Spec | None, fields: Fields, winograd: Any) -> Call:
    if bias:
        bias.expect_dtype_of(x)
        bias.expect_shape(fields["out_shape"][1:2])
    shape = tuple(fields["out_shape"][axis] for axis in fields["out_order"])
    return Call("conv", fields | {"winograd": _scalars.flag("winograd", winograd)}, shape, x.dtype)


def _unpacked(op: str, weight: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return weight
    if len(weight.shape) != 4:
        raise FuelTypeError(f"{op}: weight is {weight!r}, expected one of 4 axes")
    return weight._data


@Plan("x weight bias? transformed?")
def _conv2d(op: str, x: Spec, weight: Spec, bias: Spec | None, transformed: Spec | None, *options: Any) -> Call:
    *sliding, groups, activation, layout, winograd = options
    fields, orders, slide = _images(x, weight), parse_layout(layout), window(*sliding)
    x_shape, w_shape = in_default_order(x.shape, orders.x_order), in_default_order(weight.shape, orders.w_order)
    out_shape = (x_shape[0], w_shape[0], *slide.outputs(x_shape[2:], w_shape[2:]))
    fields |= conv_fields((x_shape, w_shape, out_shape), slide, groups, layout)
    return _conv(x, bias, fields | {"activation": activation_name(activation)}, winograd)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str | None = None,
    *,
    winograd: bool = True,
    out: Any = None,
) -> Array:
    """Convolves x `[n, c_in, h, w]` with `weight` `[c_out, c_in / groups, kh, kw]`, packed or not, with no flip.

    `stride`, `padding` and `dilation` are one integer or (height, width). `layout` orders the axes of x, the weight
    and the result, as "b01f_01io_b01f" does for NHWC. `winograd=False` keeps 3x3 kernels to the plain sum.
    """
    usual = layout is None or (isinstance(layout, str) and "_oi01_" in layout)
    transformed = weight._transformed if usual and isinstance(weight, PackedWeight) else None
    options = (stride, padding, dilation, groups, activation, layout, winograd)
    return run(_conv2d, "conv2d", options, out, x, _unpacked("conv2d", weight), bias, transformed)


@Plan("x weight bias? -?")
def _transposed(op: str, x: Spec, weight: Spec, bias: Spec | None, _: None, *options: Any) -> Call:
    *sliding, groups, output_padding, winograd = options
    fields, slide = _images(x, weight), window(*sliding)
    size = slide.transposed_outputs(x.shape[2:], weight.shape[2:], output_padding)
    out_shape = (x.shape[0], weight.shape[1] * _scalars.integer("groups", groups, 1), *size)
    fields |= conv_fields((x.shape, weight.shape, out_shape), slide, groups)
    return _conv(x, bias, fields | {"transposed": True}, winograd)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    winograd: bool = True,
    out: Any = None,
) -> Array:
    """The transpose of `conv2d`, for `weight` `[c_in, c_out / groups, kh, kw]`.

    `output_padding` extends the bottom and right edges, by less than the stride or the dilation.
    """
    options = (stride, padding, dilation, groups, output_padding, winograd)
    return run(_transposed, "conv_transpose2d", options, out, x, _unpacked("conv_transpose2d", weight), bias, None)


def _shape(name: str, value: Any) -> Shape:
    return _scalars.sizes(name, _scalars.sequence(name, value, 4))


@Plan("grad weight -? -?")
def _backward_input(op: str, grad: Spec, weight: Spec, _bias: None, _: None, input_shape: Any, *options: Any) -> Call:
    *sliding, groups, winograd = options
    fields, slide, shape = _images(grad, weight), window(*sliding), _shape("input_shape", input_shape)
    grad.expect_shape((shape[0], weight.shape[0], *slide.outputs(shape[2:], weight.shape[2:])))
    fields |= conv_fields((grad.shape, weight.shape, shape), slide, groups)
    return _conv(grad, None, fields | {"transposed": True}, winograd)


def conv2d_backward_input(
    grad: Any,
    weight: Any,
    input_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    winograd: bool = True,
    out: Any = None,
) -> Array:
    """The gradient of `conv2d` for its x."""
    op, options = "conv2d_backward_input", (input_shape, stride, padding, dilation, groups, winograd)
    return run(_backward_input, op, options, out, grad, _unpacked(op, weight), None, None)


@Plan("x grad")
def _backward_weight(op: str, x: Spec, grad: Spec, weight_shape: Any, groups: Any, *sliding: Any) -> Call:
    fields, slide, shape = _images(x, grad), window(*sliding), _shape("weight_shape", weight_shape)
    grad.expect_shape((x.shape[0], shape[0], *slide.outputs(x.shape[2:], shape[2:])))
    return Call(
        "conv_weight_gradient", fields | conv_fields((x.shape, shape, grad.shape), slide, groups), shape, x.dtype
    )


def conv2d_backward_weight(
    x: Any,
    grad: Any,
    weight_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Array:
    """The gradient of `conv2d` for its weight, summed over the batch."""
    options = (weight_shape, groups, stride, padding, dilation)
    return run(_backward_weight, "conv2d_backward_weight", options, out, x, grad)


@Plan("x")
def _max_pool(op: str, x: Spec, *options: Any) -> Call:
    x.expect_rank(4)
    fields = {"dtype": x.tag(), **pool_fields(x.shape, *options)}
    return Call("max_pool", fields, x.shape[:2] + fields["pooled"], x.dtype)


def max_pool2d(x: Any, kernel: Any, stride: Any = None, padding: Any = 0, *, out: Any = None) -> Array:
    """The largest number in each window of x `[n, c, h, w]`, or -inf. The stride defaults to the kernel."""
    return run(_max_pool, "max_pool2d", (kernel, stride, padding), out, x)


@Plan("x grad")
def _max_pool_backward(op: str, x: Spec, grad: Spec, *options: Any) -> Call:
    fields = _images(x, grad) | pool_fields(x.shape, *options)
    grad.expect_shape(x.shape[:2] + fields["pooled"])
    return Call("max_pool_backward", fields, x.shape, x.dtype)


def max_pool2d_backward(
    x: Any, grad: Any, kernel: Any, stride: Any = None, padding: Any = 0, *, out: Any = None
) -> Array:
    """The gradient of `max_pool2d`. A window's goes to its first maximum, in row-major order."""
    return run(_max_pool_backward, "max_pool2d_backward", (kernel, stride, padding), out, x, grad)
