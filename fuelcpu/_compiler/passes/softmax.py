"""Recognises softmax and log-softmax that are written as elementary ops, and replaces each with one op."""

from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.ir import Graph, Node
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.matching import div, matches, op, sub
from fuelcpu._compiler.passes.rewriter import Rewriter

_SHIFTED = sub("x", op("max")("x", "axis", "keepdims"))
_POWERS = op("exp")(_SHIFTED)
_TOTAL = op("sum")(_POWERS, "axis", "keepdims")
_SPELLINGS = {"div": ("softmax", div(_POWERS, _TOTAL)), "sub": ("log_softmax", sub(_SHIFTED, op("log")(_TOTAL)))}


def _as_softmax(rewriter: Rewriter, node: Node) -> Any:
    if node.op.name in _SPELLINGS:
        name, pattern = _SPELLINGS[node.op.name]
        for found in matches(rewriter, [pattern], node):
            axis, *others = found["axis"] if type(found["axis"]) is tuple and found["axis"] else [found["axis"]]
            if found["keepdims"] and type(axis) is int and not others:
                return rewriter.mark_fused(found.steps, getattr(ops, name)(found["x"], axis))
    return None


def recognise_softmax(graph: Graph) -> None:
    rewrite(graph, _as_softmax)
