"""Splits a call into independent smaller calls, so that a rule's float64 temporaries stay small beside the data."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, is_weight

_LEAST_BYTES = 2 << 20


class _Cut(NamedTuple):
    """One axis along which a call can be split."""

    units: int
    """The most pieces that the axis can be split into."""
    result_axis: int
    axes: dict[str, int]
    """The axis to split in each operand, by name. An axis that is longer than `units` is split in proportion."""


class Piece(NamedTuple):
    """One of the smaller calls. `spans` has its start and stop along each cut, and is empty if nothing was split."""

    given: Arguments
    spans: list[tuple[_Cut, int, int]]

    def place(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Returns the index of this piece's result within a whole result of that shape."""
        return _index(shape, [(cut.result_axis, cut.units, start, stop) for cut, start, stop in self.spans])


def _index(shape: tuple[int, ...], spans: Iterable[tuple[int, int, int, int]]) -> tuple[Any, ...]:
    index = [slice(0, size) for size in shape]
    for axis, units, start, stop in spans:
        index[axis] = slice(shape[axis] * start // units, shape[axis] * stop // units)
    return (*index, ...)


def data_bytes(values: Iterable[Any]) -> int:
    return sum(data_bytes(x._parts) if is_weight(x) else getattr(x, "nbytes", 0) for x in values)


def _broadcast_cuts(shapes: dict[str, Any], axes: Iterable[int]) -> Iterator[_Cut]:
    for axis in axes:
        sizes = {name: shape[axis] for name, shape in shapes.items() if len(shape) >= -axis and shape[axis] != 1}
        if len({*sizes.values()}) == 1:
            yield _Cut(max(sizes.values()), axis, dict.fromkeys(sizes, axis))


def _attention_cuts(shapes: dict[str, Any]) -> Iterator[_Cut]:
    mask = (1, 1, 1, 1, *shapes.get("mask", ()))
    for axis, vectors in enumerate([["k_len"], ["alibi_slopes", "sinks"]]):
        axes = dict.fromkeys(shapes.keys() & {"q", "k", "v", "grad"}, axis)
        axes |= {name: 0 for name in vectors if math.prod(shapes.get(name, ())) > 1}
        yield _Cut(shapes["k"][axis], axis, axes | ({"mask": axis - 4} if mask[axis - 4] > 1 else {}))


def _cuts(given: Arguments, shapes: dict[str, Any]) -> Iterator[_Cut]:
    """Yields the ways in which this op's call can be split."""
    op, definition, rank = given.op, given.definition, max(map(len, shapes.values()), default=0)
    first = next(iter(shapes), "")
    shape: tuple[int, ...] = shapes.get(first, ())
    bias = {"bias": 0} if "bias" in shapes else {}
    if any(type(given[name]) in (list, tuple) for name in [*definition.operands, "k_len"] if name in given):
        return
    if definition.elementwise:
        yield from _broadcast_cuts(shapes, range(-rank, 0))
    elif op in ("softmax", "log_softmax", "cumsum", "sum", "mean"):
        along = normalize_axis_tuple(range(rank) if given["axis"] is None else given["axis"], rank)
        kept = [axis for axis in range(rank) if axis not in along]
        for at, axis in enumerate(kept):
            yield _Cut(shape[axis], axis if given.get("keepdims", True) else at, {first: axis})
    elif op == "cross_entropy_backward":
        yield from (_Cut(size, axis, dict.fromkeys(shapes, axis)) for axis, size in enumerate(shape[:-1]))
    elif definition.family == "rows" and op != "cross_entropy" and "positions" not in shapes:
        yield from _broadcast_cuts(shapes, range(-rank, -1))
    elif op == "linear":
        yield _Cut(shapes["w"][0], -1, {"w": 0} | bias | ({"residual": -1} if "residual" in shapes else {}))
        yield from _broadcast_cuts(
            {name: shapes[name] for name in shapes.keys() & {"x", "residual"}}, range(-len(shape), -1)
        )
    elif op in ("matmul", "fused_linear") and min(len(shape), len(shapes["b"])) > 1:
        yield from [_Cut(shape[-2], -2, {"a": -2}), _Cut(shapes["b"][-1], -1, {"b": -1} | bias)]
        yield from _broadcast_cuts(shapes, range(-rank, -2))
    elif op in ("attention", "attention_backward"):
        yield from _attention_cuts(shapes)
    elif op in ("conv1d", "conv2d", "conv_transpose2d", "batch_norm", "group_norm") and given.get("layout") is None:
        yield _Cut(shape[0], 0, {first: 0})


def _part(x: Any, spans: list[tuple[int, int, int, int]]) -> Array:
    index = _index(x.shape, spans)
    return ops.index_select(x, np.arange(x.shape[0])[index[0]]) if is_weight(x) else x[index]


def pieces(given: Arguments, result_size: int, most_bytes: int) -> Iterator[Piece]:
    """Splits the call into as few pieces as keep a rule's memory under `most_bytes`, or as nearly as the op allows."""
    shapes = {name: x.shape for name, x in given.items() if isinstance(x, np.ndarray) or is_weight(x)}
    cuts = [cut for cut in _cuts(given, shapes) if cut.units > 1]
    per_operand, per_result = (28, 80) if given.definition.family == "products" else (56, 56)
    if given.op in ("sum", "mean"):
        per_operand, per_result = 24, 250

    def cost(counts: list[int]) -> float:
        shares = ([n for n, cut in zip(counts, cuts, strict=True) if name in cut.axes] for name in shapes)
        operands = sum(math.prod(shape) / math.prod(n) for shape, n in zip(shapes.values(), shares, strict=True))
        return per_operand * operands + per_result * result_size / math.prod(counts)

    counts = [1] * len(cuts)
    while cost(counts) > max(most_bytes, _LEAST_BYTES):
        finer = [[*counts[:at], min(2 * counts[at], cut.units), *counts[at + 1 :]] for at, cut in enumerate(cuts)]
        if cost(best := min(finer, key=cost, default=counts)) > 0.9 * cost(counts):
            break
        counts = best
    used = [(cut, count) for cut, count in zip(cuts, counts, strict=True) if count > 1]
    for spans in itertools.product(
        *([(cut, cut.units * at // n, cut.units * (at + 1) // n) for at in range(n)] for cut, n in used)
    ):
        cut_up = {
            name: [(cut.axes[name], cut.units, *span) for cut, *span in spans if name in cut.axes] for name in shapes
        }
        part = given.changed(**{name: _part(given[name], its) for name, its in cut_up.items() if its})  # type: ignore[arg-type]
        part.declared, part.whole = given.dtype, given.whole or given
        yield Piece(part, list(spans))
