"""Average pooling and resizing. Each is linear, so it is a list of taps for each spatial axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu.reference._common import Array, op, wide

Taps = list[tuple[int, int, float]]
"""Triples of an output index, an input index, and the weight of that input in that output."""


def _both(value: Any) -> list[int]:
    return list(map(int, np.broadcast_to(value, 2)))


def applied(x: Array, axes: Sequence[Taps], sizes: Sequence[int]) -> Array:
    """Applies the taps of both spatial axes to `[n, c, h, w]` images. `sizes` is the result's height and width."""
    for taps, size in zip(axes, sizes, strict=True):
        result = np.zeros((*x.shape[:2], x.shape[3], size))
        for to, source, weight in taps:
            result[..., to] += weight * x[:, :, source]
        x = result
    return x


def _backwards(grad: Any, axes: Sequence[Taps], shape: Any) -> Array:
    return applied(wide(grad), [[(source, to, weight) for to, source, weight in taps] for taps in axes], shape[2:])


def _windows(shape: Any, kernel: Any, stride: Any, padding: Any, counts_padding: bool) -> tuple[list[Taps], list[int]]:
    axes, counts = [], []
    for size, *window in zip(
        shape[2:], *map(_both, (kernel, kernel if stride is None else stride, padding)), strict=True
    ):
        taps, step, margin = window
        runs = [range(max(at, 0), min(at + taps, size)) for at in range(-margin, size + margin - taps + 1, step)]
        axes.append([(to, at, 1 / (taps if counts_padding else len(run))) for to, run in enumerate(runs) for at in run])
        counts.append(len(runs))
    return axes, counts


def _even_windows(size: int, count: int) -> Taps:
    """Returns the taps of adaptive average pooling along one axis."""
    runs = [range(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
    return [(to, at, 1 / len(run)) for to, run in enumerate(runs) for at in run]


def _cubic(x: float) -> float:
    return 1.25 * x**3 - 2.25 * x**2 + 1 if x <= 1 else -0.75 * (x - 1) * (x - 2) ** 2


def interpolation(size: int, count: int, mode: str, align_corners: bool) -> Taps:
    """Returns the taps that resize one axis from `size` to `count` elements."""
    if mode == "nearest":  # PyTorch rounds this in f32.
        return [
            (to, min(int(np.float32(to) * (np.float32(size) / np.float32(count))), size - 1), 1) for to in range(count)
        ]
    taps: dict[tuple[int, int], float] = {}
    for to in range(count):
        source = to * (size - 1) / max(count - 1, 1) if align_corners else (to + 0.5) * size / count - 0.5
        source, reach = (max(source, 0), 1) if mode == "bilinear" else (source, 2)
        for at in range(math.floor(source) + 1 - reach, math.floor(source) + 1 + reach):
            key, distance = (to, min(max(at, 0), size - 1)), abs(source - at)
            taps[key] = taps.get(key, 0) + (1 - distance if reach == 1 else _cubic(distance))
    return [(*key, weight) for key, weight in taps.items()]


@op
def avg_pool2d(x: Any, kernel: Any, stride: Any = None, padding: Any = 0, count_include_pad: bool = True) -> Any:
    return applied(wide(x), *_windows(wide(x).shape, kernel, stride, padding, count_include_pad))


@op
def adaptive_avg_pool2d(x: Any, size: Any) -> Any:
    return applied(wide(x), [*map(_even_windows, wide(x).shape[2:], _both(size))], _both(size))


@op
def resize(x: Any, size: Any, mode: str = "nearest", align_corners: bool = False) -> Any:
    axes = [interpolation(*sizes, mode, align_corners) for sizes in zip(wide(x).shape[2:], _both(size), strict=True)]
    return applied(wide(x), axes, _both(size))


@op
def avg_pool2d_backward(
    grad: Any, input_shape: Any, kernel: Any, stride: Any = None, padding: Any = 0, count_include_pad: bool = True
) -> Any:
    return _backwards(grad, _windows(input_shape, kernel, stride, padding, count_include_pad)[0], input_shape)


@op
def adaptive_avg_pool2d_backward(grad: Any, input_shape: Any) -> Any:
    return _backwards(grad, [*map(_even_windows, input_shape[2:], wide(grad).shape[2:])], input_shape)
