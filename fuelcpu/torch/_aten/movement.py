"""Ops that make, join, pad and overwrite tensors."""

import math
from functools import partial
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import (
    F64,
    I64,
    X,
    expanded,
    inverse,
    is_float,
    is_value,
    sliced,
    with_axis,
    writable_copy,
)
from fuelcpu._core.sizes import Size, sample_of
from fuelcpu.torch._aten.arrays import assign, full, to
from fuelcpu.torch._aten.pointwise import eq, fill_value
from fuelcpu.torch._aten.table import Site, expect, translates
from fuelcpu.torch._aten.views import diagonal, select


@translates("full new_full full_like fill.Scalar,Tensor scalar_tensor prims::scalar_tensor", takes_empty=True)
def _full(site: Site, *given: Any) -> X:
    *_, like, value = (), *given
    element = to(value, site.dtype) if is_value(value) else fill_value(value, site.dtype)
    return expanded(element, like.shape if is_value(like) else (*like,))


translates("ones new_ones ones_like", takes_empty=True)(lambda site, *given: _full(site, given[-1], 1))
translates("zeros new_zeros zeros_like zero empty.memory_format new_empty empty_like", takes_empty=True)(
    lambda site, *given: _full(site, given[-1], 0)
)


translates("new_empty_strided")(lambda site, x, shape, strides: _full(site, shape, 0))


@translates("arange.,start,start_step")
def _range(site: Site, *given: Any) -> X:
    given = tuple(int(x) if isinstance(x, float | bool) and x % 1 == 0 and abs(x) < 2**53 else x for x in given)
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    whole = not any(isinstance(x, float) for x in given)
    expect(whole or is_float(site.dtype), "it makes integers from floats")
    count = -((start - stop) // step) if whole else math.ceil((stop - start) / step)
    return to(ops.arange(count, I64 if whole else F64, start, step), site.dtype)


@translates("eye.,m")
def _eye(site: Site, rows: int, columns: int | None = None) -> X:
    return to(eq(with_axis(ops.arange(rows), 1), ops.arange(rows if columns is None else columns)), site.dtype)


@translates("cat", takes_empty=True)
def _join(site: Site, given: list[X], axis: int) -> X:
    parts = [to(x, site.dtype) for x in given if x.size]
    expect(parts, "it is empty")
    return parts[0] if len(parts) == 1 else ops.concat(parts, axis)


@translates("stack")
def _stack(site: Site, given: list[X], axis: int) -> X:
    return _join(site, [with_axis(x, axis) for x in given], axis)


@translates("repeat")
def _repeat(site: Site, x: X, counts: list[int]) -> X:
    x = expanded(x, (1,) * (len(counts) - x.ndim) + x.shape)
    sizes = [*zip(counts, x.shape, strict=True)]
    tiles = x.viewed([size for pair in sizes for size in pair], [each for step in x.strides for each in (0, step)])
    return tiles.reshape([*map(math.prod, sizes)])


@translates("flip")
def _flip(site: Site, x: X, axes: list[int]) -> X:
    order = sorted(range(x.ndim), key=lambda axis: -sample_of(x.strides[axis]))  # The result keeps x's layout.
    x = x.transpose(order)
    for axis in axes if x.shape else ():
        x = ops.flip(x, order.index(axis % x.ndim))
    return x.transpose(inverse(order))


@translates("roll")
def _roll(site: Site, x: X, shifts: list[int], axes: list[int]) -> X:
    rolled = x if axes else x.reshape(-1)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        rolled = ops.roll(rolled, shift, axis)
    return rolled.reshape(x.shape)


translates("triu")(lambda site, x, offset: ops.triu(x, offset))
translates("tril")(lambda site, x, offset: ops.tril(x, offset))


def _margins(x: X, amounts: list[int]) -> list[tuple[int, int]]:
    """Converts PyTorch's padding, which lists the last axis first, to a (before, after) pair for each axis."""
    return [(0, 0)] * (x.ndim - len(amounts) // 2) + [*zip(amounts[-2::-2], amounts[::-2], strict=True)]


def _pad(mode: str, site: Site, x: X, amounts: list[int], value: Any = 0) -> X:
    pairs = _margins(x, amounts)
    for axis, (before, after) in enumerate(pairs):
        if min(before, after) < 0:
            expect(mode == "constant" and max(-before, 0) + max(-after, 0) < x.shape[axis], "it crops")
            x = sliced(x, axis, max(-before, 0), min(after, 0) or None)
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    pinned = int(value) if type(value) is Size else value
    return ops.pad(x, pairs, mode, fill_value(pinned, x.dtype).array().item()) if any(map(any, pairs)) else x


translates("constant_pad_nd")(partial(_pad, "constant"))


def _pad_backward(mode: str, site: Site, grad: X, x: X, amounts: list[int]) -> X:
    return ops.pad_backward(grad, _margins(x, amounts), mode)


for _name, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    translates(" ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, _mode))
    translates(" ".join(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(partial(_pad_backward, _mode))


def _overwrite(view: Any, site: Site, x: X, source: X, *where: Any) -> X:
    assign(view(site, x := writable_copy(x), *where), source)
    return x


def _gradient_of(view: Any, site: Site, grad: X, shape: list[int], *where: Any) -> X:
    assign(view(site, x := writable_copy(full(shape, 0, site.dtype)), *where), grad)
    return x


for _name, _view in {"slice": lambda site, *given: sliced(*given), "select": select, "diagonal": diagonal}.items():
    translates(f"{_name}_scatter")(partial(_overwrite, _view))
    translates(f"{_name}_backward")(partial(_gradient_of, _view))
