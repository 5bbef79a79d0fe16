"""Fuses `silu_mul` into the int8 or int16 layer that makes both of its operands, so that neither goes to memory."""

import math
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import F32, X
from fuelcpu._compiler.ir import Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.precision import Formats
from fuelcpu._compiler.passes.products import LINEAR
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import lib
from fuelcpu._core.views import reshaped_strides
from fuelcpu.ops._packed import Weight
from fuelcpu.ops._products import GATED
from fuelcpu.ops._registry import OPS, OpDef
from fuelcpu.ops._types import Operand

_FORMATS = ("int8", "int16")


def _gated_linear(x: Operand, w: Weight, bias: Operand | None, lanes: int) -> Array:
    """A linear layer and `silu_mul`. The rows of w alternate between `lanes` gate rows and `lanes` value rows."""
    if getattr(w, "format", None) in _FORMATS:
        return ops.linear(x, w, bias, GATED)  # type: ignore[arg-type]
    both = ops.linear(x, w, bias)  # The weight's values did not suit int8 or int16, so it was packed otherwise.
    pairs = both.reshape(*both.shape[:-1], both.shape[-1] // (2 * lanes), 2, lanes)
    return ops.silu_mul(pairs[..., 0, :], pairs[..., 1, :]).reshape(*both.shape[:-1], both.shape[-1] // 2)


GATED_LINEAR = OpDef(_gated_linear, "products", name="gated_linear")


def _interleaved(rows: X, gates_first: bool, lanes: int) -> X:
    """Interleaves the two halves of the rows in groups of `lanes`, starting with the gates."""
    halves = rows.reshape(2, -1, lanes, *rows.shape[1:])
    return ops.concat([halves[at][:, None] for at in ((0, 1) if gates_first else (1, 0))], 1).reshape(rows.shape)


def _as_rows(x: Value) -> Value | None:
    """The same elements with two axes, if that takes no copy."""
    shape = (math.prod(x.shape[:-1]), x.shape[-1])
    return x.viewed(shape, strides) if (strides := reshaped_strides(x.geometry, shape)) else None


def gate_layers(graph: Graph, formats: Formats) -> None:
    lanes = lib.fc_vector_bytes() // F32.itemsize

    def gated(rewriter: Rewriter, node: Node) -> Any:
        layer = rewriter.producer(node.reads[0]) if node.op is OPS["silu_mul"] else None
        if not layer or layer.op is not LINEAR or not (choice := formats.get(layer.result.buffer)):
            return None
        (x, w, bias, activation, residual), both = layer.arguments.values(), layer.result
        if not choice.formats or choice.formats[0] not in _FORMATS or activation or residual or both.dtype != F32:
            return None
        if w.shape[0] % (2 * lanes) or not graph.is_constant(bias) or not rewriter.have_no_other_readers([layer], node):
            return None
        halves = [both[..., : w.shape[0] // 2], both[..., w.shape[0] // 2 :]]
        seen = [operand.shape and _as_rows(operand) for operand in node.reads]
        if not all(seen) or {*seen} != {*map(_as_rows, halves)}:
            return None
        w, bias = (rows and _interleaved(rows, seen[0] == _as_rows(halves[0]), lanes) for rows in (w, bias))
        made = rewriter.apply(GATED_LINEAR, (x, w, bias, lanes), {})
        formats[made.buffer] = choice
        return rewriter.mark_fused([layer, node], made).reshape(node.result.shape)

    if any(choice.formats[:1] and choice.formats[0] in _FORMATS for choice in formats.values()):
        rewrite(graph, gated)
