"""Ops that need no step: views, and copies, which a functional graph cannot tell from their sources."""

import operator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from fuelcpu._compiler.arrays import X, at_least_1d, expanded, moved, sliced, with_axis, without_axes
from fuelcpu.torch._aten.arrays import to
from fuelcpu.torch._aten.table import Site, expect, translates

_view = partial(translates, takes_empty=True)


@_view("alias detach clone lift_fresh lift_fresh_copy")
def _same(site: Site, x: X) -> X:
    return x


@translates("_to_copy prims::convert_element_type")
def _converted(site: Site, x: X, *_: Any) -> X:
    return to(x, site.dtype)


@translates("copy")
def _copy(site: Site, x: X, source: X, non_blocking: bool) -> X:
    return expanded(to(source, site.dtype), x.shape)


@_view(operator.getitem)
def _item(site: Site, results: Any, at: int) -> X:
    return results[at]


@_view("view _unsafe_view")
def _reshape(site: Site, x: X, shape: list[int]) -> X:
    return x.reshape(shape)


@_view("permute")
def _permute(site: Site, x: X, order: list[int]) -> X:
    return x.transpose(order)


@_view("t transpose.int")
def _transpose(site: Site, x: X, first: int = 0, second: int = -1) -> X:
    if order := [*range(x.ndim)]:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


@_view("expand")
def _expand(site: Site, x: X, sizes: list[int], implicit: bool = False) -> X:
    return expanded(x, tuple(x.shape[at - len(sizes)] if size == -1 else size for at, size in enumerate(sizes)))


@_view("unsqueeze")
def _unsqueeze(site: Site, x: X, axis: int) -> X:
    return with_axis(x, axis)


@_view("squeeze.,dim,dims")
def _squeeze(site: Site, x: X, axes: Any = None) -> X:
    listed = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return without_axes(x, [axis for axis in listed if x.shape and x.shape[axis] == 1])


@_view("slice.Tensor")
def _slice(site: Site, x: X, axis: int, start: int | None, stop: int | None, step: int) -> X:
    return sliced(x, axis, start, stop, step)


@_view("select.int")
def select(site: Site, x: X, axis: int, index: int) -> X:
    expect(-x.shape[axis] <= index < x.shape[axis], "its index is out of range")
    return moved(x, axis, 0)[index]


@_view("unbind.int")
def _unbind(site: Site, x: X, axis: int) -> list[X]:
    return [select(site, x, axis, at) for at in range(x.shape[axis])]


@_view("split_with_sizes unsafe_split_with_sizes")
def _split(site: Site, x: X, sizes: list[int], axis: int) -> list[X]:
    return [sliced(x, axis, *span) for span in pairwise(accumulate(sizes, initial=0))]


@translates("split.Tensor unsafe_split.Tensor")
def _split_evenly(site: Site, x: X, size: int, axis: int) -> list[X]:
    return [sliced(x, axis, start, start + size) for start in (at * size for at in range(-(-x.shape[axis] // size)))]


@translates("diagonal")
def diagonal(site: Site, x: X, offset: int, first: int, second: int) -> X:
    x = sliced(x, second if offset > 0 else first, abs(offset), None)
    rest, size = without_axes(x, [first, second]), min(x.shape[first], x.shape[second])
    return x.viewed((*rest.shape, size), (*rest.strides, x.strides[first] + x.strides[second]))


@translates("unfold")
def _unfold(site: Site, x: X, axis: int, size: int, step: int) -> X:
    if not x.shape:
        return at_least_1d(x)
    starts = sliced(x, axis, 0, x.shape[axis] - size + 1, step)
    return x.viewed((*starts.shape, size), (*starts.strides, x.strides[axis]))
