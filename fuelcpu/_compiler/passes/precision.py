"""Packs constant weights, and decides which of them the `precision` option may quantise.

Each layer is judged before any are merged, by these rules:

- Only a weight that comes from a learned parameter is quantised. Any other constant, such as a table of frequencies or
  a Fourier basis, stays exact.
- A linear layer whose result becomes an angle stays exact, since a sine turns a relative error into an absolute one.
- A layer whose result is ranked, as a router's is, is marked `decides_choice` for `packing.formats_for`.
- A deep model's first layer, and the layers whose results the caller gets, are marked `is_outer`.
- A deep model's first convolution stays exact. A raw signal can have a large constant part, which its filters cancel.

A result "becomes an angle" or "is ranked" if it reaches such an op without passing through another product.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._compiler import packing, weights
from fuelcpu._compiler.builder import Builder
from fuelcpu._compiler.evaluation import evaluate, key_of
from fuelcpu._compiler.ir import Buffer, External, Graph, Kind, Node, Value, Weight
from fuelcpu._compiler.lower import COPY, with_arguments
from fuelcpu._compiler.passes.cleanup import drop_dead
from fuelcpu._compiler.passes.products import CONV, LINEAR
from fuelcpu._core.conv_geometry import parse_layout
from fuelcpu._core.dtypes import Array
from fuelcpu._core.sizes import Symbols
from fuelcpu.ops._tracing import tracing

DEEP_MODEL_LAYERS = 8
"""The number of layers from which a model counts as deep."""
# Our ops, and those that a front end may run as external steps with names such as "aten.polar".
_PERIODIC = {"sin", "cos", "rem", "tan", "polar", "remainder", "fmod"}
_RANKING = {"top_k", "route", "argmax", "argmin", "topk", "sort", "argsort", "kthvalue"}
_USES: dict[str, packing.Use] = {
    "linear": "layer",
    "grouped_linear": "experts",
    "conv2d": "filters",
    "conv1d": "filters",
    "integer_linear": "layer",
    "lstm": "recurrent",
    "gru": "recurrent",
}
_PRODUCTS = (*_USES, "matmul", "attention", "conv_transpose2d")


class Choice(NamedTuple):
    """How a weight is used, and the formats in which it may be packed."""

    use: packing.Use
    formats: tuple[str, ...]
    """Narrowest first. If there are none, the weight's values stay exact."""


Formats = dict[Buffer, Choice]
"""The choice for each product whose weight is to be packed, by the buffer of the product's result."""


def _weight_name(node: Node) -> str:
    return next(name for name, role in node.op.roles.items() if role == "weight")


def _use_of_weight(graph: Graph, node: Node) -> packing.Use | None:
    """How the node uses its weight, or None unless that weight is a constant that is yet to be packed."""
    name = node.op.name
    if name not in (*_USES, "index_select") or node.result.buffer in graph.recipes:
        return None
    weight = node.arguments[_weight_name(node)]
    parts = weight.parts if type(weight) is Weight else [weight]
    if (type(weight) is Weight and weight.coding.packed) or not all(type(x) is Value and x.size for x in parts):
        return None
    if not graph.is_constant(parts) or (name == "conv2d" and parse_layout(node.arguments["layout"])[1] != (0, 1, 2, 3)):
        return None
    if name == "index_select":  # A quantised table is packed, so that one which is tied to a layer is held once.
        return "layer" if type(weight) is Weight and node.fused != ("unpack",) else None
    return "pointwise" if name == "linear" and node.fused[:1] in (("conv2d",), ("conv_transpose2d",)) else _USES[name]


def _flow_key(x: Value) -> Hashable:
    """Identifies a value in the data flow: by its slot if it has one, as external steps do, and else by its buffer."""
    return x.buffer if x.buffer.slot is None else x.buffer.slot


def _inputs_and_outputs(node: Node) -> tuple[list[Hashable], list[Hashable]]:
    if type(node.call) is External:
        return [*node.call.step.slots], [node.call.step.result]
    return [*map(_flow_key, node.reads)], [*map(_flow_key, [node.written] if node.written else node.results)]


def _values_reaching(graph: Graph, ends: set[str]) -> set[Hashable]:
    """The values that reach one of the ops named in `ends` without passing through a product."""
    found: set[Hashable] = set()
    for node in reversed(graph.nodes):
        inputs, outputs = _inputs_and_outputs(node)
        if not ends.isdisjoint(node.name.split(".")) or (
            node.op.name not in _PRODUCTS and not found.isdisjoint(outputs)
        ):
            found.update(inputs)
    return found


def _learned(graph: Graph) -> set[Buffer]:
    """The buffers that are learned parameters, or that are computed from one."""
    found = graph.parameters.copy()
    for node in graph.nodes:
        if any(x.buffer in found for x in node.reads):
            found.update(x.buffer for x in node.results)
    return found


def _outer_layers(graph: Graph) -> set[Buffer]:
    """The results of a deep model's first and last layers. Empty for a shallow model.

    Every other layer takes in the first one's errors, and nothing averages out the last one's.
    """
    depths: dict[Hashable, int] = {}
    for node in graph.nodes:
        inputs, outputs = _inputs_and_outputs(node)
        depths |= dict.fromkeys(outputs, max((depths.get(x, 0) for x in inputs), default=0) + (node.op is LINEAR))
    if max(depths.values(), default=0) < DEEP_MODEL_LAYERS:
        return set()
    copies = [node for node in graph.nodes if node.op is COPY and node.reads[1].buffer.kind is Kind.RESULT]
    first = {node.result.buffer for node in graph.nodes if node.op is LINEAR and depths[node.result.buffer] == 1}
    return first | {node.reads[0].buffer for node in copies}


def _stems(graph: Graph) -> set[Buffer]:
    """The results of a deep model's first convolutions, which are those that no product comes before."""
    mixed, stems, products = set[Hashable](), set[Buffer](), 0
    for node in graph.nodes:
        inputs, outputs = _inputs_and_outputs(node)
        is_product, is_raw = node.op.name in _PRODUCTS, mixed.isdisjoint(inputs)
        mixed.update(outputs if is_product or not is_raw else ())
        stems.update([node.result.buffer] if node.op is CONV and is_raw else ())
        products += is_product
    return stems if products >= DEEP_MODEL_LAYERS else set()


def choose_formats(graph: Graph, precision: str | None) -> Formats:
    """Applies this module's rules to each product that has a constant weight."""
    uses = {node: use for node in graph.nodes if (use := _use_of_weight(graph, node))}
    if precision is None:
        return {node.result.buffer: Choice(use, ()) for node, use in uses.items()}
    learned, outer, stems = _learned(graph), _outer_layers(graph), _stems(graph)
    angles, ranked = _values_reaching(graph, _PERIODIC), _values_reaching(graph, _RANKING)

    def formats(node: Node, use: packing.Use) -> tuple[str, ...]:
        weight, result = node.arguments[_weight_name(node)], node.result.buffer
        if type(weight) is not Value or weight.buffer not in learned or node.op.name == "conv1d":
            return ()
        if result in stems or (use == "layer" and result in angles):
            return ()
        place = {"decides_choice": result in ranked, "is_outer": result in outer}
        return packing.formats_for(precision, use, weight.shape, **place)

    return {node.result.buffer: Choice(use, formats(node, use)) for node, use in uses.items()}


def _packed(graph: Graph, weight: Any, choice: Choice) -> PackedWeight:
    def pack() -> PackedWeight:
        with tracing(None):
            if type(weight) is Weight:
                return PackedWeight(QuantizedWeight._of(weight.coding, *(evaluate(graph, x) for x in weight.parts)))
            return packing.packed(evaluate(graph, weight), *choice)

    coding, parts = weight if type(weight) is Weight else (choice, [weight])
    return weights.derived((coding, *(key_of(graph, x) for x in parts)), pack)


def packed_constant(array: Array, choice: Choice) -> packing.StoredWeight:
    """Packs a weight outside any graph. Graphs that pack the same values in the same way share the result."""
    if choice.use == "table":
        return packing.as_table(array, choice.formats)
    return _packed(Graph("", Symbols(()), 0), Value.holding(array), choice)


def pack_weights(graph: Graph, formats: Formats) -> None:
    builder = Builder(graph)
    for at, node in enumerate(graph.nodes):
        if node.results and (choice := formats.get(node.result.buffer)):
            name = _weight_name(node)
            graph.nodes[at] = with_arguments(
                node, **{name: builder.weight(_packed(graph, node.arguments[name], choice))}
            )
    drop_dead(graph)


def narrow_attention(graph: Graph, precision: str | None) -> None:
    """Lets attention compute in 16 bits, if a precision is set."""
    for at, node in enumerate(graph.nodes if precision else ()):
        if node.op.name == "attention":
            graph.nodes[at] = with_arguments(node, precision="int16" if precision == "int16" else "bf16")
