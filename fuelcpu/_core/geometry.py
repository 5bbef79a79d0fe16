"""Converts shapes and strides to the parameters of the C routines. `ops` and the kernel list share this module."""

import math
from collections.abc import Iterable, Sequence
from ctypes import c_double, c_float
from itertools import accumulate
from operator import mul
from typing import Any

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError

Shape = tuple[int, ...]
Fields = dict[str, Any]
"""The values of a routine's C parameter struct, by field name."""

ACTIVATIONS = (None, "relu", "silu", "gelu_tanh", "gelu_erf")


def dense_strides(shape: Sequence[int], item: int = 1) -> Shape:
    """Returns row-major strides. An empty shape gets zeros, since its strides are unused and could overflow."""
    strides = accumulate(shape[:0:-1], mul, initial=item * all(shape))
    return tuple(strides)[::-1] if shape else ()


def around_axis(shape: Sequence[int], axis: int) -> Fields:
    return {"outer": math.prod(shape[:axis]), "length": shape[axis], "inner": math.prod(shape[axis + 1 :])}


def ranked(shape: Sequence[int]) -> Fields:
    return {"rank": len(shape), "shape": shape}


def axes_mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(ours in (1, theirs) for ours, theirs in pairs)


def broadcast_mask(shape: Sequence[int], rank: int) -> int:
    """Returns a bit mask of the axes on which `shape` has size 1, after padding it on the left to `rank` axes."""
    padded = (1,) * (rank - len(shape)) + tuple(shape)
    return axes_mask(axis for axis, size in enumerate(padded) if size == 1)


def linear_fields(m: int, n: int, k: int) -> Fields:
    """Builds the parameters for a dense [m, k] matrix times the transpose of a dense [n, k] one."""
    return {"m": m, "n": n, "k": k, "a": {"row": k, "column": 1}, "b": {"row": 1, "column": k}}


def paired_batches(a: Sequence[tuple[int, int]], b: Sequence[tuple[int, int]]) -> tuple[Shape, Fields]:
    """Broadcasts two operands' batch axes, given as (size, stride). Returns the batch shape and its parameters.

    A size of 1 broadcasts. Where a's size is a multiple of b's, the axis splits into b's and one that shares b.
    """
    rank, shape, axes = max(len(a), len(b)), [], []
    padded_axes = ([(1, 0)] * (rank - len(given)) + list(given) for given in (a, b))
    for (left, a_stride), (right, b_stride) in zip(*padded_axes, strict=True):
        if left == right or 1 in (left, right):
            shape.append(right if left == 1 else left)
            axes.append((shape[-1], a_stride * (left != 1), b_stride * (right != 1)))
        elif left > right > 0 and left % right == 0:
            shape.append(left)
            axes += [(right, a_stride * (left // right), b_stride), (left // right, a_stride, 0)]
        else:
            found = " and ".join(str(tuple(size for size, _ in given)) for given in (a, b))
            raise FuelValueError(f"the batch shapes are {found}, expected {left} to be 1, {right} or a multiple of it")
    sizes, a_strides, b_strides = ([axis[part] for axis in axes] for part in range(3))
    return tuple(shape), {"rank": len(axes), "batch": sizes, "a": {"batch": a_strides}, "b": {"batch": b_strides}}


def reduced_to(shape: Sequence[int], target: Sequence[int]) -> Fields:
    """Builds the parameters that reduce `shape` along the axes on which `target`, padded on the left, has size 1."""
    if not broadcasts(target, shape):
        raise FuelValueError(f"the reduced shape is {tuple(target)}, expected one that broadcasts to {tuple(shape)}")
    return {"reduced": broadcast_mask(target, len(shape)), **ranked(shape)}


def indexed_along(name: str, shape: Sequence[int], base: Sequence[int], axis: int) -> Fields:
    """Builds the sizes of a gather or scatter. The indices' `shape` must equal `base` on all axes but `axis`."""
    if len(shape) != len(base) or any(shape[at] != base[at] for at in range(len(base)) if at != axis):
        raise FuelValueError(f"{name} has shape {tuple(shape)}, expected {tuple(base)} on all axes but {axis}")
    return {"indices": shape[axis], **around_axis(base, axis)}


def flipped(outer: int, length: int, inner: int, item: int) -> Fields:
    """Builds the parameters of a strided copy (`contiguize`) that reads the middle axis backwards."""
    block, row, _ = dense_strides((outer, length, inner), item)
    strides = {"stride_bytes": [block, -row, item], "offset_bytes": block - row}
    return {"item_bytes": item, **strides, **ranked([outer, length, inner])}


def padded(shape: Sequence[int], padding: Sequence[Sequence[int]], mode: int) -> Fields:
    before, after = ([pair[side] for pair in padding] for side in (0, 1))
    return {"mode": mode, "before": before, "after": after, **ranked(shape)}


def padded_shape(shape: Sequence[int], padding: Sequence[Sequence[int]], sign: int = 1) -> Shape:
    if len(padding) != len(shape):
        raise FuelValueError(f"padding has {len(padding)} pairs, expected {len(shape)}: one for each axis")
    return tuple(size + sign * sum(pair) for size, pair in zip(shape, padding, strict=True))


def score_fields(
    scale: float, softcap: float | None, causal: bool, left: int | None, right: int | None, wide: bool = False
) -> Fields:
    """Builds attention's scale, softcap and window parameters.

    `scale` and `softcap` are rounded to f32 unless `wide` is set, which no byte kernel does.
    """
    real = c_double if wide else c_float
    cap = 0.0 if softcap is None else real(softcap).value
    if softcap is not None and not 0 < cap < math.inf:
        raise FuelValueError(f"softcap is {softcap}, expected None or a positive finite {'f64' if wide else 'f32'}")
    left, right = (-1 if side is None else min(side, 2**61) for side in (left, 0 if causal else right))
    return {"scale": real(scale).value, "softcap": cap, "window_left": left, "window_right": right}


def activation_name(activation: Any) -> str:
    return scalars.one_of("activation", activation, ACTIVATIONS) or "identity"


def check_chunk_size(chunk_size: int, length: int) -> None:
    if chunk_size < 1 or length % chunk_size:
        raise FuelValueError(f"chunk_size is {chunk_size}, expected a divisor of the sequence's length, {length}")
