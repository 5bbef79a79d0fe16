"""Rewrites Dynamo's graph so that AOTAutograd does not decompose some functions, where no gradient is needed.

It would unroll a recurrent layer for each length, and would turn a resize into indexing.
"""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.nn import functional

from fuelcpu.torch import _recurrent
from fuelcpu.torch._fused import define
from fuelcpu.torch._nodes import FLOATS, flattened, why_unsupported


@define("(Tensor x, SymInt[] size, str mode, bool align_corners) -> Tensor")
def resize(x: Tensor, size: list[int], mode: str, align_corners: bool) -> Tensor:
    return functional.interpolate(x, size, mode=mode, align_corners=align_corners or None)


def _resized_form(x: Tensor, size: list[int], *_: Any) -> Tensor:
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


torch.library.register_fake(resize, _resized_form)


def _examples(given: Any) -> Any:
    return torch.fx.map_arg(given, lambda node: node.meta["example_value"])


def _keep_resize(node: Node) -> None:
    """Replaces a call of `interpolate` by `fuelcpu::resize`, if our kernel takes its arguments."""
    bound = inspect.signature(functional.interpolate).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    x, size, scale, mode, align_corners, _, antialias = bound.arguments.values()
    image, given = _examples(x), size if scale is None else scale
    is_pair = isinstance(examples := _examples(given), list | tuple)
    if (
        image.ndim != 4
        or image.dtype not in FLOATS
        or why_unsupported(image)
        or _examples(node).requires_grad
        or antialias
    ):
        return
    if mode not in ("nearest", "bilinear", "bicubic") or any(isinstance(side, Tensor) for side in flattened(examples)):
        return
    if is_pair and isinstance(given, Node):  # Such as `other.shape[2:]`.
        given = [node.graph.call_function(operator.getitem, (given, axis)) for axis in (0, 1)]
    sides = [*given] if is_pair else [given] * 2
    if scale is not None:
        if not all(isinstance(factor, int | float) and factor % 1 == 0 for factor in sides):
            return
        olds = (node.graph.call_method("size", (x, axis)) for axis in (2, 3))
        sides = [node.graph.call_function(operator.mul, (old, int(by))) for old, by in zip(olds, sides, strict=True)]
    node.target, node.args, node.kwargs = resize, (x, sides, mode, bool(align_corners)), {}


def _keep_recurrent(node: Node) -> None:
    """Replaces an LSTM or a GRU by `fuelcpu::recurrent`. A graph has one only under Dynamo's `allow_rnn`."""
    graph, examples = node.graph, _examples(node.args)
    if len(examples) != 9 or type(examples[3]) is not bool or not _recurrent.is_supported(*examples):
        return
    x, states, weights, has_biases, layers, _, _, bidirectional, batch_first = node.args
    x, states = graph.call_function(torch.transpose, (x, 0, int(batch_first))), [*flattened(states)]
    given = _recurrent.CELLS[node.target], x, states, [*weights], has_biases, layers, bidirectional
    results = graph.call_function(_recurrent.recurrent, given)
    y, *last = (graph.call_function(operator.getitem, (results, at)) for at in range(1 + len(states)))
    y = graph.call_function(torch.transpose, (y, 0, int(batch_first)))
    for user in [*node.users]:
        user.replace_all_uses_with([y, *last][user.args[1]], propagate_meta=True)
        graph.erase_node(user)
    graph.erase_node(node)


_REWRITES = {functional.interpolate: _keep_resize, **dict.fromkeys(_recurrent.CELLS, _keep_recurrent)}


def keep_whole(module: GraphModule) -> None:
    """Replaces resizes and recurrent layers by our custom ops, in place.

    The rewrites read the current autocast and gradient modes, so a graph that switches either is left alone.
    """
    nodes = [node for target in _REWRITES for node in module.graph.find_nodes(op="call_function", target=target)]
    if nodes and not any(word in str(x.target) for x in module.graph.nodes for word in ("autocast", "grad_enabled")):
        for node in nodes:
            with module.graph.inserting_before(node):
                _REWRITES[node.target](node)
        module.recompile()
