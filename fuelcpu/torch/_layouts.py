"""Chooses where images lie with each pixel's channels together. A 1x1 convolution is then a linear layer."""

import operator
from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from fuelcpu.torch import _fused
from fuelcpu.torch._nodes import arguments, aten, become, example, inserted, is_plain

_INDIFFERENT = (aten._native_batch_norm_legit_no_training.default, aten._to_copy.default, operator.getitem)
_WELCOMING = (aten.permute.default, aten.mean.dim)
_CONVOLUTIONS_FOR_A_COPY = 2


def _is_image(node: Node) -> bool:
    return is_plain(node) and example(node).ndim == 4


def _keeps_layout(node: Node) -> bool:
    if node.target is aten.max_pool2d_with_indices.default:
        return not arguments(node)[5]  # Rounding its size up may take padding.
    return node.target in _INDIFFERENT or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _regions(graph: Graph, fixed: Collection[Node]) -> dict[Node, Node]:
    """Elementwise ops tie their operands and results to one layout. Each node maps to its region's name."""
    members = {node: [node] for node in graph.nodes}
    for node in filter(_keeps_layout, graph.nodes):
        for source in node.all_input_nodes:
            if source not in fixed and (_is_image(source) or _keeps_layout(source)):
                small, large = sorted([members[source], members[node]], key=len)
                if small is not large:
                    large += small
                    members |= dict.fromkeys(small, large)
    return {node: group[0] for node, group in members.items()}


def _as_linear(node: Node) -> None:
    x, filters, bias, stride, *_ = node.args
    pixels = inserted(node, aten.permute.default, x, [0, 2, 3, 1])
    for axis, step in enumerate([*stride, *stride][:2], 1):
        pixels = inserted(node, aten.slice.Tensor, pixels, axis, None, None, step) if step > 1 else pixels
    weight = inserted(node, aten.squeeze.dims, filters, [2, 3])
    y = inserted(node, _fused.linear, pixels, weight, bias)
    y.meta["is_convolution"] = True
    become(node, aten.clone.default, inserted(node, aten.permute.default, y, [0, 3, 1, 2]))


def prefer_pixels(graph: Graph, fixed: Collection[Node]) -> None:
    """A region changes if its convolutions outnumber the other ops at its border, which would need copies."""
    found = graph.find_nodes(op="call_function", target=aten.convolution.default)
    layers = [x for x in found if _is_image(x) and x.args[1] in fixed and x not in fixed and not x.args[6]]
    if not layers:
        return
    region, votes = _regions(graph, fixed), Counter[Node]()
    for node in filter(_is_image, graph.nodes):
        ends = [x for x in (node, *node.users) if not _keeps_layout(x) and (x is node or x.target not in _WELCOMING)]
        votes[region[node]] += sum(1 if x in layers else -_CONVOLUTIONS_FOR_A_COPY for x in ends)
    for node in (node for node in layers if votes[region[node]] > 0):
        x, filters, _, _, padding, *_, groups = node.args
        if votes[region[x]] > 0 and example(filters).shape[2:] == (1, 1) and groups == 1 and not any(padding):
            _as_linear(node)
        else:
            node.target = _fused.convolution_to_pixels
