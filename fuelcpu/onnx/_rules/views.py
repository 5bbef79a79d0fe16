"""Ops that only rearrange a tensor. Most of them give a known tensor for a known input."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import X, expanded, sliced
from fuelcpu._core.sizes import has_sizes, sample_of
from fuelcpu._core.views import resolved_shape
from fuelcpu.onnx._known import MOST_KNOWN, is_known, items_of, known
from fuelcpu.onnx._rules.common import axes_of, axis_of, expect
from fuelcpu.onnx._rules.shapes import checked_shape, is_small
from fuelcpu.onnx._rules.table import Numbers, Raw, Site, translates
from fuelcpu.ops._spec import Spec, common_shape


@translates("Identity")
def _identity(site: Site, x: Raw) -> Any:
    return x


@translates("Reshape")
def _reshape(site: Site, x: Raw, shape: Numbers, *, allowzero: int = 0) -> Any:
    return x.reshape(
        resolved_shape(x.shape, [x.shape[at] if not (size or allowzero) else size for at, size in enumerate(shape)])
    )


@translates("Flatten")
def _flatten(site: Site, x: Raw, *, axis: int = 1) -> Any:
    expect(abs(axis) <= x.ndim, f"the axis is {axis}, expected one in [{-x.ndim}, {x.ndim}]")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def _squeeze(site: Site, x: Raw, axes: Numbers = None) -> Any:
    axes = axes_of(axes, x.ndim) if axes else [axis for axis, size in enumerate(x.shape) if size == 1]
    expect(all(x.shape[axis] == 1 for axis in axes), f"the axes {axes} of {sample_of(x.shape)} are not all 1")
    return x[(*(0 if axis in axes else slice(None) for axis in range(x.ndim)), ...)]


@translates("Unsqueeze")
def _unsqueeze(site: Site, x: Raw, axes: Numbers) -> Any:
    axes = axes_of(axes, rank := x.ndim + len(axes))
    return x[(*(None if axis in axes else slice(None) for axis in range(rank)), ...)]


@translates("Transpose")
def _transpose(site: Site, x: Raw, *, perm: Any = None) -> Any:
    order = [*reversed(range(x.ndim))] if perm is None else axes_of(perm, x.ndim)
    expect(len(order) == x.ndim, f"perm is {perm}, expected {x.ndim} axes")
    return x.transpose(order)


@translates("Slice")
def _slice(site: Site, x: Raw, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None) -> Any:
    index = [slice(None)] * x.ndim
    axes = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        # Going backwards from before the front, Python takes nothing, and ONNX starts at the first element.
        index[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, int(step))
    return (site.as_value(x) if has_sizes([starts, ends]) else x)[(*index, ...)]


@translates("Split")
def _split(site: Site, x: Raw, split: Numbers = None, *, axis: int = 0, num_outputs: int = 0) -> tuple[Any, ...]:
    size, count = x.shape[axis := axis_of(axis, x.ndim)], len(site.node.outputs)
    if not split:
        part = -(-size // count)
        split = [*[part] * (count - 1), size - part * (count - 1)]
    expect(
        len(split) == count and sum(checked_shape(split)) == size,
        f"{sample_of(split)} does not split {sample_of(size)}",
    )
    x = site.as_value(x) if has_sizes(split) else x
    return tuple(sliced(x, axis, end - part, end) for part, end in zip(split, accumulate(split), strict=True))


@translates("Expand")
def _expand(site: Site, x: Raw, shape: Numbers) -> Any:
    shape = common_shape(Spec("the input", x.shape, x.dtype), Spec("the target", checked_shape(shape), x.dtype))
    if is_known(x) and is_small(shape):
        return known(np.broadcast_to(items_of(x), shape), x.dtype)
    return expanded(site.as_value(x), shape)


@translates("Concat")
def concat(site: Site, *parts: Raw, axis: int) -> Any:
    if all(map(is_known, parts)) and sum(x.size for x in parts) <= MOST_KNOWN:
        expect(len({x.dtype for x in parts}) == 1, "its inputs differ in type")
        return known(np.concatenate([*map(items_of, parts)], axis), parts[0].dtype)
    # Exporters join an empty cache, of any shape, to the first keys.
    values = [site.as_value(x) for x in parts if x.size] or [*map(site.as_value, parts)]
    return values[0] if len(values) == 1 else ops.concat(values, axis)


@translates("Tile")
def _tile(site: Site, x: X, repeats: Numbers) -> X:
    pairs = [*zip(checked_shape(repeats), x.shape, strict=True)]
    spread = expanded(x[(*[None, slice(None)] * x.ndim,)], [size for pair in pairs for size in pair])
    return spread.reshape([count * size for count, size in pairs])


@translates("DepthToSpace", only={"mode": ("DCR", "CRD")})
def _depth_to_space(site: Site, x: X, *, blocksize: int, mode: str = "DCR") -> X:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape((batch, blocksize, blocksize, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((batch, depth, blocksize, blocksize, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, depth, height * blocksize, width * blocksize))


@translates("SpaceToDepth", only={"mode": ("DCR", "CRD")})
def _space_to_depth(site: Site, x: X, *, blocksize: int, mode: str = "DCR") -> X:
    batch, channels, height, width = x.shape
    blocks = x.reshape(
        (batch, channels, rows := height // blocksize, blocksize, columns := width // blocksize, blocksize)
    )
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, rows, columns))
