"""Removes dead code and common subexpressions."""

from collections.abc import Iterable
from typing import Any

from fuelcpu._compiler.ir import Graph, Kind, Node, Value
from fuelcpu._compiler.lower import COPY
from fuelcpu._compiler.passes.rewriter import Rewriter, Rule


def drop_dead(graph: Graph, wanted: Iterable[Value] = ()) -> None:
    """Dead code elimination. Keeps nodes that affect a result, an argument or a `wanted` value, or may raise."""
    needed, kept = {x.buffer for x in wanted}, []
    for node in reversed(graph.nodes):
        if (dest := node.written) is None:
            stays = node.call.may_fail or any(x.buffer in needed for x in node.results)
        else:
            stays = dest.buffer in needed or dest.buffer.kind is not Kind.TEMPORARY or node.op is not COPY
        if stays:
            kept.append(node)
            needed.update([x.buffer for x in node.reads])
            if dest and node.op is COPY and dest.is_whole and node.reads[0].buffer is not dest.buffer:
                needed.discard(dest.buffer)  # What it held before does not matter.
    graph.nodes = kept[::-1]


def rewrite(graph: Graph, rule: Rule) -> None:
    """Applies a rule to each node, and drops what that leaves dead."""
    if Rewriter(graph).walk(rule):
        drop_dead(graph)


def drop_common_subexpressions(graph: Graph) -> None:
    """Common subexpression elimination. Nodes that touch a buffer which is written in place are left alone."""
    first: dict[Any, Node] = {}

    def earlier_results(_: Rewriter, node: Node) -> Any:
        if any(x.buffer.root in graph.written for x in (*node.reads, *node.results)):
            return None
        earlier = first.setdefault((node.call, *node.reads), node)
        return None if earlier is node else (*earlier.results,)

    rewrite(graph, earlier_results)
