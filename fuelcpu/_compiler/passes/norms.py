"""Recognises RMS and layer norms that are written as elementary ops, with their casts, weights and biases."""

from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import is_float
from fuelcpu._compiler.ir import Graph, Node
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.matching import Op, add, div, is_last_axis, is_like, matches, mul, op, power, sub
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.sizes import always_equal

_NORMS = ("rms_norm", "layer_norm")
_mean, _root = op("mean"), op("sqrt")


def _normalised(x: Any) -> list[Op]:
    """The patterns for x / sqrt(mean(x * x) + eps)."""
    shifted = add(_mean([mul(x, x), op("sqr")(x), power(x, 2)], "axis"), "eps")
    roots = [_root(shifted), power(shifted, 0.5)]
    return [mul(x, [op("rsqrt")(shifted), power(shifted, -0.5), op("recip")(roots), div(1, roots)]), div(x, roots)]


_SPELLINGS = {"layer_norm": _normalised(sub("x", _mean("x", "mean's axis"))), "rms_norm": _normalised("x")}


def _spelled_out(rewriter: Rewriter, node: Node) -> Any:
    for name, patterns in _SPELLINGS.items():
        for found in matches(rewriter, patterns, node):
            eps, axes = rewriter.number(found["eps"]), (found["axis"], found.captured.get("mean's axis", -1))
            if eps is not None and eps >= 0 and all(is_last_axis(axis, found["x"]) for axis in axes):
                return rewriter.mark_fused(found.steps, getattr(ops, name)(found["x"], eps=float(eps)))
    return None


def _plain_norm(rewriter: Rewriter, x: Any, node: Node, *absent: str) -> Node | None:
    """The norm that produced x, if `node` is its only reader and it has none of the arguments named in `absent`."""
    norm = rewriter.producer_of_whole(x)
    if not norm or norm.op.name not in _NORMS or not always_equal(norm.result.shape, node.result.shape):
        return None
    is_plain = all(norm.arguments.get(name) is None for name in absent)
    return norm if is_plain and rewriter.have_no_other_readers([norm], node) else None


def _between_casts(rewriter: Rewriter, node: Node) -> Any:
    """Drops the casts from and back to 16 bits around a norm, since the kernels compute in f32 anyway."""
    norm = _plain_norm(rewriter, node.reads[0], node, "weight", "bias")
    widening = norm and rewriter.producer_of_whole(norm.reads[0])
    if not norm or not widening or widening.op.name != "cast" or not is_like(x := widening.reads[0], node.result):
        return None
    if not is_float(x.dtype) or not x.itemsize == 2 < norm.result.itemsize:
        return None
    return rewriter.mark_fused([norm], rewriter.repeat(norm, x=x))


def _with_vector(rewriter: Rewriter, node: Node) -> Any:
    """Folds a `mul` or an `add` by a vector into the norm before it, as that norm's weight or bias."""
    name, absent = ("weight", ("weight", "bias")) if node.op.name == "mul" else ("bias", ("bias",))
    for x, vector in (node.reads, node.reads[::-1]) if len(node.reads) == 2 else ():
        norm = _plain_norm(rewriter, x, node, *absent)
        if norm and name in norm.arguments and is_like(vector, node.result, 1):
            weight = norm.arguments["weight"]
            if weight is None or weight.dtype == vector.dtype:
                return rewriter.mark_fused([norm, node], rewriter.repeat(norm, **{name: vector}))
    return None


def _as_norm(rewriter: Rewriter, node: Node) -> Any:
    name = node.op.name
    if name == "cast":
        return _between_casts(rewriter, node)
    spelled = _spelled_out(rewriter, node) if name in ("mul", "div") else None
    return _with_vector(rewriter, node) if spelled is None and name in ("mul", "add") else spelled


def recognise_norms(graph: Graph) -> None:
    rewrite(graph, _as_norm)
