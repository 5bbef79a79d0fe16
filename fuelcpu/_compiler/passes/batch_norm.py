"""Folds a batch norm with constant statistics into the convolution before it."""

from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import F64
from fuelcpu._compiler.ir import Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.sizes import always_equal


def _folded(rewriter: Rewriter, norm: Node) -> Any:
    """Replaces a convolution and a batch norm with a convolution whose filters and bias are rescaled, in f64."""
    layer = rewriter.producer(x := norm.reads[0]) if norm.op.name == "batch_norm" else None
    if not layer or layer.op.name not in ("conv1d", "conv2d") or not rewriter.have_no_other_readers([layer], norm):
        return None
    given, filters = layer.arguments, layer.arguments["weight"]
    is_direct = x.is_whole and always_equal(x.shape[:2], layer.result.shape[:2])
    if not is_direct or given["activation"] or given.get("layout") or type(filters) is not Value:
        return None
    if not rewriter.graph.is_constant(layer.reads[1:] + norm.reads[1:]):
        return None
    mean, variance, weight, bias, offset = (
        vector and ops.cast(vector, F64)
        for vector in (*(norm.arguments[name] for name in ("mean", "var", "weight", "bias")), given["bias"])
    )
    scale = ops.rsqrt(ops.add(variance, norm.arguments["eps"]))
    scale = ops.mul(scale, weight) if weight else scale
    shift = ops.mul(ops.sub(offset, mean) if offset else ops.neg(mean), scale)
    shift = ops.cast(ops.add(shift, bias) if bias else shift, filters.dtype)
    scaled = ops.mul(ops.cast(filters, F64), scale.reshape(-1, *[1] * (filters.ndim - 1)))  # type: ignore[arg-type]
    made = rewriter.repeat(layer, weight=ops.cast(scaled, filters.dtype), bias=shift)
    return rewriter.mark_fused([layer, norm], made).reshape(x.shape)


def fold_batch_norms(graph: Graph) -> None:
    rewrite(graph, _folded)
