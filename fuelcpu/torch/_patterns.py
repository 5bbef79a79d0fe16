"""Finds the ops that PyTorch hands over in pieces. Each rewrite holds for every size."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Graph, Node, map_arg

from fuelcpu.torch import _fused
from fuelcpu.torch._aten import rule_for
from fuelcpu.torch._nodes import (
    FLOATS,
    arguments,
    aten,
    become,
    escaping,
    example,
    inserted,
    is_plain,
    is_view,
    parts,
    same_sizes,
)

Found = dict[str, Any]


class Op(NamedTuple):
    """In a pattern, a string captures anything, a number matches itself, and a list is a choice."""

    targets: tuple[Any, ...]
    operands: tuple[Any, ...]


def _op(*targets: Any) -> Callable[..., Op]:
    return lambda *operands: Op(targets, operands)


_mul, _add = _op(aten.mul.Tensor, aten.mul.Scalar), _op(aten.add.Tensor, aten.add.Scalar)
_sub, _div, _pow = _op(aten.sub.Tensor), _op(aten.div.Tensor), _op(aten.pow.Tensor_Scalar)
_rsqrt, _sqrt, _mean = _op(aten.rsqrt.default), _op(aten.sqrt.default), _op(aten.mean.dim)
_reshape = _op(aten.view.default, aten._unsafe_view.default)
_REARRANGING = (aten.view.default, aten._unsafe_view.default, aten.transpose.int, aten.clone.default)
_COMMUTING = (aten.mul.Tensor, aten.add.Tensor)


def _matches(pattern: Any, x: Any, found: Found) -> Iterator[Found]:
    """The nodes that it passes through are listed under "". They have plain floats of one type."""
    if isinstance(pattern, str):
        if found.get(pattern, x) == x:
            yield found | {pattern: x}
    elif isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, x, found)
    elif not isinstance(pattern, Op):
        held = np.float64 if example(found[""][0]).dtype == torch.float64 else np.float32
        if isinstance(x, int | float) and abs(x) < 1e30 and held(x) == held(pattern):
            yield found
    elif isinstance(x, Node) and x.target in pattern.targets and not x.kwargs.keys() - {"memory_format"}:
        found = found | {"": [*found[""], x]}
        if is_plain(x) and example(x).dtype == example(found[""][0]).dtype in FLOATS:
            given = arguments(x)
            for order in (given, given[::-1]) if x.target in _COMMUTING else (given,):
                ways = [found]
                for part, operand in zip(pattern.operands, order, strict=False):
                    ways = [further for way in ways for further in _matches(part, operand, way)]
                yield from ways


def _wholes(pattern: Any, node: Node) -> Iterator[Found]:
    """Not if a step on the way is needed elsewhere, or if x would be promoted or broadcast."""
    for found in _matches(pattern, node, {"": []}):
        if all(user in found[""] for step in found[""][1:] for user in step.users) and _is_like(found["x"], node):
            yield found


def _whole(pattern: Any, node: Node) -> Found | None:
    return next(_wholes(pattern, node), None)


def _is_like(x: Any, node: Node, last_axes: int | None = None) -> bool:
    sizes = example(node).shape[-(last_axes or 0) :]
    return is_plain(x) and example(x).dtype == example(node).dtype and same_sizes(example(x).shape, sizes)


def _is_last(axis: Any, x: Node) -> bool:
    axes = axis if isinstance(axis, list) else [axis]
    return len(axes) == 1 and example(x).ndim > 0 and axes[0] in (-1, example(x).ndim - 1)


def _normalised(x: Any, variance: Any) -> list[Op]:
    shifted = _add(variance, "eps")
    return [_mul(x, [_rsqrt(shifted), _pow(shifted, -0.5)]), _div(x, _sqrt(shifted))]


def _mean_square(x: Any) -> Op:
    return _mean([_pow(x, 2), _mul(x, x)], "axis", True)


_CENTRED = _sub("x", _mean("x", "axis", True))
_RMS_NORM, _LAYER_NORM = _normalised("x", _mean_square("x")), _normalised(_CENTRED, _mean_square(_CENTRED))


def _norm(node: Node) -> None:
    for pattern, target in ((_LAYER_NORM, _fused.layer_norm), (_RMS_NORM, _fused.rms_norm)):
        found = _whole(pattern, node)
        if found and type(found["eps"]) is float and found["eps"] >= 0 and _is_last(found["axis"], node):
            return become(node, target, found["x"], None, found["eps"])
    return None


_NORMS = (_fused.rms_norm, _fused.layer_norm)


def _norm_of_narrow(node: Node) -> None:
    """Our norms work in f32 whatever they read."""
    norm = node.args[0]
    if norm.target in _NORMS and norm.args[1] is None and len(norm.users) == 1:
        widened = norm.args[0]
        if (
            widened.target is aten._to_copy.default
            and _is_like(widened.args[0], node)
            and example(node).dtype in FLOATS
        ):
            become(node, norm.target, widened.args[0], None, norm.args[2])


def _weighted_norm(node: Node) -> None:
    found = _whole(_mul(Op(_NORMS, ("x", "inner", "eps")), "weight"), node)
    if found and found["inner"] is None and _is_like(found["weight"], node, 1):
        become(node, found[""][1].target, found["x"], found["weight"], found["eps"])


def _half_times(gate: Op) -> list[Op]:
    return [_mul(_mul("x", 0.5), gate), _mul("x", _mul(gate, 0.5)), _mul(_mul("x", gate), 0.5)]


_CUBIC = [
    _mul(_add("x", _mul([_pow("x", 3), _mul(_mul("x", "x"), "x")], 0.044715)), math.sqrt(2 / math.pi)),
    _mul(_mul("x", math.sqrt(2 / math.pi)), _add(_mul(_mul("x", 0.044715), "x"), 1)),
]
_ACTIVATIONS = [
    (_half_times(_add(_op(aten.tanh.default)(_CUBIC), 1)), aten.gelu.default, {"approximate": "tanh"}),
    (_half_times(_add(_op(aten.erf.default)([_div("x", 2**0.5), _mul("x", 0.5**0.5)]), 1)), aten.gelu.default, {}),
    (_mul("x", _op(aten.sigmoid.default)("x")), aten.silu.default, {}),
]


def _activation(node: Node) -> None:
    for pattern, target, options in _ACTIVATIONS:
        if found := _whole(pattern, node):
            become(node, target, found["x"])
            node.kwargs = options


def _selection(node: Any, x: Node) -> range | None:
    """Which elements of x's last axis it is."""
    if not isinstance(width := example(x).shape[-1], int):
        return None
    if node.target is operator.getitem and node.args[0].target is aten.split.Tensor:
        (source, size, axis), at = arguments(node.args[0]), node.args[1]
        bounds = (at * size, at * size + size, 1) if isinstance(size, int) else (node,)
    elif node.target is aten.slice.Tensor:
        source, axis, *bounds = arguments(node)  # type: ignore[assignment]
    else:
        return None
    fixed = source is x and _is_last(axis, x) and not any(isinstance(bound, Node) for bound in bounds)
    return range(width)[slice(*bounds)] if fixed else None


def _rope(node: Node) -> None:
    halves, pairs = _op(aten.cat.default)("parts", "axis"), _reshape(_op(aten.stack.default)("parts", "axis"))
    for interleaved, rotated in enumerate([halves, pairs]):
        for found in _wholes(_add(_mul("x", "cos"), _mul(rotated, "sin")), node):
            if _is_rotation(found, node, bool(interleaved)):
                return become(node, _fused.rope, found["x"], found["cos"], found["sin"], bool(interleaved))
    return None


def _is_rotation(found: Found, node: Node, interleaved: bool) -> bool:
    x, joined, parts = found["x"], found[""][-1], found["parts"]
    if len(parts) != 2 or parts[0].target is not aten.neg.default or not _is_last(found["axis"], joined):
        return False
    if (
        not isinstance(width := example(x).shape[-1], int)
        or width % 2
        or not _is_like(found[""][-1 - interleaved], node)
    ):
        return False
    wanted = (range(1, width, 2), range(0, width, 2)) if interleaved else (range(width // 2, width), range(width // 2))
    tables = all(is_plain(found[name]) and example(found[name]).dtype == example(x).dtype for name in ("cos", "sin"))
    return tables and (_selection(parts[0].args[0], x), _selection(parts[1], x)) == wanted


_REPEATED_HEADS = _reshape(_op(aten.clone.default)(_op(aten.expand.default)(_op(aten.unsqueeze.default)("x", "axis"))))


def _before_repeating(node: Node) -> Node:
    if not (found := next(_matches(_REPEATED_HEADS, node, {"": []}), None)) or found["axis"] not in (2, -3):
        return node
    few, many, spread = (example(x).shape for x in (found["x"], node, found[""][2]))
    fits = (
        len(few) == 4
        and same_sizes(spread[:2] + spread[3:], few)
        and same_sizes(many[:1] + many[2:], few[:1] + few[2:])
    )
    return found["x"] if fits else node


def _scalar(node: Any) -> Any:
    return node.args[0] if node.target is aten.scalar_tensor.default else None


def _as_flags(mask: Node | None) -> Node | None:
    if mask and mask.target is aten.where.self and [*map(_scalar, mask.args[1:])] == [0, -math.inf]:
        return mask.args[0]
    return mask


def _with_queries_factor(q: Node, scale: float | None) -> float | None:
    """Some models scale their queries first. This takes that product out of the graph."""
    while len(q.users) == 1 and q.target in _REARRANGING:
        q = q.args[0]
    if type(scale) is not float or len(q.users) > 1 or not (found := _whole(_mul("x", "factor"), q)):
        return scale
    if type(found["factor"]) is not float or not 1e-3 < found["factor"] <= 1:
        return scale
    become(q, aten.clone.default, found["x"])
    return scale * found["factor"]


def _attention(node: Node) -> None:
    call = node.args[0]
    if call.target is not aten._scaled_dot_product_flash_attention_for_cpu.default:
        return
    q, k, v, dropout, causal = arguments(call)
    if not dropout and node.args[1] == 0 and all(user is node or not user.users for user in call.users):
        few = _before_repeating(k), _before_repeating(v)
        k, v = few if same_sizes(*(example(x).shape for x in few)) else (k, v)
        is_only_query = [*parts([call.args, [*call.kwargs.values()]])].count(q) == 1
        scale = _with_queries_factor(q, call.kwargs.get("scale")) if is_only_query else call.kwargs.get("scale")
        become(node, _fused.attention, q, k, v, _as_flags(call.kwargs.get("attn_mask")), causal, scale)


def _transposed(node: Node, user: Node) -> Node:
    return node.args[0] if node.target is aten.t.default else inserted(user, aten.transpose.int, node, -1, -2)


def _linear(node: Node) -> None:
    """Only where the second factor may be a weight."""
    *bias, x, weight = node.args
    known = weight.op == "placeholder" or weight.target in (aten.t.default, aten._to_copy.default)
    if known and not node.kwargs and is_plain(node) and example(node).dtype in FLOATS:
        reads_rows = same_sizes(example(x).stride()[-1:], [1])
        if reads_rows and all(_is_like(each, node, 1) for each in bias):
            become(node, _fused.linear, x, _transposed(weight, node), next(iter(bias), None))


_REWRITES: dict[Any, list[Callable[[Node], None]]] = {
    aten.mul.Tensor: [_norm, _weighted_norm, _activation],
    aten.div.Tensor: [_norm],
    aten.add.Tensor: [_rope],
    aten._to_copy.default: [_norm_of_narrow],
    aten.mm.default: [_linear],
    aten.addmm.default: [_linear],
    operator.getitem: [_attention],
}


def is_pure(node: Node) -> bool:
    """Every op that we translate is."""
    return node.op == "call_function" and bool(rule_for(node.target))


def drop_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and (is_pure(node) or is_view(node)):
            graph.erase_node(node)


def merge_repeats(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    kept = escaping(graph) | {*graph.output_node().all_input_nodes}
    for node in filter(is_pure, graph.nodes):
        earlier = first.setdefault((node.target, repr(map_arg((node.args, node.kwargs), str))), node)
        if earlier is not node and node not in kept:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def recognise(graph: Graph) -> None:
    drop_unused(graph)
    merge_repeats(graph)
    for node in [*graph.nodes]:
        for rewrite in _REWRITES.get(target := node.target, ()):
            if node.target is target:
                rewrite(node)
    drop_unused(graph)
