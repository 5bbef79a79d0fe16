"""Graph rewrites that mostly serve training: decompositions, backward ops that need less saved, and dropout."""

import operator
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node

from fuelcpu.torch import _fused
from fuelcpu.torch._nodes import arguments, aten, example, flattened, is_plain, retarget, root_of, why_unsupported

_DECOMPOSED_OPS = """
    aminmax binary_cross_entropy_with_logits celu channel_shuffle count_nonzero diag_embed elu_backward frac glu
    glu_backward hardshrink hardsigmoid_backward hardswish_backward hardtanh_backward huber_loss huber_loss_backward
    isneginf isposinf leaky_relu_backward lerp log_sigmoid_forward logit mish_backward mse_loss mse_loss_backward
    nan_to_num native_group_norm_backward pixel_shuffle pixel_unshuffle _prelu_kernel smooth_l1_loss softplus_backward
    threshold xlogy
"""


def _only_if_supported(decompose: Any) -> Any:
    def for_plain_tensors(*args: Any, **kwargs: Any) -> Any:
        odd = any(why_unsupported(x) for x in flattened(args) if isinstance(x, torch.Tensor))
        return NotImplemented if odd else decompose(*args, **kwargs)

    return for_plain_tensors


@cache
def decompositions() -> dict[Any, Any]:
    """Returns PyTorch's decompositions for ops that break down into ops that we have rules for."""
    found = get_decompositions([getattr(aten, name) for name in _DECOMPOSED_OPS.split()])
    return {op: _only_if_supported(decompose) for op, decompose in found.items()}


def _made_by(saved: Node, target: Any) -> Node | None:
    """Returns the call of `target` whose result `saved` is or views, or None."""
    saved = root_of(saved)
    return saved.args[0] if saved.target is operator.getitem and saved.args[0].target is target else None


def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Splits the joint graph into a forward and a backward graph, after putting in our own backward ops.

    Those need no saved statistics or indices, so the forward graph need not compute them.
    """
    for node in joint.graph.nodes:
        if node.target is aten.native_layer_norm_backward.default and is_plain(node.args[1]):
            grad, x, normalised, mean, _, weight, *_ = node.args
            if forward := _made_by(mean, aten.native_layer_norm.default):
                retarget(node, _fused.layer_norm_backward, grad, x, normalised, weight, forward.args[4])
        is_pool = node.target is aten.max_pool2d_with_indices_backward.default and is_plain(node)
        if is_pool and _made_by(node.args[-1], aten.max_pool2d_with_indices.default):
            retarget(node, _fused.max_pool_backward, *node.args[:-1])
        if node.target is aten._embedding_bag_backward.default and is_plain(node):
            grad, indices, offsets, places, *_, by_frequency, mode, _, weights, padding = arguments(node)
            if (forward := _made_by(places, aten._embedding_bag.default)) and not by_frequency:
                table, has_last_offset = forward.args[0], arguments(forward)[7]
                retarget(
                    node,
                    _fused.embedding_bag_backward,
                    grad,
                    table,
                    indices,
                    offsets,
                    mode,
                    weights,
                    has_last_offset,
                    padding,
                )
    return default_partition(joint, *args, **kwargs)


def split_dropout(graph: Graph) -> None:
    """Splits each dropout into a random mask, which PyTorch draws, and a multiplication, which we run."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, chance, training = arguments(node)
        if not (is_plain(x) and training and type(chance) is float and 0 < chance < 1):
            continue
        with graph.inserting_before(node):
            kept = graph.call_function(_fused.dropout_mask, (1 - chance,))
        kept.meta["val"] = example(node)[1]
        for item in [*node.users]:
            if item.args[1]:
                item.replace_all_uses_with(kept)
                graph.erase_node(item)
            else:
                retarget(item, aten.native_dropout_backward.default, x, kept, 1 / (1 - chance))
        graph.erase_node(node)
