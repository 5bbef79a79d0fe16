"""Evaluates values that depend on constants alone, and gives them cache keys so that graphs can share the results."""

import hashlib
from typing import Any

from fuelcpu._compiler.ir import Buffer, Graph, Kind, Node, Position, Value, Weight
from fuelcpu._compiler.lower import call_body
from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import span_of
from fuelcpu.ops._tracing import tracing


def _ancestors(graph: Graph, value: Value) -> list[Node]:
    """The nodes that compute a constant value, in topological order."""
    ordered: dict[Node, None] = {}
    waiting = [value.buffer]
    while waiting:
        node = None if waiting[-1].kind is Kind.CONSTANT else graph.recipes[waiting[-1]]
        sources = [x.buffer for x in node.reads if x.buffer.kind is not Kind.CONSTANT] if node else []
        if missing := [buffer for buffer in sources if graph.recipes[buffer] not in ordered]:
            waiting += missing
        else:
            waiting.pop()
            ordered |= {node: None} if node else {}
    return [*ordered]


def evaluate(graph: Graph, value: Value) -> Array:
    """Computes a value by running its ops eagerly. `graph.is_constant(value)` must hold."""
    made: dict[Buffer, Array] = {}

    def argument(item: Any) -> Any:
        if type(item) is Value:
            if item.buffer.kind is Kind.CONSTANT:
                graph.consumed.add(item.buffer)
                return item.array()
            return item.form.at(span_of(made[item.buffer])[0] + item.offset, made[item.buffer])
        if type(item) is Position:
            return int(argument(item.value)) + item.addend
        if type(item) is Weight:
            return item.with_arrays(argument(item.parts))
        return tuple(map(argument, item)) if type(item) is tuple else item

    with tracing(None):
        for node in _ancestors(graph, value):
            results = call_body(node.op, [*map(argument, node.call.filled(node.reads))])
            for result, array in zip(node.results, results if type(results) is tuple else [results], strict=False):
                made[result.buffer] = array
    return argument(value)  # type: ignore[no-any-return]


def key_of(graph: Graph, value: Value) -> Any:
    """A cache key for a constant value. In any graph, the same ops on the same bytes give the same key."""
    made: dict[Buffer, Any] = {}

    def key(x: Value) -> Any:
        if is_given := x.buffer.kind is Kind.CONSTANT:
            graph.consumed.add(x.buffer)
        source = (x.buffer.digest, x.buffer.nbytes) if is_given else made[x.buffer]
        return source, x.offset, x.shape, x.strides, x.dtype

    for node in _ancestors(graph, value):
        spelling = repr((node.op.name, node.call.pattern, *map(key, node.reads)))
        digest = hashlib.sha1(spelling.encode(), usedforsecurity=False).digest()
        made |= {result.buffer: (digest, at) for at, result in enumerate(node.results)}
    return key(value)
