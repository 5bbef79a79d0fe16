"""Convolution, pooling and resizing."""

import math
from functools import partial
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import X, is_float, is_value, moved, with_axis, without_axes
from fuelcpu.ops._registry import OPS
from fuelcpu.torch._aten.arrays import to
from fuelcpu.torch._aten.pointwise import ne, where
from fuelcpu.torch._aten.reductions import reduce
from fuelcpu.torch._aten.table import Site, expect, translates


def _pair(given: Any) -> Any:
    return given[0] if len(given) == 1 else tuple(given) or None


def _options_in_2d(rank: int, stride: Any, padding: Any, dilation: Any, extra: Any) -> list[Any]:
    """Returns the stride, padding, dilation and output padding in 2-D. A 1-D signal is an image of one row."""
    expect(rank in (3, 4), "it has three spatial axes")
    options = zip((stride, padding, dilation, extra), (1, 0, 1, 0), strict=True)
    return [(neutral, given[0]) if rank == 3 else _pair(given) for given, neutral in options]


def _as_image(x: Any) -> Any:
    return with_axis(x, 2) if is_value(x) and x.ndim == 3 else x


def _patch_convolution(x: X, weight: X, bias: X) -> X:
    """Runs a 3-D convolution whose windows do not overlap, as in video models' patch embeddings, as a linear layer."""
    counts = [size // taps for size, taps in zip(x.shape[2:], weight.shape[2:], strict=True)]
    steps = [step * taps for step, taps in zip(x.strides[2:], weight.shape[2:], strict=True)]
    boxes = x.viewed((x.shape[0], *counts, *weight.shape[1:]), (x.strides[0], *steps, *x.strides[1:]))
    return moved(
        ops.linear(boxes.reshape((x.shape[0], *counts, -1)), weight.reshape((weight.shape[0], -1)), bias), -1, 1
    )


@translates("convolution")
def _convolution(site: Site, x: X, weight: Any, bias: X, *options: Any) -> X:
    stride, padding, dilation, transposed, extra, groups = options
    if (
        x.ndim == 5
        and (*stride,) == weight.shape[2:]
        and {*dilation, groups} == {1}
        and not (any(padding) or transposed)
    ):
        return _patch_convolution(x, weight, bias)
    if x.ndim == 5 and not transposed:  # Inlined, so that the 2-D convolution inside it can be packed.
        return OPS["conv3d"].body(x, weight, bias, *map(_pair, (stride, padding, dilation)), groups)
    stride, padding, dilation, extra = _options_in_2d(x.ndim, stride, padding, dilation, extra)
    image, weight = _as_image(x), _as_image(weight)
    if transposed:
        y = ops.conv_transpose2d(image, weight, bias, stride, padding, extra, dilation, groups)
    else:
        y = ops.conv2d(image, weight, bias, stride, padding, dilation, groups)
    return without_axes(y, [2]) if x.ndim == 3 else y


@translates("convolution_backward")
def _convolution_backward(site: Site, grad: X, x: X, weight: X, bias_sizes: Any, *options: Any) -> list[X]:
    stride, padding, dilation, transposed, extra, groups, _ = options
    sliding = (*_options_in_2d(x.ndim, stride, padding, dilation, extra)[:3], groups)
    grads, image, filters = map(_as_image, (grad, x, weight))
    if transposed:
        of_x = ops.conv2d(grads, filters, None, *sliding)
        expect(of_x.shape == image.shape, "its output padding exceeds its stride")
        of_weight = ops.conv2d_backward_weight(grads, image, filters.shape, *sliding)
    else:
        of_x = ops.conv2d_backward_input(grads, filters, image.shape, *sliding)
        of_weight = ops.conv2d_backward_weight(image, grads, filters.shape, *sliding)
    return [of_x.reshape(x.shape), of_weight.reshape(weight.shape), reduce(ops.sum, grads, (0, 2, 3), False)]


def _batched(op: Any, x: X, *options: Any, **keywords: Any) -> X:
    """Applies a pooling op to an image that may lack a batch axis, as PyTorch allows."""
    return op(x, *options, **keywords) if x.ndim == 4 else without_axes(op(with_axis(x, 0), *options, **keywords), [0])


def _window(x: X, kernel: Any, stride: Any, padding: Any, ceil: bool) -> list[Any]:
    window = [(*given, *given)[:2] if len(given) == 1 else (*given,) for given in (kernel, stride or kernel, padding)]
    sides = zip(x.shape[-2:], *window, strict=True)
    expect(
        not (ceil and any((size + 2 * pad - taps) % step for size, taps, step, pad in sides)), "it rounds its size up"
    )
    return window


def _max_pool_input(x: X, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> tuple[X, list[Any]]:
    """Returns a max pool's input and window. With `ceil`, the input is padded for a last window that overhangs it."""
    expect(set(dilation) == {1} and is_float(x.dtype), "it is dilated, or on integers")
    window, overhang = _window(x, kernel, stride, padding, False), [(0, 0)] * (x.ndim - 2)
    for size, taps, step, pad in zip(x.shape[-2:], *window, strict=True):
        missing = -(size + 2 * pad - taps) % step
        overhang.append((0, missing if ceil and pad + missing < taps else 0))
    return ops.pad(x, overhang, value=-math.inf) if any(map(any, overhang)) else x, window


@translates("max_pool2d_with_indices")
def _max_pool(site: Site, x: X, *options: Any) -> list[X]:
    expect(1 not in site.used, "its indices are read")
    x, window = _max_pool_input(x, *options)
    return [_batched(ops.max_pool2d, x, *window, nan="propagate"), None]


@translates("fuelcpu::max_pool_backward")
def _max_pool_backward(site: Site, grad: X, x: X, *options: Any) -> X:
    padded, window = _max_pool_input(where(ne(x, x), math.inf, x), *options)
    result = _batched(ops.max_pool2d_backward, padded, _image_batch(grad), *window)
    return result[..., : x.shape[-2], : x.shape[-1]]


def _image_batch(x: X) -> X:
    return x if x.ndim == 4 else with_axis(x, 0)


@translates("avg_pool2d")
def _average_pool(site: Site, x: X, kernel: Any, stride: Any, padding: Any, ceil: bool, pads: bool, divisor: Any) -> X:
    expect(divisor is None, "it has a divisor")
    return _batched(ops.avg_pool2d, x, *_window(x, kernel, stride, padding, ceil), pads)


@translates("avg_pool2d_backward")
def _average_pool_backward(site: Site, grad: X, x: X, *options: Any) -> X:
    *window, pads, divisor = options
    expect(divisor is None, "it has a divisor")
    return _batched(ops.avg_pool2d_backward, grad, _image_batch(x).shape, *_window(x, *window), pads)


def _pool_volumes(op: Any, x: X, kernel: Any, stride: Any, padding: Any, ceil: bool, **options: Any) -> X:
    window = [(*given,) * (3 // len(given)) for given in (kernel, stride or kernel, padding)]
    sides = zip(x.shape[-3:], *window, strict=True)
    expect(
        not ceil or not any((size + 2 * pad - taps) % step for size, taps, step, pad in sides), "it rounds its size up"
    )
    return op(x, *window, **options) if x.ndim == 5 else without_axes(op(with_axis(x, 0), *window, **options), [0])


@translates("max_pool3d_with_indices")
def _max_pool3d(site: Site, x: X, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[X]:
    expect(1 not in site.used and set(dilation) == {1}, "its indices are read, or it is dilated")
    return [_pool_volumes(ops.max_pool3d, x, kernel, stride, padding, ceil, nan="propagate"), None]


@translates("avg_pool3d")
def _average_pool3d(site: Site, x: X, *options: Any) -> X:
    *window, pads, divisor = options
    expect(divisor is None, "it has a divisor")
    return _pool_volumes(ops.avg_pool3d, x, *window, count_include_pad=pads)


@translates("_adaptive_avg_pool2d")
def _adaptive_pool(site: Site, x: X, size: list[int]) -> X:
    return _batched(ops.adaptive_avg_pool2d, x, size)


@translates("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(site: Site, grad: X, x: X) -> X:
    return _batched(ops.adaptive_avg_pool2d_backward, grad, _image_batch(x).shape)


def _int_if_whole(scale: float) -> float:
    """Makes a whole scale an int, since multiplying a symbolic size by a float would pin that size with a guard."""
    return int(scale) if float(scale).is_integer() else scale


def _resize(mode: str, site: Site, x: X, size: list[int], *options: Any) -> X:
    *corners, height, width = options
    scales = zip((height, width), x.shape[2:], size, strict=True)
    expect(
        any(corners) or all(not scale or _int_if_whole(scale) * old == new for scale, old, new in scales),
        "its scale is not whole",
    )
    return to(ops.resize(x, size, mode, *corners), site.dtype)


for _mode in ("nearest", "bilinear", "bicubic"):
    translates(f"upsample_{_mode}2d")(partial(_resize, _mode))
translates("fuelcpu::resize")(lambda site, x, size, mode, corners: ops.resize(x, size, mode, corners))
