"""Which layers of a graph `precision` may narrow. Each layer is judged alone, before any are merged.

- A layer's weight comes from a parameter. A constant that is made of buffers alone, such as a table of frequencies or
  a Fourier basis, stays exact.
- A linear layer whose result becomes an angle stays exact, since a sine turns a relative error into an absolute one.
- A layer whose result is ranked, as a router's is, decides a choice.
- A deep model's first layer, and those whose results the caller gets, are outer.

A result "becomes" or "is ranked" if it gets to such an op without passing through another product.
"""

from collections.abc import Callable, Collection, Mapping

from torch.fx import Graph, Node

from fuelcpu._compiler.precision import Use, formats_for
from fuelcpu.torch import _fused
from fuelcpu.torch._nodes import aten, escaping, example

_DEEP = 8
_PERIODIC = (aten.sin, aten.cos, aten.tan, aten.polar, aten.remainder, aten.fmod)
_RANKING = (aten.topk, aten.sort, aten.argsort, aten.argmax, aten.argmin, aten.kthvalue)
_EXTREMES = (aten.max.dim, aten.min.dim)
_PRODUCTS = (
    _fused.linear, _fused.attention, _fused.convolution_to_pixels,
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution,
)  # fmt: skip


def _op(node: Node) -> object:
    """The same for all of an ATen op's overloads."""
    return getattr(node.target, "overloadpacket", node.target)


def _ranks(node: Node) -> bool:
    if node.target in _EXTREMES:
        return any(user.args[1] == 1 and user.users for user in node.users)  # Its indices are used.
    return _op(node) in _RANKING


def _feeding(graph: Graph, is_end: Callable[[Node], bool], layers: Collection[Node]) -> set[Node]:
    """The nodes whose results get to an end without passing through a product."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_end(node) or (node in found and node not in layers and _op(node) not in _PRODUCTS):
            found.update(node.all_input_nodes)
    return found


def _from_parameters(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if (node.op == "placeholder" and not node.meta.get("is_buffer")) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _outer_layers(graph: Graph) -> set[Node]:
    """Every other layer takes in the first one's errors, and nothing averages out the last one's."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max(map(depth.__getitem__, node.all_input_nodes), default=0) + (node.target is _fused.linear)
    layers, given_away = graph.find_nodes(op="call_function", target=_fused.linear), escaping(graph)
    return {x for x in layers if depth[x] == 1 or x in given_away} if depth[graph.output_node()] >= _DEEP else set()


def choose_formats(graph: Graph, layers: Mapping[Node, Use], precision: str | None) -> dict[Node, tuple[str, ...]]:
    """The formats that each layer's weight may take. The weight is the layer's second argument."""
    if precision is None:
        return dict.fromkeys(layers, ())
    learned, outer = _from_parameters(graph), _outer_layers(graph)
    angles, ranked = _feeding(graph, lambda node: _op(node) in _PERIODIC, layers), _feeding(graph, _ranks, layers)

    def formats(layer: Node, use: Use) -> tuple[str, ...]:
        weight = layer.args[1]
        if weight not in learned or (use == "layer" and layer in angles):
            return ()
        shape = (*map(int, example(weight).shape),)
        return formats_for(precision, use, shape, decides_choice=layer in ranked, is_outer=layer in outer)

    return {layer: formats(layer, use) for layer, use in layers.items()}
