"""Analyses masks that compare ranges of positions, such as `arange(keys) <= arange(queries)[:, None] + past`."""

import math
from typing import Any, NamedTuple

from fuelcpu._compiler.arrays import BOOL, I64, unbroadcast
from fuelcpu._compiler.ir import Node, Value
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.sizes import always_at_least, always_equal

_SWAPS_AND_SLACK = {"le": (False, 0), "lt": (False, 1), "ge": (True, 0), "gt": (True, 1)}
ABSORBING = -1e30  # Adding a score to a number this low leaves the number unchanged, so it masks the score.


class IndexRange(NamedTuple):
    """The `count` integers from `start` on, along an axis that is counted from the end. A scalar has no axis."""

    start: Any
    count: Any = 1
    axis: int | None = None


def _range_of(rewriter: Rewriter, x: Any) -> IndexRange | None:
    """The range of consecutive integers that x is known to hold, or None."""
    if type(x) is not Value:
        return IndexRange(x) if type(x) is int else None
    long_axes = [axis - x.ndim for axis in range(x.ndim) if x.shape[axis] != 1 and x.strides[axis]]
    if x.dtype != I64 or len(long_axes) > 1 or any(not always_equal(x.strides[axis], x.itemsize) for axis in long_axes):
        return None
    if not (node := rewriter.producer(x)):
        return None if long_axes or (number := rewriter.number(x)) is None else IndexRange(number)
    given = node.arguments
    if node.op.name == "arange" and always_equal(given["step"], 1) and not isinstance(given["start"], float):
        start = given["start"]
    elif node.op.name == "add" and (a := _range_of(rewriter, given["a"])) and (b := _range_of(rewriter, given["b"])):
        if (a.axis and b.axis) or not always_equal(a.count * b.count, node.result.size):
            return None
        start = a.start + b.start
    else:
        return None
    start += x.offset // x.itemsize
    return IndexRange(start, x.shape[long_axes[0]], long_axes[0]) if long_axes else IndexRange(start)


def _ordering(rewriter: Rewriter, node: Node) -> tuple[IndexRange, IndexRange] | None:
    """Expresses a comparison of two ranges as `low <= high`, and returns those two. None for any other node."""
    if node.op.name not in _SWAPS_AND_SLACK:
        return None
    swaps, slack = _SWAPS_AND_SLACK[node.op.name]
    low, high = (_range_of(rewriter, node.arguments[name]) for name in ("ba" if swaps else "ab"))
    return (low._replace(start=low.start + slack), high) if low and high else None


def is_always_true(rewriter: Rewriter, node: Node) -> bool:
    sides = _ordering(rewriter, node)
    return bool(sides and always_at_least(sides[1].start, sides[0].start + sides[0].count - 1))


def _diagonal(rewriter: Rewriter, node: Node, queries: int, keys: int) -> Any:
    """Returns d if the node's mask lets query i see exactly the keys up to i + d. Otherwise None."""
    if not always_equal((1, 1, *node.result.shape)[-2:], (queries, keys)):
        return None
    if node.op.name == "tril":
        return node.arguments["diagonal"] if rewriter.number(node.reads[0]) else None
    sides = _ordering(rewriter, node)
    if sides and sides[0].axis == -1 and sides[1].axis == (None if always_equal(queries, 1) else -2):
        return sides[1].start - sides[0].start
    return None


class Visibility(NamedTuple):
    """A bool mask, split into a causal part and other conditions."""

    align: str | None
    """The `align` option of attention for the causal part, or None if there is no such part."""
    flags: list[Value]
    """What else must be true for a key to be seen."""


def visibility(rewriter: Rewriter, mask: Value, queries: int, keys: int) -> Visibility:
    """Splits a bool mask at its `logical_and`s, finds a causal term, and drops the terms that are always true."""
    align, flags, waiting = None, [], [mask]
    while waiting:
        node = rewriter.producer_of_whole(term := unbroadcast(waiting.pop()))
        diagonal = _diagonal(rewriter, node, queries, keys) if node and not align else None
        if diagonal is not None and always_equal(diagonal, 0):
            align = "top_left"
        elif diagonal is not None and always_equal(diagonal, keys - queries) and always_at_least(diagonal, 0):
            align = "bottom_right"
        elif node and node.op.name == "logical_and" and [x.dtype for x in node.reads] == [BOOL, BOOL]:
            waiting += node.reads
        elif not rewriter.number(term):
            flags.append(term)
    return Visibility(align, flags)


def as_flags(rewriter: Rewriter, mask: Value, queries: int, keys: int) -> Value:
    """Turns an additive mask `where(condition, 0, -inf)` into its bool condition. Any other mask is returned as it is.

    A hugely negative finite number counts as -inf if the condition cannot hide a whole row.
    """
    node = rewriter.producer_of_whole(unbroadcast(mask))
    if mask.dtype == BOOL or not node or node.op.name != "where" or node.reads[0].dtype != BOOL:
        return mask
    seen, hidden = (rewriter.number(node.arguments[name]) for name in "ab")
    if seen != 0 or hidden is None or not hidden <= ABSORBING:
        return mask
    is_same = hidden == -math.inf or not visibility(rewriter, node.reads[0], queries, keys).flags
    return node.reads[0] if is_same else mask
