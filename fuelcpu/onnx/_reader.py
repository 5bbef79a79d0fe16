"""Reads protobuf graphs into blocks: numbers values, sorts nodes, inlines functions, and lists what we lack."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._compiler import Value
from fuelcpu.onnx import _functions
from fuelcpu.onnx._errors import InvalidGraph, Unsupported
from fuelcpu.onnx._files import expect_text, protobuf_classes, read_tensor
from fuelcpu.onnx._interface import tensor_type_of
from fuelcpu.onnx._known import MOST_KNOWN
from fuelcpu.onnx._model import Block, Constants, Node
from fuelcpu.onnx._rules import RULES
from fuelcpu.onnx._types import NIBBLES, TYPE_CODES

OPSETS = range(7, 30)
MOST_DEPTH = 24
"""The deepest that subgraphs and functions may be nested."""
MOST_NODES = 1_000_000
"""The most nodes that a model may have once its functions are inlined."""

_PLAIN_ATTRIBUTES = {1: "f", 2: "i", 6: "floats", 7: "ints"}
_STRING, _TENSOR, _GRAPH, _STRINGS = 3, 4, 5, 8
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class _Context(NamedTuple):
    scope: MutableMapping[str, int | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any]
    """Inside a function, the attributes of the node that calls it."""
    depth: int


def _opsets(imports: Any) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.type == _GRAPH]


def _nested(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _nested(graph.node)


def _topologically_sorted(nodes: Sequence[Any]) -> Sequence[Any]:
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sources = {}
    for at, node in enumerate(nodes):
        inner = [*_nested([node])] if node.op_type in ("If", "Loop", "Scan") else [node]
        own = {name for each in inner[1:] for name in each.output}
        graphs = [graph for each in inner for graph in _subgraphs(each)] if len(inner) > 1 else []
        own.update(x.name for graph in graphs for x in (*graph.input, *graph.initializer))
        sources[at] = [
            producers[name] for each in inner for name in each.input if name in producers and name not in own
        ]
    if all(source < at for at, before in sources.items() for source in before):
        return nodes
    try:
        return [nodes[at] for at in TopologicalSorter(sources).static_order()]
    except CycleError as error:
        names = (nodes[at].name or nodes[at].op_type for at in error.args[1][:8])
        raise InvalidGraph(f"the graph has a cycle: {' -> '.join(names)}") from None


def _identity(source: int, output: int) -> Node:
    return Node("Identity", "", 0, [source], [output], {}, RULES["Identity"], {source})


def _without_dead(nodes: list[Node], outputs: list[int]) -> list[Node]:
    needed, kept = {*outputs}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed |= node.uses
    return kept[::-1]


class Reader:
    """Reads a ModelProto into a `Block` and its `Constants`.

    The session keeps the reader, because a function that defines an op is read only once its inputs' types are known.
    """

    def __init__(self, path: Path | None) -> None:
        self.constants, self._path = Constants(), path
        self._numbers, self._unsupported = count(), dict[str, None]()
        self._nibbles: set[int] = set()
        """The 4-bit constants. They are widened to bytes, which is right only for the ops that dequantise."""
        self._functions: dict[tuple[str, str, str], Any] = {}

    def read(self, model: Any) -> Block:
        """Returns the model's main block, or raises an error that lists all we lack. Initializers are not inputs."""
        opsets = _opsets(model.opset_import)
        if opsets.get("", OPSETS[0]) not in OPSETS:
            self._unsupported[f"opset {opsets['']} (it has {OPSETS[0]} to {OPSETS[-1]})"] = None
        for info in (*model.graph.input, *model.graph.output):
            if tensor := tensor_type_of(info):
                self._check_type(tensor.elem_type)
            else:
                self._unsupported[f"the kind of value that {info.name!r} is"] = None
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        if self._functions and self._inlined_size(model.graph.node, {}, 0) > MOST_NODES:
            raise InvalidGraph(f"its functions expand to over {MOST_NODES} nodes")
        block = self._graph(model.graph, _Context({}, opsets, {}, 0))
        self._functions = {}  # They would keep the whole message alive.
        self._raise_if_unsupported()
        return block

    def expansion(self, node: Node, function: Any) -> Block:
        """Returns a block that computes the node's outputs by inlining a FunctionProto."""
        attributes = {x.name: x for x in protobuf_classes().NodeProto.FromString(node.definition).attribute}
        nodes: list[Node] = []
        results = self._inline(function, node.inputs, attributes, _Context({}, {"": node.opset}, {}, 0), nodes)
        self._raise_if_unsupported()
        return self._inline_block(nodes, results, node.outputs)

    def _raise_if_unsupported(self) -> None:
        lacking, self._unsupported = self._unsupported, {}
        if lacking:
            raise Unsupported(f"the model needs what fuelcpu lacks: {'; '.join(lacking)}")

    def _check_type(self, code: int) -> bool:
        """Returns whether we support an element type, and notes it for the error if not."""
        if code not in TYPE_CODES:
            kinds = protobuf_classes().TensorProto.DataType
            self._unsupported[f"the type {kinds.Name(code).lower() if code in kinds.values() else code}"] = None
        return code in TYPE_CODES

    def _inlined_size(self, nodes: Any, known: dict[Any, int], depth: int) -> int:
        if depth > MOST_DEPTH:
            raise InvalidGraph(f"its functions call each other in a circle, or over {MOST_DEPTH} deep")
        keys = [(node.domain, node.op_type, node.overload) for node in _nested(nodes)]
        for key in keys:
            if key in self._functions and key not in known:
                known[key] = self._inlined_size(self._functions[key].node, known, depth + 1)
        return sum(known.get(key, 0) + 1 for key in keys)

    def _tensor(self, tensor: Any) -> Any:
        is_known = tensor.data_type in NIBBLES or self._check_type(tensor.data_type)
        return read_tensor(tensor, self._path) if is_known else np.zeros(())

    def _constant(self, array: Any, code: int = 0) -> int:
        self.constants.given[value := next(self._numbers)] = array
        if code in NIBBLES:
            self._nibbles.add(value)
        if array.size > MOST_KNOWN:
            self.constants.given[value] = held = Value.holding(array)
            self.constants.parameters.add(held.buffer)
        return value

    def _look_up(self, name: str, context: _Context) -> int | None:
        if name and name not in context.scope:
            raise InvalidGraph(f"{name!r} is used, but no input, initializer or node makes it")
        return context.scope[name] if name else None

    def _graph(self, graph: Any, context: _Context) -> Block:
        if graph.sparse_initializer:
            raise Unsupported("the model needs what fuelcpu lacks: sparse initializers")
        own = {tensor.name: self._constant(self._tensor(tensor), tensor.data_type) for tensor in graph.initializer}
        inputs = {info.name: next(self._numbers) for info in graph.input if info.name not in own}
        scope: dict[str, int | None] = {**own, **inputs}
        context = context._replace(scope=ChainMap(scope, context.scope) if context.scope else scope)
        nodes: list[Node] = []
        self._add_all(graph.node, context, nodes)
        outputs = [value for info in graph.output if (value := self._look_up(info.name, context)) is not None]
        if len(outputs) < len(graph.output):
            raise InvalidGraph("an output of a graph has no name")
        tensors = [info.type.tensor_type for info in graph.output]
        declared = [(x.elem_type, [max(dim.dim_value, 0) for dim in x.shape.dim]) for x in tensors]
        return Block(_without_dead(nodes, outputs), [*inputs.values()], outputs, declared)

    def _inline(
        self, function: Any, inputs: list[Any], attributes: dict[str, Any], context: _Context, nodes: list[Node]
    ) -> list[int | None]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opsets = {**context.opsets, **_opsets(function.opset_import)}
        self._add_all(function.node, _Context(scope, opsets, defaults | attributes, context.depth + 1), nodes)
        return [scope.get(name) for name in function.output]

    def _inline_block(self, nodes: list[Node], results: Sequence[Any], outputs: Sequence[Any]) -> Block:
        """Returns a block that runs inside the enclosing one, and assigns its `results` to that block's `outputs`."""
        pairs = [(result, output) for result, output in zip(results, outputs, strict=False) if output is not None]
        if len(results) < len(outputs) or any(result is None for result, _ in pairs):
            raise InvalidGraph(f"a subgraph or a function does not make all {len(outputs)} outputs of its node")
        copies = [_identity(*pair) for pair in pairs]
        return Block(_without_dead(nodes + copies, [output for _, output in pairs]), [], [])

    def _attribute(self, attribute: Any, context: _Context) -> Any:
        if (field := _PLAIN_ATTRIBUTES.get(kind := attribute.type)) is not None:
            return getattr(attribute, field) if len(field) == 1 else getattr(attribute, field)[:]
        if kind == _STRING:
            return attribute.s.decode(errors="replace")
        if kind == _STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        if kind == _GRAPH:
            return self._graph(attribute.g, context._replace(depth=context.depth + 1))
        if kind != _TENSOR:
            self._unsupported[f"the kind of attribute that {attribute.name!r} is"] = None
        return self._tensor(attribute.t) if kind == _TENSOR else np.zeros(())

    def _add_all(self, protos: Any, context: _Context, nodes: list[Node]) -> None:
        if context.depth > MOST_DEPTH:
            raise InvalidGraph(f"its subgraphs and functions are nested over {MOST_DEPTH} deep")
        seen: dict[Any, Node] = {}
        for proto in _topologically_sorted([*protos]):
            results = self._add(proto, context, nodes, seen)
            context.scope.update(zip(proto.output, results, strict=False))

    def _add(self, proto: Any, context: _Context, nodes: list[Node], seen: dict[Any, Node]) -> Sequence[int | None]:
        """Reads one NodeProto, and returns the numbers of its outputs.

        A function call is inlined, and a pure node whose inputs are all constant goes to `constants` instead of
        `nodes`.
        """
        named = {x.name: context.attributes.get(x.ref_attr_name) if x.ref_attr_name else x for x in proto.attribute}
        given = {name: x for name, x in named.items() if x is not None}
        expect_text(proto.op_type, proto.domain, proto.name, *given)
        inputs, domain = [self._look_up(name, context) for name in proto.input], proto.domain.removeprefix("ai.onnx")
        op = f"{proto.domain}:{proto.op_type}" if domain else proto.op_type
        function = self._functions and self._functions.get((proto.domain, proto.op_type, proto.overload))
        if function and op not in RULES:
            return self._inline(function, inputs, given, context, nodes)
        attributes = {name: self._attribute(x, context) for name, x in given.items()}
        if op == "Identity" and len(inputs) == 1:
            return inputs
        if op == "Constant" and len(attributes) == 1:
            code = given["value"].t.data_type if "value" in given else 0
            return [self._constant(self._literal(*attributes.popitem()), code)]

        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [next(self._numbers) if name else None for name in proto.output]
        opset, uses = context.opsets.get(domain and proto.domain, 1), {x for x in inputs if x is not None}
        node = Node(op, proto.name, opset, inputs, outputs, attributes, rule := RULES.get(op), uses)
        for name in attributes.keys() & _TYPE_ATTRIBUTES:
            if type(attributes[name]) is int and attributes[name]:
                self._check_type(attributes[name])
        if op.endswith("GatherBlockQuantized") and not self._nibbles.isdisjoint(inputs[:1]):
            attributes["bits"] = 0  # Its rule must know that each byte now holds one code.
        elif not uses.isdisjoint(self._nibbles) and not op.endswith("DequantizeLinear"):
            self._unsupported[f"{op} on 4-bit integers"] = None
        problems = rule.problems(node) if rule else [op]
        if (problems or (rule and rule.may_decline)) and not any(type(x) is Block for x in attributes.values()):
            node.definition = _functions.definition_of(proto, given, inputs)
        if problems:
            node.rule = rule = None
            if not (node.definition and _functions.has_function(node)):
                self._unsupported |= dict.fromkeys(problems)
        outputs = self._without_invariants(node) if op == "Loop" and rule else outputs
        self._adopt_subgraphs(node)
        if rule and rule.is_pure and not rule.may_decline and all(x in self.constants for x in node.uses):
            self.constants.producers |= {x: node for x in outputs if x is not None}
        elif op == "NonZero" and seen.setdefault((op, *inputs), node) is not node:
            return seen[op, *inputs].outputs  # Each one ends a plan, and exporters repeat them.
        else:
            nodes.append(node)
        return outputs

    def _literal(self, name: str, value: Any) -> Any:
        if name.startswith("value_string"):
            self._unsupported["the type string"] = None
            return np.zeros(())
        return np.asarray(value, {"value_f": np.float32, "value_i": np.int64}.get(name[:7]))

    def _without_invariants(self, loop: Node) -> list[int | None]:
        """Removes the loop-carried values that never change, as is common for weights. Returns all the outputs.

        The body reads those values from the enclosing scope instead.
        """
        body, outputs = loop.attributes["body"], loop.outputs.copy()
        if type(body) is not Block or not len(body.inputs) == len(loop.inputs) <= len(body.outputs) + 1:
            return outputs
        for at in reversed(range(2, min(len(loop.inputs), len(outputs) + 2))):
            if body.outputs[at - 1] == body.inputs[at] and (outer := loop.inputs[at]) is not None:
                copy = _identity(outer, body.inputs[at])
                if outer in self.constants:
                    self.constants.producers[body.inputs[at]] = copy
                else:
                    body.nodes.insert(0, copy)
                outputs[at - 2] = outer
                del loop.inputs[at], loop.outputs[at - 2], body.inputs[at], body.outputs[at - 1], body.declared[at - 1]
        return outputs

    def _adopt_subgraphs(self, node: Node) -> None:
        """Adds what a node's subgraphs read to its `uses`, and makes the branches of an `If` assign its outputs."""
        for name, block in node.attributes.items():
            if type(block) is Block:
                node.uses |= block.needs() - {*block.inputs}
                if node.op == "If":
                    node.attributes[name] = self._inline_block(block.nodes, block.outputs, node.outputs)
