"""Convolution and pooling, one tap (one position in the kernel) at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, wide
from fuelcpu.reference._elementwise import activated


def _pair(value: Any) -> Array:
    return np.broadcast_to(value, 2)


def _sides(padding: Any) -> Array:
    """Returns the padding as a 2x2 array, indexed by the axis and then by before or after."""
    return np.array([_pair(side) for side in (padding if np.iterable(padding) else [padding] * 2)])


def _span_less_padding(kernel: Any, padding: Any, dilation: Any) -> Array:
    return np.asarray((_pair(kernel) - 1) * dilation + 1 - _sides(padding).sum(1))


def _tap_slices(
    size: Any, count: Any, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> Iterator[tuple[Any, ...]]:
    """Yields three indices for each tap, in row-major order: its own, the outputs it adds to, the pixels it reads."""
    for tap in np.ndindex(*_pair(kernel)):
        windows, pixels = [], []
        for n, m, s, start in zip(
            size, count, _pair(stride), _pair(tap) * dilation - _sides(padding)[:, 0], strict=True
        ):
            first = max(-(start // s), 0)
            length = max(min(-((start - n) // s), m) - first, 0)
            windows.append(slice(first, first + length))
            pixels.append(slice(start + first * s, start + (first + length) * s, s))
        yield (..., *tap), (..., *windows), (..., *pixels)


def _grouped(x: Array, axis: int, groups: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _mix_channels(matrices: Array, images: Array) -> Array:
    """Multiplies matrices of `[groups, out, in]` by images of `[n, groups, in, h, w]`."""
    flat = images.reshape(*images.shape[:3], images.shape[3] * images.shape[4])
    # On strided operands, older NumPy sums serially in place of calling BLAS, and errs several times as much.
    mixed = np.ascontiguousarray(matrices) @ np.ascontiguousarray(flat)
    return np.asarray(mixed).reshape(len(images), *matrices.shape[:2], *images.shape[3:])


@op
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
) -> Any:
    x_code, w_code, out_code = (layout or "bf01_oi01_bf01").split("_")
    x, weight = wide(x).transpose([*map(x_code.index, "bf01")]), wide(weight).transpose([*map(w_code.index, "oi01")])
    count = (x.shape[2:] - _span_less_padding(weight.shape[2:], padding, dilation)) // stride + 1
    y = np.zeros((len(x), len(weight), *count))
    for tap, windows, pixels in _tap_slices(x.shape[2:], count, weight.shape[2:], stride, padding, dilation):
        _grouped(y, 1, groups)[windows] += _mix_channels(
            _grouped(weight, 0, groups)[tap], _grouped(x, 1, groups)[pixels]
        )
    y = activated(y if bias is None else y + wide(bias)[:, None, None], activation)
    return y.transpose([*map("bf01".index, out_code)])


@op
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
) -> Any:
    grad, weight, x = _grouped(wide(grad), 1, groups), _grouped(wide(weight), 0, groups), np.zeros(input_shape)
    for tap, windows, pixels in _tap_slices(x.shape[2:], grad.shape[3:], weight.shape[3:], stride, padding, dilation):
        _grouped(x, 1, groups)[pixels] += _mix_channels(weight[tap].mT, grad[windows])
    return x


@op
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
    activation: str | None = None,
    winograd: bool = True,
) -> Any:
    x, weight = wide(x), wide(weight)
    size = (_pair(x.shape[2:]) - 1) * stride + _span_less_padding(weight.shape[2:], padding, dilation) + output_padding
    y = conv2d_backward_input(x, weight, (len(x), weight.shape[1] * groups, *size), stride, padding, dilation, groups)
    return activated(y if bias is None else y + wide(bias)[:, None, None], activation)


@op
def conv2d_backward_weight(
    x: Any, grad: Any, weight_shape: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    x, grad, weight = _grouped(wide(x), 1, groups), _grouped(wide(grad), 1, groups), np.zeros(weight_shape)
    for tap, windows, pixels in _tap_slices(x.shape[3:], grad.shape[3:], weight.shape[2:], stride, padding, dilation):
        left, right = (z.reshape(*z.shape[:3], z.shape[3] * z.shape[4]) for z in (grad[windows], x[pixels]))
        _grouped(weight, 0, groups)[tap] = (left @ right.mT).sum(0)
    return weight


@op
def max_pool2d(
    x: Any, kernel: Any, stride: Any = None, padding: Any = 0, *, nan: str = "skip", channels_last: bool = False
) -> Any:
    if channels_last:
        return np.moveaxis(max_pool2d(np.moveaxis(wide(x), -1, 1), kernel, stride, padding, nan=nan), 1, -1)
    x, stride = wide(x), kernel if stride is None else stride
    y = np.full((*x.shape[:2], *((x.shape[2:] - _span_less_padding(kernel, padding, 1)) // stride + 1)), -np.inf)
    for _, windows, pixels in _tap_slices(x.shape[2:], y.shape[2:], kernel, stride, padding, 1):
        y[windows] = (np.maximum if nan == "propagate" else np.fmax)(y[windows], x[pixels])
    return y


@op
def max_pool2d_backward(x: Any, grad: Any, kernel: Any, stride: Any = None, padding: Any = 0) -> Any:
    x, grad, stride = wide(x), wide(grad), kernel if stride is None else stride
    unclaimed, result = max_pool2d(x, kernel, stride, padding), np.zeros_like(x)
    for _, windows, pixels in _tap_slices(x.shape[2:], grad.shape[2:], kernel, stride, padding, 1):
        claims = x[pixels] == unclaimed[windows]
        result[pixels] += np.where(claims, grad[windows], 0)
        unclaimed[windows][claims] = np.nan
    return result


@op
def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int = 1,
    padding: Any = 0,
    dilation: int = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Any:
    margins = ((0, 0), tuple(np.broadcast_to(padding, 2).tolist()))
    return conv2d(
        wide(x)[:, :, None], wide(weight)[:, :, None], bias, (1, stride), margins, (1, dilation), groups, activation
    )[:, :, 0]


@op
def conv_transpose1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int = 1,
    padding: Any = 0,
    output_padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Any:
    margins = ((0, 0), tuple(np.broadcast_to(padding, 2).tolist()))
    sliding = (1, stride), margins, (0, output_padding), (1, dilation)
    planes = wide(x)[:, :, None], wide(weight)[:, :, None]
    return conv_transpose2d(*planes, bias, *sliding, groups, activation=activation)[:, :, 0]
