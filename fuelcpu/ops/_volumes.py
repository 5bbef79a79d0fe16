"""Convolution and pooling of volumes `[n, c, depth, h, w]`, on the kernels for images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu.ops._conv import conv2d, max_pool2d
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._fill import pad
from fuelcpu.ops._move import contiguize
from fuelcpu.ops._registry import family
from fuelcpu.ops._resample import avg_pool2d
from fuelcpu.ops._runner import as_operand
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out, Pair

_op = family("convolution", axes="")

_VOLUMES = "b=1 c:channels=32 z:depth=8 yx:side=28"


def _triple(name: str, value: Any, least: int) -> Shape:
    given = scalars.sequence(name, value, 3) if np.ndim(value) else [value] * 3
    return tuple(scalars.integer(name, item, least) for item in given)


def _volumes(name: str, x: Any) -> Any:
    x = as_operand(name, x)
    Spec(name, x.shape, x.dtype).expect_rank(5)
    return x


def _slices_as_channels(x: Any, taps: int, stride: int, dilation: int) -> Any:
    """Returns a view `[n, windows, c, taps, h, w]` of the depth slices under each position of the kernel."""
    (n, channels, depth, *sides), (image, channel, step, *rest) = x.shape, x.strides
    if depth < (extent := (taps - 1) * dilation + 1):
        raise FuelValueError(f"x has depth {depth} with its padding, expected at least {extent} to fit the kernel")
    shape = (n, (depth - extent) // stride + 1, channels, taps, *sides)
    strides = (image, step * stride, channel, step * dilation, *rest)
    if isinstance(x, np.ndarray):
        return np.lib.stride_tricks.as_strided(x.view(f"u{x.itemsize}"), shape, strides).view(x.dtype)
    return x.viewed(shape, strides)


@_op(Sample(f"{_VOLUMES} o=c tuv=3", axes="bczyx octuv", padding=1), key="conv2d", costly=True)
def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    *,
    winograd: bool = True,
    out: Out = None,
) -> Array:
    """Convolves x `[n, c_in, depth, h, w]` with `weight` `[c_out, c_in / groups, kd, kh, kw]`.

    The kernel is not flipped, as in PyTorch. `stride`, `padding` and `dilation` are each one integer or three.
    """
    x, weight = _volumes("x", x), _volumes("weight", weight)
    steps, margins, gaps = (
        _triple("stride", stride, 1),
        _triple("padding", padding, 0),
        _triple("dilation", dilation, 1),
    )
    if x.shape[1] != (channels := weight.shape[1] * scalars.integer("groups", groups, 1)):
        raise FuelValueError(f"x has {x.shape[1]} channels, expected {channels} for a weight of shape {weight.shape}")
    padded = pad(x, [(0, 0), (0, 0), (margins[0],) * 2, (0, 0), (0, 0)]) if margins[0] else x
    slices = _slices_as_channels(padded, scalars.integer("the kernel's depth", weight.shape[2], 1), steps[0], gaps[0])
    n, depth, _, taps, *sides = slices.shape
    images = contiguize(slices).reshape(n * depth, channels * taps, *sides)
    filters = weight.reshape(weight.shape[0], weight.shape[1] * taps, *weight.shape[3:])
    y = conv2d(images, filters, bias, steps[1:], margins[1:], gaps[1:], groups, activation, winograd=winograd)
    return contiguize(y.reshape(n, depth, *y.shape[1:]).swapaxes(1, 2), out=out)


def _pooled(pool: Callable[..., Array], x: Any, kernel: Any, stride: Any, padding: Any) -> Array:
    """Pools a volume in two 2-D passes: each depth slice, and then along the depth, with slices as an image's rows."""
    taps, margins = _triple("kernel", kernel, 1), _triple("padding", padding, 0)
    steps, (n, channels, depth, *sides) = taps if stride is None else _triple("stride", stride, 1), x.shape
    slices = pool(x.reshape(n, channels * depth, *sides), taps[1:], steps[1:], margins[1:])
    rows = slices.reshape(n, channels, depth, slices.shape[2] * slices.shape[3])
    y = pool(rows, (taps[0], 1), (steps[0], 1), (margins[0], 0))
    return y.reshape(*y.shape[:3], *slices.shape[2:])


_pooling = partial(Sample, _VOLUMES, axes="bczyx", kernel=3, stride=2, padding=1)


@_op(_pooling(), key="max_pool2d", exact=True)
def max_pool3d(
    x: Operand, kernel: Pair, stride: Pair | None = None, padding: Pair = 0, *, nan: str = "skip", out: Out = None
) -> Array:
    """`max_pool2d` for x `[n, c, depth, h, w]`."""
    y = _pooled(partial(max_pool2d, nan=nan), _volumes("x", x), kernel, stride, padding)
    return y if out is None else contiguize(y, out=out)


@_op(_pooling(), key="resample")
def avg_pool3d(
    x: Operand,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    count_include_pad: bool = True,
    *,
    out: Out = None,
) -> Array:
    """`avg_pool2d` for x `[n, c, depth, h, w]`."""
    x = _volumes("x", x)
    working = Spec("x", x.shape, x.dtype).working_dtype()
    wide = x if x.dtype == working else cast(x, working)
    y = _pooled(partial(avg_pool2d, count_include_pad=count_include_pad), wide, kernel, stride, padding)
    return y if out is None and wide is x else cast(y, x.dtype, out=out)
