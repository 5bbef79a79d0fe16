"""Recognises rotary position embeddings: x * cos + rotated(x) * sin, which pairs either halves or neighbours."""

from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import broadcast_shape, expanded, unbroadcast
from fuelcpu._compiler.ir import Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.matching import add, is_last_axis, is_like, matches, mul
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.sizes import always_equal

_SUM = [add(mul("x", "cos"), mul("rotated", "sin"))]


def _rotation(rewriter: Rewriter, x: Value, rotated: Any) -> tuple[bool, list[Node]] | None:
    """Matches `rotated` as the concatenation of one part of x, negated, with the other part.

    Returns whether the pairs are interleaved, and the matched nodes.
    """
    join, width = rewriter.producer(rotated), x.shape[-1]
    if not join or join.op.name != "concat" or len(join.reads) != 2 or not (rotated.is_whole and is_like(rotated, x)):
        return None
    negation = rewriter.producer(join.reads[0])
    if not negation or negation.op.name != "neg" or not join.reads[0].is_whole or type(width) is not int or width % 2:
        return None
    if is_last_axis(join.arguments["axis"], join.result):
        parts = negation.reads[0], join.reads[1]
        if parts == (x[..., width // 2 :], x[..., : width // 2]):
            return False, [join, negation]
        if parts in [(odd, x[..., ::2, None]) for odd in (x[..., 1::2], x[..., 1::2, None])]:
            return True, [join, negation]
    return None


def _rope(x: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    cos, sin, width = unbroadcast(cos), unbroadcast(sin), x.shape[-1]
    shape = (*broadcast_shape(cos, sin)[:-1], width)
    cos, sin = (expanded(table, shape).reshape(-1, width) for table in (cos, sin))
    if always_equal(cos.shape, shape[-2:]) and always_equal(cos.shape, x.shape[-2:]):
        return ops.rope(x, cos, sin, interleaved)
    return ops.rope(x, cos, sin, interleaved, ops.arange(cos.shape[0]).reshape(shape[:-1]))


def _as_rope(rewriter: Rewriter, node: Node) -> Any:
    for found in matches(rewriter, _SUM, node) if node.op.name == "add" and node.result.ndim > 1 else ():
        x, cos, sin = found["x"], found["cos"], found["sin"]
        if all(type(table) is Value and table.dtype == x.dtype for table in (cos, sin)):
            rotation = _rotation(rewriter, x, found["rotated"])
            if rotation and x.size and rewriter.have_no_other_readers(steps := [*found.steps, *rotation[1]], node):
                return rewriter.mark_fused(steps, _rope(x, cos, sin, rotation[0]))
    return None


def recognise_rope(graph: Graph) -> None:
    rewrite(graph, _as_rope)
