"""Resize and GridSample. What `ops.resize` does not take is a weighted sum of gathers, one axis at a time."""

import itertools
import math
from fractions import Fraction
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, I64, X, expanded, is_float, working
from fuelcpu._core.dtypes import Array
from fuelcpu._core.sizes import always_equal, exact_quotient
from fuelcpu.onnx._rules.common import along, axes_of, computed_on_host, expect, positions, to, widened
from fuelcpu.onnx._rules.table import Numbers, Site, translates

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5), "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor, "ceil": np.ceil,
}  # fmt: skip
_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip


class _Method(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0


class _Axis(NamedTuple):
    scale: Fraction | None
    """The scale, or None if it is just the ratio of the output's size to the input's."""
    region: tuple[float, float]
    taps: int


def _source_coordinates(method: _Method, axis: _Axis, size: int, count: int) -> Any:
    """Returns the coordinate in the input of each output element along one axis."""
    scale, name = axis.scale or Fraction(count, size), method.coordinates
    at: Array = np.arange(count, dtype=float)
    width, (start, end) = float(scale * size), axis.region

    def unscaled(x: Array) -> Any:
        return x * scale.denominator / scale.numerator

    if name == "align_corners":
        return at * (size - 1) / (count - 1) if count != 1 else at * 0
    if name == "tf_crop_and_resize":
        return (size - 1) * (start + (end - start) * (at / (count - 1) if count != 1 else at * 0 + 0.5))
    if name in ("asymmetric", "tf_half_pixel_for_nn"):
        return unscaled(at + 0.5 * (name != "asymmetric"))
    if name == "pytorch_half_pixel" and count == 1:
        return at * 0
    return unscaled(at + 0.5) - 0.5 + (size / 2 * (1 - count / width) if name == "half_pixel_symmetric" else 0)


@lru_cache(64)
def _taps(method: _Method, axis: _Axis, sizes: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Returns an index and a weight for each tap and output, and whether each output lies outside the input."""
    size, count = sizes
    sources = _source_coordinates(method, axis, size, count)
    outside = (sources < 0) | (sources > size - 1)
    if method.mode == "nearest":
        return _ROUNDINGS[method.rounding](sources).clip(0, size - 1).astype(np.int64)[None], sources, outside
    places = np.floor(sources) + np.arange(1 - axis.taps // 2, 1 + axis.taps // 2)[:, None]
    gap, a = (
        np.abs(places - sources) * (min(float(axis.scale or count / size), 1) if method.antialias else 1),
        method.cubic_a,
    )
    if method.mode == "linear":
        weights = (1 - gap).clip(0)
    else:
        weights = np.where(
            gap <= 1, ((a + 2) * gap - (a + 3)) * gap * gap + 1, a * (gap - 1) * (gap - 2) ** 2 * (gap < 2)
        )
    weights = weights * ((places >= 0) & (places < size)) if method.exclude_outside else weights
    return places.clip(0, size - 1).astype(np.int64), weights / np.where(weights.sum(0), weights.sum(0), 1), outside


def _table(method: _Method, axis: _Axis, which: int, dtype: Any, sizes: tuple[int, int]) -> Array:
    return np.asarray(_taps(method, axis, sizes)[which], dtype, "C")


def _resized(site: Site, x: X, at: int, count: Any, method: _Method, axis: _Axis, outside: float) -> X:
    def table(which: int, shape: tuple[Any, ...], dtype: Any) -> X:
        return computed_on_host(site, partial(_table, method, axis, which, dtype), (x.shape[at], count), shape, dtype)

    places = table(0, (axis.taps, count), I64)
    parts = [ops.index_select(x, places[tap], at) for tap in range(axis.taps)]
    if method.mode != "nearest":
        weights = table(1, (axis.taps, count), x.dtype)
        parts = [ops.mul(part, along(weights[tap], at, x.ndim)) for tap, part in enumerate(parts)]
    made = reduce(ops.add, parts)
    if method.coordinates != "tf_crop_and_resize":
        return made
    return ops.where(along(table(2, (count,), np.dtype(bool)), at, x.ndim), to(outside, x.dtype), made)


def _interpolates_as_pytorch(method: _Method, sizes: list[Any]) -> bool:
    if (method.cubic_a, method.antialias, method.exclude_outside) != (-0.75, 0, 0):
        return False
    if method.coordinates == "pytorch_half_pixel":
        return all(size != 1 for size in sizes)
    return method.coordinates in ("half_pixel", "align_corners")


def _by_kernel(x: X, shape: list[Any], method: _Method) -> X:
    """Resizes to `shape` with `ops.resize`, which has PyTorch's methods. Returns None if it cannot take the case.

    The scales must be the ratios of the sizes.
    """
    if not 3 <= x.ndim <= 4 or not always_equal(shape[:2], x.shape[:2]) or not is_float(x.dtype) or not x.size:
        return None
    if method.mode == "nearest":
        factors = [exact_quotient(count, size) for count, size in zip(shape, x.shape, strict=True)]
        repeats = (method.coordinates, method.rounding) == ("asymmetric", "floor") or (
            method.coordinates.endswith("half_pixel") and method.rounding.startswith("round")
        )
        if not repeats or any(factor is None for factor in factors):
            return None
    elif not _interpolates_as_pytorch(method, shape[2:]):
        return None
    mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[method.mode]
    images, size = (x, shape[2:]) if x.ndim == 4 else (x[:, :, None], (1, shape[2]))
    return ops.resize(images, size, mode, method.coordinates == "align_corners").reshape(shape)


def _as_fraction(scale: float) -> Fraction:
    """Returns the simple fraction that an f32 scale was rounded from, so that 1/3 of 6 is 2."""
    expect(0 < scale < math.inf, f"a scale is {scale}, expected a positive number")
    guesses = (Fraction(scale).limit_denominator(10**digits) for digits in range(1, 5))
    return next((x for x in guesses if np.float32(float(x)) == np.float32(scale)), Fraction(scale))


def _resize_by(
    site: Site, x: X, method: _Method, targets: dict[int, Any], regions: Any = None, outside: float = 0
) -> X:
    """Resizes x. `targets` maps each axis to a size, a scale, or a (scale, size) pair."""
    shape, scales = [*x.shape], dict[int, Fraction]()
    for at, target in targets.items():
        scale, count = (
            target if type(target) is tuple else (target, None) if type(target) is Fraction else (None, target)
        )
        shape[at] = x.shape[at] * scale.numerator // scale.denominator if count is None else count
        expect(shape[at] >= 0, "a size is negative")
        if scale is not None and not always_equal(shape[at] * scale.denominator, x.shape[at] * scale.numerator):
            scales[at] = scale
    if not scales and (made := _by_kernel(x, shape, method)):
        return made
    made = x if method.mode == "nearest" else widened(x) if is_float(x.dtype) else to(x, F32)
    for at in targets:
        region = regions[at] if regions else (0.0, 1.0)
        if at in scales or region != (0, 1) or not always_equal(shape[at], x.shape[at]):
            stretch = max(1 / (scales.get(at) or int(shape[at]) / int(x.shape[at])), 1) if method.antialias else 1
            taps = 1 if method.mode == "nearest" else 2 * math.ceil((1 + (method.mode == "cubic")) * stretch)
            made = _resized(site, made, at, shape[at], method, _Axis(scales.get(at), region, taps), outside)
    return to(made, x.dtype)


@translates(
    "Resize",
    only={
        "mode": ("nearest", "linear", "cubic"), "coordinate_transformation_mode": _COORDINATES,
        "nearest_mode": _ROUNDINGS, "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    },
)  # fmt: skip
def _resize(
    site: Site, x: X, roi: Numbers = None, scales: Numbers = None, sizes: Numbers = None, *, antialias: int = 0,
    axes: Any = None, coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0, extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> X:  # fmt: skip
    if site.node.opset < 11:
        return _upsample(site, x, roi, mode=mode)
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    targets = sizes or [_as_fraction(float(scale)) for scale in scales]
    if sizes and keep_aspect_ratio_policy != "stretch":
        ratios = [Fraction(int(count), int(x.shape[at])) for at, count in zip(axes, sizes, strict=True)]
        scale = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
        targets = [(scale, int(scale * int(x.shape[at]) + Fraction(1, 2))) for at in axes]
    crops = roi and coordinate_transformation_mode == "tf_crop_and_resize"
    regions = dict(zip(axes, zip(roi, roi[len(axes) :], strict=False), strict=True)) if crops else None
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    return _resize_by(site, x, method, dict(zip(axes, targets, strict=True)), regions, extrapolation_value)


@translates("Upsample", only={"mode": ("nearest", "linear")})
def _upsample(site: Site, x: X, scales: Numbers, *, mode: str = "nearest") -> X:
    targets = dict(zip(range(x.ndim), (_as_fraction(float(scale)) for scale in scales), strict=True))
    shrinks = min(targets.values(), default=1) < 1
    return _resize_by(site, x, _Method(mode, "asymmetric", "ceil" if shrinks else "floor"), targets)


def _grid_taps(place: X, size: Any, nearest: bool, padding: str, align_corners: int) -> list[tuple[X, X]]:
    """Returns GridSample's indices along one axis, each with its interpolation weight."""
    length, last = to(size, place.dtype), to(size - 1, place.dtype)
    place = ops.mul(ops.add(place, 1), last if align_corners else length)
    place = ops.mul(place if align_corners else ops.sub(place, 1), 0.5)
    if padding == "reflection":
        span, edge = (ops.maximum(last, 1e-9), 0) if align_corners else (length, 0.5)
        place = ops.sub(ops.sub(span, ops.abs(ops.sub(ops.rem(ops.add(place, edge), ops.mul(span, 2)), span))), edge)
    place = place if padding == "zeros" else ops.minimum(ops.maximum(place, 0), last)
    low = ops.round(place) if nearest else ops.floor(place)
    share = ops.sub(place, low)
    taps = [(low, to(1, place.dtype))] if nearest else [(low, ops.sub(1, share)), (ops.add(low, 1), share)]
    inside = [ops.minimum(ops.maximum(index, 0), last) for index, _ in taps]
    return [
        (to(at, I64), ops.where(ops.eq(at, index), weight, 0.0))
        for at, (index, weight) in zip(inside, taps, strict=True)
    ]


@translates(
    "GridSample", only={"mode": ("linear", "bilinear", "nearest"), "padding_mode": ("zeros", "border", "reflection")}
)
def _grid_sample(
    site: Site, x: X, grid: X, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> X:
    (batch, channels, *sizes), grid = x.shape, to(grid, working(x.dtype))
    pixels = widened(x).reshape((batch, channels, math.prod(sizes))).mT.reshape((batch * math.prod(sizes), channels))
    axes = [
        _grid_taps(grid[..., -1 - at], size, mode == "nearest", padding_mode, align_corners)
        for at, size in enumerate(sizes)
    ]
    parts = []
    for corner in itertools.product(*axes):
        places = positions(batch, 0, grid.ndim - 1)
        for (index, _), size in zip(corner, sizes, strict=True):
            places = ops.add(ops.mul(places, size), index)
        weight = expanded(reduce(ops.mul, (weight for _, weight in corner)), places.shape)
        parts.append(ops.mul(ops.index_select(pixels, places), weight[..., None]))
    return to(reduce(ops.add, parts), x.dtype).transpose([0, grid.ndim - 1, *range(1, grid.ndim - 1)])
