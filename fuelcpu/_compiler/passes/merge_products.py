"""Merges linear layers that share an input. One product reads that input once, and wakes the threads once."""

from collections import defaultdict
from itertools import accumulate
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.arrays import constant
from fuelcpu._compiler.ir import Buffer, Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.precision import Formats
from fuelcpu._compiler.passes.products import LINEAR
from fuelcpu._compiler.passes.rewriter import Rewriter


def _groups(graph: Graph, formats: Formats) -> list[list[Node]]:
    """Groups layers with the same input and activation, whose weights are constants that allow the same formats."""
    groups = defaultdict[Any, list[Node]](list)
    for node in graph.nodes:
        if node.op is LINEAR and (choice := formats.get(node.result.buffer)) and choice.use == "layer":
            x, w, bias, activation, residual = node.arguments.values()
            is_free = residual is None and graph.written.isdisjoint([x.buffer.root, node.result.buffer])
            if is_free and type(w) is Value and graph.is_constant(bias) and (bias is None or bias.dtype == w.dtype):
                groups[x, w.dtype, activation, choice].append(node)
    return [layers for layers in groups.values() if len(layers) > 1]


def merge_products(graph: Graph, formats: Formats) -> None:
    """Replaces each group with one layer, which takes the first layer's place in the graph and in `formats`."""
    group_of = {layers[0].result.buffer: layers for layers in _groups(graph, formats)}
    parts: dict[Buffer, Value] = {}

    def part_of_merged(rewriter: Rewriter, node: Node) -> Any:
        if layers := group_of.get(node.result.buffer):
            weights, biases = ([layer.arguments[name] for layer in layers] for name in ("w", "bias"))
            pairs = zip(weights, biases, strict=True)
            bias = ops.concat([b or constant(np.zeros(w.shape[0]), w.dtype) for w, b in pairs]) if any(biases) else None
            merged = rewriter.repeat(node, w=ops.concat(weights), bias=bias)
            formats[merged.buffer] = formats[node.result.buffer]
            for layer, w, end in zip(layers, weights, accumulate(w.shape[0] for w in weights), strict=True):
                parts[layer.result.buffer] = merged[..., end - w.shape[0] : end]
        return parts.get(node.result.buffer)

    if group_of:
        rewrite(graph, part_of_merged)
