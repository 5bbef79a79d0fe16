"""The rewrites of `freeze`, which move work from each call to the weights."""

from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from fuelcpu._compiler.precision import Use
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
from fuelcpu.torch._precision import choose_formats

_GROUPED = ("transformers::grouped_mm_fallback", "aten::_grouped_mm")
_CONVOLUTIONS = (aten.convolution.default, _fused.convolution_to_pixels)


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


def _merge_layers(layers: list[Node]) -> Node:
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
    return merged


def _hoist(node: Node, user: Node) -> None:
    if node > user:
        for source in node.all_input_nodes:
            _hoist(source, user)
        user.prepend(node)


def _use_of_weight(node: Node, fixed: set[Node]) -> Use | None:
    """None unless the node is a product whose weight can be packed."""
    is_grouped = hasattr(node.target, "_schema") and node.target.name() in _GROUPED
    if node in fixed or not (is_grouped or node.target in (_fused.linear, *_CONVOLUTIONS)):
        return None
    weight = node.args[1]
    if weight not in fixed or not is_plain(weight) or example(weight).dtype not in FLOATS or not _elements([weight]):
        return None
    if node.target is _fused.linear:
        return "pointwise" if "is_convolution" in node.meta else "layer"
    if not is_grouped:
        return "filters" if not node.args[6] and example(weight).ndim <= 4 else None
    groups_rows = example(node.args[0]).ndim + 1 == example(weight).ndim == 3 and not any(arguments(node)[3:])
    return "experts" if groups_rows else None


def _pack_weights(graph: Graph, fixed: set[Node], precision: str | None) -> None:
    """Layers that share an input are merged, if their weights may take the same formats."""
    uses = {node: use for node in graph.nodes if (use := _use_of_weight(node, fixed))}
    for node in (node for node, use in uses.items() if use == "experts"):
        x, weights, ends = node.args[:3]
        become(node, _fused.grouped_linear, x, inserted(node, aten.transpose.int, weights, 1, 2), ends)
    formats = choose_formats(graph, uses, precision)
    groups: dict[Any, list[Node]] = {}
    for node, use in uses.items():
        may_merge = use == "layer" and fixed.issuperset(filter(None, node.args[1:]))
        groups.setdefault((node.args[0], formats[node]) if may_merge else node, []).append(node)
    for first, *others in groups.values():
        node = _merge_layers([first, *others]) if others else first
        node.update_arg(1, inserted(node, _fused.packed, node.args[1], uses[first], formats[first]))


def fold(graph: Graph, weights: Collection[Node], precision: str | None) -> None:
    fixed = constants(graph, weights)
    for norm in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        _fold_batch_norm(norm, fixed)
    drop_unused(graph)
    prefer_pixels(graph, constants(graph, weights))
    _pack_weights(graph, constants(graph, weights), precision)
    drop_unused(graph)


def round_attention(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_fused.attention):
        node.args = (*node.args[:6], True)
