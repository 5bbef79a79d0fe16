"""Convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.conv_geometry import PBP_DTYPES, PBP_LAYOUTS, conv_fields, pbp_fields, pool_fields, window
from fuelcpu._core.dtypes import FLOATS, working_type
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape
from fuelcpu.dispatch._kernels.entry import Activation, Flag, Operands, Size, Sizes, kernel, keys

# This annotation checks nothing: the geometry helpers check these parameters.
Geometry = Annotated[Any, lambda name, value: value, "Sequence[int]"]


def _flops(shapes: Sequence[Shape], params: Mapping[str, Any], pixels: str = "out_shape") -> int:
    return 2 * int(math.prod(params[pixels]) * math.prod(params["w_shape"][1:]))


_conv = partial(kernel, flops=_flops)
_WITH_BIAS: dict[str, Any] = {"buffers": "x weight bias? out", "keys": keys("T T T T") + keys("T T T")}


@_conv("conv2d", routines.CONV, **_WITH_BIAS)
def _conv2d(
    call: Operands,
    x_shape: Sizes,
    w_shape: Sizes,
    out_shape: Sizes,
    stride: Geometry,
    padding: Geometry,
    dilation: Geometry,
    groups: Size,
    *,
    activation: Activation = None,
    layout: Geometry = None,
    winograd: Flag = True,
) -> Fields:
    fields = conv_fields((x_shape, w_shape, out_shape), window(stride, padding, dilation), groups, layout)
    return fields | {"dtype": call.dtype, "activation": activation or "identity", "winograd": winograd}


@_conv("conv_transpose2d", routines.CONV, **_WITH_BIAS, flops=partial(_flops, pixels="x_shape"))
def _transposed(
    call: Operands,
    x_shape: Sizes,
    w_shape: Sizes,
    out_shape: Sizes,
    stride: Geometry,
    padding: Geometry,
    dilation: Geometry,
    groups: Size,
    *,
    output_padding: Geometry = None,
    winograd: Flag = True,
) -> Fields:
    fields = _conv2d(call, x_shape, w_shape, out_shape, stride, padding, dilation, groups, winograd=winograd)
    if output_padding is not None:
        size = window(stride, padding, dilation).transposed_outputs(x_shape[2:], w_shape[2:], output_padding)
        if size != out_shape[2:]:
            raise FuelValueError(f"out_shape is {out_shape}, expected {out_shape[:2] + size} for that output_padding")
    return fields | {"transposed": True}


_conv("conv2d_backward_weight", routines.CONV_WEIGHT_GRADIENT, "x grad out", keys("T T T"), name=None)(_conv2d)


@kernel(
    "winograd_filters", routines.WINOGRAD_FILTERS, "weight out", tuple((t, working_type(t)) for t in FLOATS), name=None
)
def _winograd_filters(call: Operands, out_channels: Size, in_channels: Size) -> Fields:
    return {"dtype": call.dtypes[0], "outputs": out_channels, "inputs": in_channels}


def _register_pbp(op: str, layout: str) -> None:
    taps = layout.split("_")[1].index("o")

    @_conv(
        op,
        routines.CONV,
        "img filter out",
        keys("T T T", PBP_DTYPES),
        name=None,
        implied=lambda key, layouts: {"shapes": [layout.shape for layout in layouts]},
        flops=lambda shapes, params: 2 * math.prod(shapes[2] + shapes[1][:taps] + shapes[1][taps + 1 :]),
    )
    def preset(
        call: Operands, shapes: Geometry, padding: Geometry, stride: Geometry = None, rhs_dilation: Geometry = None
    ) -> Fields:
        return {"dtype": call.dtype, **pbp_fields(layout, shapes, padding, stride, rhs_dilation)}


for _op, _layout in PBP_LAYOUTS.items():
    _register_pbp(_op, _layout)


@kernel("max_pool2d", routines.MAX_POOL, "x out", keys("T T"), name=None, max_ulp=0)
@kernel("max_pool2d_backward", routines.MAX_POOL_BACKWARD, "x grad out", keys("T T T"), name=None)
def _max_pool(
    call: Operands, x_shape: Sizes, kernel: Geometry, stride: Geometry = None, padding: Geometry = 0
) -> Fields:
    fields = pool_fields(scalars.sequence("x_shape", x_shape, 4), kernel, stride, padding)
    return {"dtype": call.dtype, "propagate_nan": False, **fields}
