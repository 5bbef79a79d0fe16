"""Ops whose results' shapes depend on data, and a few rare ones. They run on arrays, between two plans."""

from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.onnx._rules.common import axis_of, expect
from fuelcpu.onnx._rules.table import Host, translates


@translates("NonZero", runs_on_host=True)
def _nonzero(host: Host, x: Any) -> list[Array]:
    return [ops.contiguize(ops.nonzero(x).T)]


@translates("Compress", runs_on_host=True)
def _compress(host: Host, x: Any, condition: Any, *, axis: int | None = None) -> list[Array]:
    return [ops.index_select(x.reshape(-1) if axis is None else x, ops.nonzero(condition)[:, 0], axis or 0)]


@translates("Unique", runs_on_host=True)
def _unique(host: Host, x: Any, *, axis: int | None = None, sorted: int = 1) -> list[Array]:
    values, firsts, places, counts = np.unique(x.reshape(-1) if axis is None else x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    indices = firsts[order], np.argsort(order)[places.reshape(-1)], counts[order]
    return [np.ascontiguousarray(values.take(order, axis or 0)), *(x.astype(np.int64) for x in indices)]


def _kept_boxes(low: Array, high: Array, order: Array, most: int, threshold: float) -> list[int]:
    areas, kept = (high - low).prod(1), list[int]()
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        common = (np.minimum(high[order], high[best]) - np.maximum(low[order], low[best])).clip(0).prod(1)
        with np.errstate(all="ignore"):
            order = order[~(common / (areas[order] + areas[best] - common) > threshold)]
    return kept


@translates("NonMaxSuppression", runs_on_host=True)
def _non_max_suppression(
    host: Host, boxes: Any, scores: Any, most: Any = None, overlap: Any = None, least_score: Any = None, *,
    center_point_box: int = 0,
) -> list[Array]:  # fmt: skip
    first, second = boxes[..., :2], boxes[..., 2:]
    corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    low, high = np.minimum(*corners), np.maximum(*corners)
    most, overlap = (0 if x is None else x.reshape(())[()] for x in (most, overlap))
    rows = []
    for image, kind in np.ndindex(scores.shape[:2]):
        own = scores[image, kind]
        eligible = np.flatnonzero(own > (-np.inf if least_score is None else least_score.item()))
        order = eligible[np.argsort(-own[eligible], kind="stable")]
        rows += [(image, kind, box) for box in _kept_boxes(low[image], high[image], order, most, overlap)]
    return [np.array(rows, np.int64).reshape(-1, 3)]


@translates("DFT", runs_on_host=True)
def _dft(
    host: Host, x: Any, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> list[Array]:
    axis = axis_of((-2 if host.node.opset >= 20 else 1) if axis is None else np.asarray(axis).item(), x.ndim)
    expect(x.shape[-1] in (1, 2) and axis < x.ndim - 1, "the last axis must hold real and imaginary parts")
    wide, count = x.astype(np.float64), None if length is None else length.item()
    signal = wide[..., 0] + 1j * wide[..., 1] if x.shape[-1] == 2 else wide[..., 0]
    if inverse and onesided:
        return [np.fft.irfft(signal, count, axis)[..., None].astype(x.dtype, order="C")]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, count, axis)
    spectrum = spectrum.take(range(spectrum.shape[axis] // 2 + 1), axis) if onesided else spectrum
    return [np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype, order="C")]


@translates("Det", runs_on_host=True)
def _determinant(host: Host, x: Any) -> list[Array]:
    return [np.array(np.linalg.det(x.astype(np.float64)), x.dtype)]
