"""Pooling. A case that the pooling kernels do not take becomes a reduction over a strided view of the windows."""

import math
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import I64, X, is_float
from fuelcpu._core.sizes import always_equal
from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._rules.common import expect, full, to, widened
from fuelcpu.onnx._rules.convolution import AUTO_PADS, Sliding, sliding
from fuelcpu.onnx._rules.table import Site, translates


def _overhangs(x: X, slide: Sliding, ceil_mode: int) -> list[Any]:
    """Returns how far each axis's last window reaches past the padding. A window must start before the input ends."""
    found = []
    for size, (before, after), extent, stride in zip(
        x.shape[2:], slide.pads, slide.extents, slide.strides, strict=True
    ):
        room = size + before + after - extent
        last = -(-room // stride) * stride
        found.append(last - room if ceil_mode and stride > 1 and last < size + before else 0)
    return found


def _padded(x: X, pads: list[tuple[Any, Any]], overhangs: list[Any], value: Any) -> X:
    margins = [(before, after + more) for (before, after), more in zip(pads, overhangs, strict=True)]
    return x if always_equal(margins, [(0, 0)] * len(pads)) else ops.pad(x, [(0, 0), (0, 0), *margins], value=value)


def _windows(x: X, slide: Sliding) -> X:
    """Views an input that is already padded as `[n, c, *outputs, *kernel]`."""
    counts = [(n - extent) // s + 1 for n, extent, s in zip(x.shape[2:], slide.extents, slide.strides, strict=True)]
    expect(all(count > 0 for count in counts), "its kernel does not fit its input")
    steps = [
        step * by for each in (slide.strides, slide.dilations) for step, by in zip(x.strides[2:], each, strict=True)
    ]
    return x.viewed((*x.shape[:2], *counts, *slide.kernel), (*x.strides[:2], *steps))


def _window_axes(slide: Sliding) -> tuple[int, ...]:
    return (*range(-len(slide.kernel), 0),)


def _has_kernel(x: X, slide: Sliding) -> bool:
    return x.ndim <= 4 and is_float(x.dtype) and max(slide.dilations) == 1


def _symmetric_pads(slide: Sliding, overhangs: list[Any]) -> list[int] | None:
    """Returns the padding of each axis if the kernels take it: equal on both sides, and at most half a window."""
    befores, afters = ([sides[at] for sides in slide.pads] for at in (0, 1))
    is_even = always_equal(befores, afters) and always_equal(overhangs, [0] * len(overhangs))
    return (
        befores if is_even and all(2 * pad <= taps for pad, taps in zip(befores, slide.kernel, strict=True)) else None
    )


def _pooled(kernel: Any, x: X, slide: Sliding, pads: list[int], **options: Any) -> X:
    if x.ndim == 3:
        return _pooled(kernel, x[:, :, None], slide.with_height(), [0, *pads], **options)[:, :, 0]
    return kernel(x, slide.kernel, slide.strides, pads, **options)


def _indices_of_maxima(x: X, padded: X, slide: Sliding, overhangs: list[Any], by_columns: bool) -> X:
    order = [0, 1, *(reversed(range(2, x.ndim)) if by_columns else range(2, x.ndim))]
    places = ops.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    values, places = (_windows(y, slide) for y in (padded, _padded(places, slide.pads, overhangs, -1)))
    shape = (*values.shape[: x.ndim], math.prod(slide.kernel))
    best = to(ops.argmax(values.reshape(shape)), I64)
    return ops.gather(places.reshape(shape), best[..., None], -1)[..., 0]


@translates("MaxPool", only=AUTO_PADS)
def _max_pool(
    site: Site, x: X, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None,
    pads: Any = None, storage_order: int = 0, strides: Any = None,
) -> Any:  # fmt: skip
    slide = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    overhangs = _overhangs(x, slide, ceil_mode and auto_pad in ("NOTSET", ""))
    if _has_kernel(x, slide) and not site.wants(1) and (even := _symmetric_pads(slide, overhangs)):
        return _pooled(ops.max_pool2d, x, slide, even, nan="propagate")
    padded = _padded(x, slide.pads, overhangs, -math.inf if is_float(x.dtype) else int(np.iinfo(x.dtype).min))
    if _has_kernel(x, slide):
        maxima = _pooled(ops.max_pool2d, padded, slide, [0] * len(kernel_shape), nan="propagate")
    else:
        maxima = ops.max(_windows(padded, slide), _window_axes(slide), nan="propagate")
    return maxima, _indices_of_maxima(x, padded, slide, overhangs, bool(storage_order)) if site.wants(1) else None


def _means(x: X, slide: Sliding) -> X:
    if _has_kernel(x, slide):
        return _pooled(ops.avg_pool2d, x, slide, [0] * len(slide.kernel))
    return ops.mean(_windows(x, slide), _window_axes(slide))


@translates("AveragePool", only=AUTO_PADS)
def average_pool(
    site: Site, x: X, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None,
) -> X:  # fmt: skip
    slide = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    overhangs = _overhangs(x, slide, ceil_mode and auto_pad in ("NOTSET", ""))
    if _has_kernel(x, slide) and (even := _symmetric_pads(slide, overhangs)):
        return _pooled(ops.avg_pool2d, x, slide, even, count_include_pad=bool(count_include_pad))
    if count_include_pad and max(slide.dilations) > 1 and any(overhangs):
        raise Unsupported("ONNX's tests and ONNX Runtime disagree on what a dilated window past the padding counts")
    wide, none = widened(x), [0] * len(overhangs)
    counted = _padded(full((1, 1, *x.shape[2:]), 1, wide.dtype), slide.pads, none, count_include_pad)
    shares = _means(_padded(counted, [(0, 0)] * len(none), overhangs, 0), slide)
    return to(ops.div(_means(_padded(wide, slide.pads, overhangs, 0), slide), shares), x.dtype)


@translates("LpPool", only=AUTO_PADS)
def _lp_pool(
    site: Site, x: X, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None,
    p: int = 2, pads: Any = None, strides: Any = None,
) -> X:  # fmt: skip
    slide = sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    powers = _padded(ops.pow(ops.abs(widened(x)), p), slide.pads, _overhangs(x, slide, ceil_mode), 0)
    return to(ops.pow(ops.mul(_means(powers, slide), math.prod(kernel_shape)), 1 / p), x.dtype)


@translates("GlobalAveragePool")
def _global_average_pool(site: Site, x: X) -> X:
    return ops.mean(x, (*range(2, x.ndim),), True)


@translates("GlobalMaxPool")
def _global_max_pool(site: Site, x: X) -> X:
    return ops.max(x, (*range(2, x.ndim),), True, "propagate")


@translates("GlobalLpPool")
def _global_lp_pool(site: Site, x: X, *, p: int = 2) -> X:
    return to(ops.pow(ops.sum(ops.pow(ops.abs(widened(x)), p), (*range(2, x.ndim),), True), 1 / p), x.dtype)


@translates("LRN")
def _lrn(site: Site, x: X, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> X:
    wide = widened(x)
    squares = ops.sqr(wide).reshape((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    squares = ops.pad(squares, [(0, 0), (0, 0), ((size - 1) // 2, size // 2), (0, 0)])
    means = ops.avg_pool2d(squares, (size, 1), 1).reshape(x.shape)
    return to(ops.mul(wide, ops.pow(ops.affine(means, alpha, bias), -beta)), x.dtype)
