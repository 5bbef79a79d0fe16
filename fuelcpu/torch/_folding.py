"""The rewrites of `freeze`, which move work from each call to the weights."""

from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from fuelcpu.torch import _fused
from fuelcpu.torch._layouts import prefer_pixels
from fuelcpu.torch._nodes import (
    FLOATS,
    arguments,
    aten,
    become,
    escaping,
    example,
    inserted,
    is_plain,
    is_random,
    is_view,
    parts,
)
from fuelcpu.torch._patterns import drop_unused, is_pure

_GROUPED = ("transformers::grouped_mm_fallback", "aten::_grouped_mm")
_CONVOLUTIONS = (aten.convolution.default, _fused.convolution_to_pixels)
_DEEP = 8


def _elements(nodes: Any) -> Any:
    return sum(x.numel() for x in parts([example(node) for node in nodes]))


def constants(graph: Graph, weights: Collection[Node]) -> set[Node]:
    """The nodes that depend on frozen weights alone, and do not outgrow them."""
    found, given_away = set(weights), escaping(graph)
    for node in graph.nodes:
        sources = node.all_input_nodes
        if not sources or not found.issuperset(sources) or node in given_away or is_random(node):
            continue
        if (
            is_view(node)
            or node.target is _fused.packed
            or (is_pure(node) and isinstance(size := _elements([node]), int) and size <= _elements(sources) + (1 << 16))
        ):
            found.add(node)
    return found


def _fold_batch_norm(norm: Node, fixed: set[Node]) -> None:
    layer, weight, bias, mean, variance, _, eps = norm.args
    if layer.target is not aten.convolution.default or layer.args[6] or len(layer.users) > 1:
        return
    x, filters, offset, *sliding = layer.args
    vectors = [each for each in (filters, offset, weight, bias, mean, variance) if each is not None]
    if not fixed.issuperset(vectors) or any(user.args[1] for user in norm.users):
        return

    def op(target: Any, *args: Any) -> Node:
        return inserted(norm, target, *args)

    def narrowed(node: Node) -> Node:
        return op(_fused.converted, node, example(filters).dtype)

    scale = op(aten.rsqrt.default, op(aten.add.Tensor, op(_fused.converted, variance, FLOATS[1]), eps))
    scale = op(aten.mul.Tensor, scale, weight) if weight else scale
    shift = op(aten.mul.Tensor, op(aten.sub.Tensor, offset, mean) if offset else op(aten.neg.default, mean), scale)
    shift = op(aten.add.Tensor, shift, bias) if bias else shift
    folded = op(aten.mul.Tensor, filters, op(aten.view.default, scale, [-1] + [1] * (example(filters).ndim - 1)))
    for user in [*norm.users]:
        become(user, aten.convolution.default, x, narrowed(folded), narrowed(shift), *sliding)


def _merge_layers(layers: list[Node]) -> None:
    """One product reads their input once, and wakes the threads once."""
    first = layers[0]
    x, weights, biases = first.args[0], [layer.args[1] for layer in layers], [layer.args[2] for layer in layers]
    for weight in (*weights, *filter(None, biases)):
        _hoist(weight, first)
    if any(biases):
        pairs = zip(weights, biases, strict=True)
        biases = [bias or inserted(first, aten.new_zeros.default, w, [example(w).shape[0]]) for w, bias in pairs]
    bias = inserted(first, aten.cat.default, biases) if any(biases) else None
    merged, start = inserted(first, _fused.linear, x, inserted(first, aten.cat.default, weights), bias), 0
    for layer, weight in zip(layers, weights, strict=True):
        end = start + example(weight).shape[0]
        become(layer, aten.clone.default, inserted(layer, aten.slice.Tensor, merged, -1, start, end))
        start = end


def _hoist(node: Node, user: Node) -> None:
    if node > user:
        for source in node.all_input_nodes:
            _hoist(source, user)
        user.prepend(node)


def _outer_layers(graph: Graph) -> set[Node]:
    """Of a deep model: the first, whose errors every other layer takes in, and those whose results the caller gets."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max(map(depth.__getitem__, node.all_input_nodes), default=0) + (node.target is _fused.linear)
    layers, given_away = graph.find_nodes(op="call_function", target=_fused.linear), escaping(graph)
    return {x for x in layers if depth[x] == 1 or x in given_away} if depth[graph.output_node()] >= _DEEP else set()


def _mark_weights(graph: Graph, fixed: set[Node]) -> None:
    outer = _outer_layers(graph)
    for node in [*graph.nodes]:
        is_grouped = hasattr(node.target, "_schema") and node.target.name() in _GROUPED
        if node in fixed or not (is_grouped or node.target in (_fused.linear, *_CONVOLUTIONS)):
            continue
        weight = node.args[1]
        if (
            weight not in fixed
            or not is_plain(weight)
            or example(weight).dtype not in FLOATS
            or not _elements([weight])
        ):
            continue
        if node.target is _fused.linear:
            use = "pointwise" if "is_convolution" in node.meta else "layer"
            node.update_arg(1, inserted(node, _fused.packed, weight, use, node in outer))
        elif not is_grouped:
            if not node.args[6] and example(weight).ndim <= 4:
                node.update_arg(1, inserted(node, _fused.packed, weight, "filters"))
        elif example(node.args[0]).ndim + 1 == example(weight).ndim == 3 and not any(arguments(node)[3:]):
            experts = inserted(node, _fused.packed, inserted(node, aten.transpose.int, weight, 1, 2), "experts")
            become(node, _fused.grouped_linear, node.args[0], experts, node.args[2])


def fold(graph: Graph, weights: Collection[Node]) -> None:
    fixed = constants(graph, weights)
    for norm in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        _fold_batch_norm(norm, fixed)
    sharing: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if node.target is _fused.linear and node.args[0] not in fixed and fixed.issuperset(filter(None, node.args[1:])):
            sharing.setdefault(node.args[0], []).append(node)
    for layers in (layers for layers in sharing.values() if len(layers) > 1):
        _merge_layers(layers)
    drop_unused(graph)
    prefer_pixels(graph, constants(graph, weights))
    _mark_weights(graph, constants(graph, weights))


def round_attention(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_fused.attention):
        node.args = (*node.args[:6], True)
