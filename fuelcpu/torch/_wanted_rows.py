"""A classifier reads one token, and so does a prompt's last layer. This spares the others the steps before that."""

import operator

import torch
from torch.fx import Graph, Node, map_arg

from fuelcpu.torch import _fused
from fuelcpu.torch._nodes import (
    arguments,
    aten,
    become,
    escaping,
    example,
    inserted,
    is_plain,
    is_random,
    root_of,
    same_sizes,
)
from fuelcpu.torch._patterns import drop_unused, is_pure

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.alias.default)
_LAYERS = (_fused.linear, _fused.rms_norm, _fused.layer_norm)


def _is_reshape(node: Node) -> bool:
    """With symbolic sizes, `x[:, 0]` starts with a slice of everything."""
    if node.target is aten.slice.Tensor:
        return same_sizes(example(node).shape, example(node.args[0]).shape)
    return node.target in _RESHAPES


def _has_rows(node: Node, batch: int, length: int) -> bool:
    """It is `[batch, length, width]`, or that with the first two axes joined."""
    leading = example(node).shape[:-1] if is_plain(node) else ()
    return same_sizes(leading, (batch, length)) or same_sizes(leading, (batch * length,))


def _row_sources(node: Node) -> list[Node] | None:
    """The operands whose rows it takes one by one, if that is all it does."""
    if not node.args or any(isinstance(x, Node) for x in node.kwargs.values()):
        return None
    first = node.args[0]
    if node.target is aten.native_layer_norm.default:
        return [first] if len(node.args[1]) == 1 else None
    if node.target is operator.getitem:
        return [first] if first.target is aten.native_layer_norm.default and node.args[1] == 0 else None
    if _is_reshape(node):
        return [first] if same_sizes(example(first).shape[-1:], example(node).shape[-1:]) else None
    if node.target in (*_LAYERS, aten._to_copy.default):
        return None if first in node.args[1:] else [first]
    if is_pure(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_random(node):
        return [x for x in node.all_input_nodes if getattr(example(x), "ndim", 0) > 1]
    return None


def _feeding(cut: Node) -> dict[Node, list[Node]]:
    """The row-wise nodes that only `cut` needs, each with its sources, from the last."""
    batch, length, _ = example(cut.args[0]).shape
    found: dict[Node, list[Node]] = {}
    waiting = {cut.args[0]}
    while waiting:
        waiting.remove(node := max(waiting))
        is_needed = any(user is not cut and node not in found.get(user, ()) for user in node.users)
        sources = None if is_needed or node.op != "call_function" else _row_sources(node)
        if sources and all(x.target is aten.native_layer_norm.default or _has_rows(x, batch, length) for x in sources):
            found[node] = sources
            waiting.update(sources)
        elif not is_plain(node) or example(node).ndim != 3:
            return {}
    return found


def _narrow(cut: Node, start: int | None, end: int | None) -> None:
    nodes = _feeding(cut)
    if not any(node.target is _fused.linear for node in nodes):
        return
    narrowed: dict[Node, Node] = {}
    for node, sources in reversed(nodes.items()):
        for source in (x for x in sources if x not in narrowed):
            narrowed[source] = inserted(node, aten.slice.Tensor, source, 1, start, end)
        args = map_arg(node.args, lambda x, sources=sources: narrowed[x] if x in sources else x)
        narrowed[node] = args[0] if _is_reshape(node) else inserted(node, node.target, *args, **node.kwargs)
    rows = narrowed[cut.args[0]]
    become(cut, aten.clone.default, inserted(cut, aten.select.int, rows, 1, 0) if example(cut).ndim == 2 else rows)


def keep_wanted_rows(graph: Graph) -> None:
    if graph.find_nodes(op="call_function", target=aten.as_strided.default):
        return  # It may reach beyond a slice.
    given_away = escaping(graph)  # The caller would see a slice's place in the whole.
    cuts = [node for node in graph.nodes if node.target in (aten.slice.Tensor, aten.select.int)]
    for cut in (cut for cut in cuts if root_of(cut) not in given_away):
        x, axis, *bounds = arguments(cut)
        if not is_plain(x) or example(x).ndim != 3 or axis not in (1, -2) or any(isinstance(b, Node) for b in bounds):
            continue
        if cut.target is aten.select.int:
            _narrow(cut, bounds[0], bounds[0] + 1 or None)
        elif bounds[2] == 1 and type(count := example(cut).shape[1]) is int and count > 0 and not _is_reshape(cut):
            _narrow(cut, *bounds[:2])
    drop_unused(graph)
