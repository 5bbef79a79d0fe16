"""Patterns of ops. A string captures anything, a number matches itself, and a list is a choice."""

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
    """The nodes that it passes through, from the last."""

    def __getitem__(self, name: Any) -> Any:
        return self.captured[name]


def is_like(x: Any, other: Value, last_axes: int | None = None) -> bool:
    """Whether x has the other's type and shape, or the last axes of that shape."""
    return type(x) is Value and x.dtype == other.dtype and always_equal(x.shape, other.shape[-(last_axes or 0) :])


def is_last_axis(axis: Any, x: Value) -> bool:
    return x.ndim > 0 and axis in (-1, x.ndim - 1, (-1,), (x.ndim - 1,))


def _maker(rewriter: Rewriter, x: Any) -> Node | None:
    """A mean over the last axis counts only if that axis is kept, or has been put back."""
    node = rewriter.maker(x)
    if node and node.op.name == "mean" and is_last_axis(node.arguments["axis"], node.reads[0]):
        return node if x.is_whole and always_equal(x.shape, (*node.reads[0].shape[:-1], 1)) else None
    return rewriter.maker_of_whole(x)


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
        yield from _node_matches(rewriter, pattern, _maker(rewriter, x), found)
    elif (number := rewriter.number(x)) is not None and abs(number) < 1e30:
        held = np.float64 if found.steps[0].result.dtype == F64 else np.float32
        if held(number) == held(pattern):
            yield found


def matches(rewriter: Rewriter, patterns: list[Op], node: Node) -> Iterator[Match]:
    """The ways in which the node is a pattern of floats of one type, with an "x" that is like its result.

    Not if a step on the way is needed elsewhere.
    """
    if is_float(node.result.dtype):
        for pattern in patterns:
            for found in _node_matches(rewriter, pattern, node, Match({}, ())):
                if is_like(found["x"], node.result) and rewriter.are_private(found.steps, node):
                    yield found
