"""Pattern matching on trees of ops.

A pattern is an `Op` whose arguments are patterns. A string captures any argument under that name, and must capture the
same argument wherever it is repeated. A number matches an equal constant, and a list matches any of its items. The
operands of `add` and `mul` match in either order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._compiler.arrays import F64, is_float
from fuelcpu._compiler.ir import Node, Value
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.sizes import always_equal

_COMMUTING = ("add", "mul")


class Op(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


def op(name: str) -> Callable[..., Op]:
    return lambda *arguments: Op(name, arguments)


add: Callable[..., Op] = op("add")
sub: Callable[..., Op] = op("sub")
mul: Callable[..., Op] = op("mul")
div: Callable[..., Op] = op("div")
power: Callable[..., Op] = op("pow")


@dataclass(frozen=True)
class Match:
    captured: dict[str, Any]
    steps: tuple[Node, ...]
    """The matched nodes, starting with the one that gives the final result."""

    def __getitem__(self, name: Any) -> Any:
        return self.captured[name]


def is_like(x: Any, other: Value, last_axes: int | None = None) -> bool:
    """Whether x is a value with the dtype and shape of `other`. With `last_axes`, x has only that many of the axes."""
    return type(x) is Value and x.dtype == other.dtype and always_equal(x.shape, other.shape[-(last_axes or 0) :])


def is_last_axis(axis: Any, x: Value) -> bool:
    return x.ndim > 0 and axis in (-1, x.ndim - 1, (-1,), (x.ndim - 1,))


def _producer(rewriter: Rewriter, x: Any) -> Node | None:
    """The node that produced all of x. A mean over the last axis counts only if that axis is kept or was put back."""
    node = rewriter.producer(x)
    if node and node.op.name == "mean" and is_last_axis(node.arguments["axis"], node.reads[0]):
        return node if x.is_whole and always_equal(x.shape, (*node.reads[0].shape[:-1], 1)) else None
    return rewriter.producer_of_whole(x)


def _node_matches(rewriter: Rewriter, pattern: Op, node: Node | None, found: Match) -> Iterator[Match]:
    if node and node.op.name == pattern.name and node.result.dtype == (*found.steps, node)[0].result.dtype:
        given = [*node.arguments.values()]
        for order in (given, given[::-1]) if pattern.name in _COMMUTING else (given,):
            ways = [Match(found.captured, (*found.steps, node))]
            for part, argument in zip(pattern.arguments, order, strict=False):
                ways = [further for way in ways for further in _matches(rewriter, part, argument, way)]
            yield from ways


def _matches(rewriter: Rewriter, pattern: Any, x: Any, found: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if found.captured.get(pattern, x) == x:
            yield Match(found.captured | {pattern: x}, found.steps)
    elif isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(rewriter, choice, x, found)
    elif isinstance(pattern, Op):
        yield from _node_matches(rewriter, pattern, _producer(rewriter, x), found)
    elif (number := rewriter.number(x)) is not None and abs(number) < 1e30:
        held = np.float64 if found.steps[0].result.dtype == F64 else np.float32
        if held(number) == held(pattern):
            yield found


def matches(rewriter: Rewriter, patterns: list[Op], node: Node) -> Iterator[Match]:
    """Yields each way in which one of the patterns matches the ops that end at `node`.

    All the matched ops must give the same float dtype, and the capture "x" must have the shape and dtype of the node's
    result. A match is skipped if one of its intermediate results is read elsewhere.
    """
    if is_float(node.result.dtype):
        for pattern in patterns:
            for found in _node_matches(rewriter, pattern, node, Match({}, ())):
                if is_like(found["x"], node.result) and rewriter.have_no_other_readers(found.steps, node):
                    yield found
