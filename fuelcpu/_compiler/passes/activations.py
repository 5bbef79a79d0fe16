"""Recognises GELU and SiLU that are written as elementary ops, and replaces each with one op."""

import math
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.ir import Graph, Node
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.matching import Op, add, div, matches, mul, op, power
from fuelcpu._compiler.passes.rewriter import Rewriter


def _half_times(gate: Op) -> list[Op]:
    """The patterns for 0.5 * x * gate, in each order of multiplication."""
    return [mul(mul("x", 0.5), gate), mul("x", mul(gate, 0.5)), mul(mul("x", gate), 0.5)]


_CUBIC = [
    mul(add("x", mul([power("x", 3), mul(mul("x", "x"), "x")], 0.044715)), math.sqrt(2 / math.pi)),
    mul(add("x", mul("x", mul("x", mul("x", 0.044715)))), math.sqrt(2 / math.pi)),
    mul(mul("x", math.sqrt(2 / math.pi)), add(mul(mul("x", 0.044715), "x"), 1)),
]
_SPELLINGS = {
    "gelu_tanh": _half_times(add(op("tanh")(_CUBIC), 1)),
    "gelu_erf": _half_times(add(op("erf")([div("x", 2**0.5), mul("x", 0.5**0.5)]), 1)),
    "silu": [mul("x", op("sigmoid")("x"))],
}


def _as_activation(rewriter: Rewriter, node: Node) -> Any:
    for name, patterns in _SPELLINGS.items() if node.op.name == "mul" else ():
        for found in matches(rewriter, patterns, node):
            return rewriter.mark_fused(found.steps, getattr(ops, name)(found["x"]))
    return None


def recognise_activations(graph: Graph) -> None:
    rewrite(graph, _as_activation)
