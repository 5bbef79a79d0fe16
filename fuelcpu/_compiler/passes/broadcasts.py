"""Moves broadcasts after elementwise ops, so that repeats are computed once, and simplifies constant masks."""

from typing import Any

from fuelcpu._compiler.arrays import BOOL, constant, expanded, unbroadcast
from fuelcpu._compiler.ir import Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.masks import is_always_true
from fuelcpu._compiler.passes.rewriter import Rewriter


def broadcasts_freely(node: Node) -> bool:
    """Whether the node is elementwise, with its result's shape found by broadcasting all of its operands.

    `masked_fill` is the one exception among elementwise ops: its result has the shape of its first operand.
    """
    return node.op.elementwise and node.op.name != "masked_fill"


def _compacted(rewriter: Rewriter, node: Node) -> Any:
    if not broadcasts_freely(node) or not node.result.size:
        return None
    if node.result.dtype == BOOL and is_always_true(rewriter, node):
        return expanded(constant(True, BOOL), node.result.shape)
    if node.op.name == "logical_and" and [x.dtype for x in node.reads] == [BOOL, BOOL]:
        for neutral, other in (node.reads, node.reads[::-1]):
            if rewriter.number(neutral):
                return expanded(other, node.result.shape)
    if node.op.name == "where" and (flag := rewriter.number(node.reads[0])) is not None:
        chosen = [*node.arguments.values()][1 if flag else 2]
        if type(chosen) is Value and chosen.dtype == node.result.dtype:
            return expanded(chosen, node.result.shape)
    smaller = {name: unbroadcast(x) for name, x in node.arguments.items() if type(x) is Value and unbroadcast(x) != x}
    return expanded(rewriter.repeat(node, **smaller), node.result.shape) if smaller else None


def compact_broadcasts(graph: Graph) -> None:
    rewrite(graph, _compacted)
