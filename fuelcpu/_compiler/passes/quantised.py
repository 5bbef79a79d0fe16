"""Finds integer products among explicit quantise and dequantise ops, and fuses those ops into the products.

Quantising gives the codes `cast(clamp(round(x / scale) + zero))`. Dequantising gives `(cast(codes) - zero) * scale`.
"""

from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import integer_products
from fuelcpu._compiler.arrays import F32, X, expanded, unbroadcast
from fuelcpu._compiler.integer_products import I8, I32, INTEGER_LINEAR, U8, by_column
from fuelcpu._compiler.ir import Graph, Node, Value, form_of
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.conv_geometry import window
from fuelcpu._core.sizes import always_equal
from fuelcpu._core.views import relocated


def _operands(rewriter: Rewriter, x: Any, op: str) -> list[Any] | None:
    """The arguments of the elementwise op that produced x, if it is `op`. Each is viewed as x views the result."""
    node = rewriter.producer(x)
    if not node or node.op.name != op or x.dtype != node.result.dtype or not x.size:
        return None
    found = []
    for argument in node.arguments.values():
        if type(argument) is Value:
            if not (
                view := relocated(x.geometry, node.result.geometry, expanded(argument, node.result.shape).geometry)
            ):
                return None
            argument = argument.viewed(*view)
        found.append(argument)
    return found


def _varies_only_along(x: Any, axis: int | None) -> bool:
    return type(x) is Value and all(size == 1 for at, size in enumerate(unbroadcast(x).shape) if at != axis)


def _is_integral(rewriter: Rewriter, x: Any) -> bool:
    """Whether x is known to hold only whole numbers."""
    if (number := rewriter.number(x)) is not None:
        return float(number).is_integer()
    if not (node := rewriter.producer(x)):
        return False
    if node.op.name in ("add", "clamp"):
        return all(_is_integral(rewriter, argument) for argument in node.arguments.values())
    return node.op.name == "round" or (node.op.name == "cast" and node.reads[0].dtype in (U8, I8))


class _Quantised(NamedTuple):
    codes: X
    scale: X
    zero: X


def _quantised_source(rewriter: Rewriter, x: Any, axis: int | None) -> _Quantised | None:
    """The codes, scale and zero point that x is dequantised from, if the last two vary only along `axis`."""
    if type(x) is not Value or x.dtype != F32 or not (scaling := _operands(rewriter, x, "mul")):
        return None
    floats, zero = _operands(rewriter, scaling[0], "sub") or (scaling[0], None)
    cast, whole_zero = _operands(rewriter, floats, "cast"), zero is None or _is_integral(rewriter, zero)
    if not cast or cast[0].dtype not in (U8, I8) or not whole_zero:
        return None
    fits = all(_varies_only_along(y, axis) for y in (scaling[1], zero) if y is not None)
    return _Quantised(cast[0], unbroadcast(scaling[1]), zero and unbroadcast(zero)) if fits else None


def _as_integer_product(rewriter: Rewriter, node: Node) -> Any:
    """Replaces a matmul or a convolution of dequantised operands with an integer product."""
    name = node.op.name
    given = node.arguments if name in ("matmul", "conv2d") else {}
    if not given or given["activation"] or given.get("layout") or given.get("groups", 1) != 1:
        return None
    weight: X = given["weight"] if name == "conv2d" else given["b"].mT if given["b"].ndim == 2 else None
    w = _quantised_source(rewriter, weight, 0) if weight and rewriter.graph.is_constant(weight) else None
    if (
        not w
        or not (x := _quantised_source(rewriter, node.reads[0], None))
        or not integer_products.takes(x.codes, w.codes)
    ):
        return None
    finishing = {"scales": by_column(ops.mul(w.scale, x.scale.reshape(())), weight.shape[0]), "bias": given["bias"]}
    if name == "matmul":
        return integer_products.linear(x.codes, w.codes, x.zero, w.zero, **finishing)
    slide = window(given["stride"], given["padding"], given["dilation"])
    pads = [*zip(slide.before, slide.after, strict=True)]
    return integer_products.convolution(
        x.codes, w.codes, x.zero, w.zero, slide.stride, pads, slide.dilation, **finishing
    )


def _scaled_in_product(rewriter: Rewriter, node: Node) -> Any:
    """Fuses `cast(sums + offsets) * scales` into an integer product, if offsets and scales vary only by column."""
    if node.op.name != "mul" or node.result.dtype != F32 or len(node.reads) != 2 or not node.result.size:
        return None
    for floats, scales in (node.reads, node.reads[::-1]):
        cast = _operands(rewriter, expanded(floats, node.result.shape), "cast")
        if not cast or cast[0].dtype != I32:
            continue
        sums, offsets = _operands(rewriter, cast[0], "add") or (cast[0], None)
        product = rewriter.producer(sums)
        if not product or product.op is not INTEGER_LINEAR or rewriter.uses[sums.buffer] > 1 or not sums.fills_buffer:
            continue
        count, scales = product.result.shape[-1], expanded(scales, sums.shape)
        axis = next(
            (at for at in range(sums.ndim) if always_equal((sums.shape[at], sums.strides[at]), (count, 4))), None
        )
        if all(_varies_only_along(x, axis) for x in (scales, offsets) if x is not None):
            vectors = {"scales": scales, "offsets": offsets}
            made = rewriter.repeat(
                product, **{name: x and by_column(unbroadcast(x), count) for name, x in vectors.items()}
            )
            return Value(made.buffer, form_of(sums.shape, F32, sums.strides), sums.offset)
    return None


def _floats_behind_codes(rewriter: Rewriter, codes: Any) -> list[Any] | None:
    """If the codes are a lossless cast of an f32 clamp, returns the result and the input of that clamp."""
    cast = _operands(rewriter, codes, "cast") if codes.dtype in (U8, I8) else None
    if not cast or cast[0].dtype != F32 or not (clamp := _operands(rewriter, cast[0], "clamp")):
        return None
    fits = clamp[1:] == [np.iinfo(codes.dtype).min, np.iinfo(codes.dtype).max] and _is_integral(rewriter, cast[0])
    return [cast[0], clamp[0]] if fits else None


def _without_round_trip(rewriter: Rewriter, node: Node) -> Any:
    """Drops a cast to f32 of what is f32 already, or of codes that were losslessly cast from f32."""
    if node.op.name != "cast" or node.result.dtype != F32:
        return None
    if node.reads[0].dtype == F32:
        return node.reads[0]
    return floats[0] if (floats := _floats_behind_codes(rewriter, node.reads[0])) else None


def _quantised_in_product(rewriter: Rewriter, node: Node) -> Any:
    """Fuses the quantisation of an integer product's input into the product."""
    if node.op is not INTEGER_LINEAR or not (floats := _floats_behind_codes(rewriter, node.reads[0])):
        return None
    steps, zero = _operands(rewriter, floats[1], "add") or (None, None)
    rounded = _operands(rewriter, steps, "round")
    x, scale = (rounded and _operands(rewriter, rounded[0], "div")) or (None, None)
    if type(x) is not Value or not _varies_only_along(scale, None) or not _varies_only_along(zero, None):
        return None
    zero, own = unbroadcast(zero).reshape(()), node.arguments["x_zero"]
    if zero != own and (rewriter.number(zero) is None or rewriter.number(zero) != rewriter.number(own)):
        return None
    return rewriter.repeat(node, x=x, x_scale=unbroadcast(scale).reshape(()))


def recognise_integer_products(graph: Graph) -> None:
    if any(
        x.dtype in (U8, I8) for node in graph.nodes if node.op.name in ("cast", "integer_linear") for x in node.reads
    ):
        for rule in _as_integer_product, _scaled_in_product, _without_round_trip, _quantised_in_product:
            rewrite(graph, rule)
