"""Constant folding. What depends on constants alone is computed once, and graphs share it through `weights.derived`."""

from functools import partial
from itertools import chain

import numpy as np

from fuelcpu._compiler import weights
from fuelcpu._compiler.arrays import unbroadcast
from fuelcpu._compiler.evaluation import evaluate, key_of
from fuelcpu._compiler.ir import Buffer, Graph, Kind, Node, Value, form_of
from fuelcpu._compiler.passes.unpacking import UNPACK
from fuelcpu._core.native import span_of

_MOST_ADDED_ELEMENTS = 1 << 16
"""A result that outgrows its operands by more is computed in each call, so that plans stay small."""


def _foldable(graph: Graph) -> dict[Buffer, Node]:
    """The buffers that can be computed at compile time, each with the node that produces it."""
    found: dict[Buffer, Node] = {}
    for node in graph.nodes:
        has_recipe = node.results and node.result.buffer in graph.recipes and not node.call.out
        if not has_recipe or any(x.buffer in graph.written for x in node.results):
            continue
        if all(x.buffer.kind is Kind.CONSTANT or x.buffer in found for x in node.reads):
            given = sum(unbroadcast(x).size for x in node.reads)
            if node.result.size <= given + _MOST_ADDED_ELEMENTS or node.op is UNPACK:
                found |= {x.buffer: node for x in node.results}
    return found


def _make_constant(buffer: Buffer, data: np.ndarray) -> None:  # type: ignore[type-arg]
    buffer.kind, buffer.address, buffer.owner = Kind.CONSTANT, span_of(data)[0], data


def fold_constants(graph: Graph) -> None:
    """Removes the foldable nodes, and turns those of their results that are still read into constants.

    A borrowed constant that the remaining nodes read is copied.
    """
    foldable = _foldable(graph)
    folded = {*foldable.values()}
    read = {x.buffer for node in graph.nodes for x in node.reads}
    unread = [node.result.buffer for node in folded if read.isdisjoint(x.buffer for x in node.results)]
    graph.nodes = [node for node in graph.nodes if node not in folded]
    needed = {x.buffer for node in graph.nodes for x in node.reads}

    made = {}
    # An unread result is computed too, since doing so may raise an error.
    for buffer in chain(needed & foldable.keys(), unread):
        value = next(x for x in foldable[buffer].results if x.buffer is buffer)
        made[buffer] = weights.derived(key_of(graph, value), partial(evaluate, graph, value))
    for buffer in needed & graph.borrowed:
        whole = Value(buffer, form_of((buffer.nbytes,), np.dtype(np.uint8)))
        made[buffer] = weights.derived(("copy", key_of(graph, whole)), whole.array().copy)
    for buffer, data in made.items():
        _make_constant(buffer, data)
