"""Fuses an op with the one that feeds it: a product with its bias, residual and activation, and a few other pairs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from fuelcpu._compiler.integer_products import INTEGER_LINEAR
from fuelcpu._compiler.ir import Graph, Node, Value, Weight
from fuelcpu._compiler.lower import Lowering, with_arguments
from fuelcpu._compiler.passes.products import CONV, LINEAR, PRODUCT, TRANSPOSED
from fuelcpu._core.conv_geometry import parse_layout
from fuelcpu._core.dtypes import FLOATS, short_name
from fuelcpu._core.geometry import ACTIVATIONS
from fuelcpu._core.layout import Layout
from fuelcpu._core.sizes import always_equal, sample_of
from fuelcpu.ops._registry import OPS, OpDef

if TYPE_CHECKING:
    from fuelcpu.dispatch import Entry, KernelTable

# A core's rough rates. Only their ratio matters, since costs are only compared.
_FLOPS_PER_NS, _BYTES_PER_NS = 50, 15

_GELUS = {OPS["gelu_tanh"]: "tanh", OPS["gelu_erf"]: "none"}

PairRule = Callable[[Node, Value, Node], Node | None]
"""Takes `first`, `link` and `second`, where `link` is the view of the first node's result that the second node reads.

Returns one node that does the work of both, or None.
"""


def _fused(second: Node, op: OpDef, arguments: dict[str, Any], named: Node | None = None) -> Node:
    """Makes the fused node. Its result has the bytes of the second node's result, though maybe another shape."""
    made = with_arguments(second, op, **arguments)
    made.name = named.name if named else op.name
    return made


def _can_take_epilogue(first: Node, link: Value, second: Node) -> bool:
    """Whether `first` is a float product that has no activation yet, and `second` does not broadcast its result."""
    fits = first.op in (LINEAR, INTEGER_LINEAR, PRODUCT, CONV, TRANSPOSED) and short_name(link.dtype) in FLOATS
    return fits and always_equal(second.result.size, link.size) and not first.arguments["activation"]


def _other_operand(link: Value, second: Node) -> Value | None:
    others = [x for x in second.reads if x is not link and x.dtype == link.dtype]
    return others[0] if others else None


def _bias_into_product(first: Node, link: Value, second: Node) -> Node | None:
    bias = _other_operand(link, second)
    if not bias or not _can_take_epilogue(first, link, second):
        return None
    arguments, made, shape, axis = first.arguments, first.result.shape, link.shape, -1
    if first.op in (CONV, TRANSPOSED):
        axis = parse_layout(arguments.get("layout")).out_order.index(1)
        axis, fits = axis - link.ndim, always_equal(shape[: axis + 1], made[: axis + 1])
    else:
        fits = always_equal(shape[-1:], made[-1:]) and ("b" not in arguments or len(arguments["b"].shape) > 1)
    if not fits or arguments["bias"] or arguments.get("residual") or min(bias.ndim, link.ndim) < -axis:
        return None
    if not always_equal((bias.size, bias.shape[axis]), (shape[axis], shape[axis])):
        return None
    return _fused(second, first.op, arguments | {"bias": bias.transpose([axis])}, first)


def _residual_into_layer(first: Node, link: Value, second: Node) -> Node | None:
    """Fuses a residual add into a linear layer. Only in f32 and f64, where fusing skips no rounding before the add."""
    if (
        first.op not in (LINEAR, INTEGER_LINEAR)
        or link.dtype.itemsize < 4
        or not _can_take_epilogue(first, link, second)
    ):
        return None
    residual, arguments = _other_operand(link, second), first.arguments
    shape = first.result.shape
    if (
        arguments["residual"]
        or not residual
        or not residual.form.is_dense
        or not always_equal(residual.shape, link.shape)
    ):
        return None
    if type(weight := arguments["w"]) is Weight and not weight.coding.kind.takes_residual:
        return None
    return _fused(second, first.op, arguments | {"residual": residual.reshape(shape)}, first)


def _activation_into_product(first: Node, link: Value, second: Node) -> Node | None:
    if not _can_take_epilogue(first, link, second):
        return None
    return _fused(second, first.op, first.arguments | {"activation": second.op.name}, first)


def _operands_if_op(first: Node, link: Value, op: str, count: int, broadcast: bool = False) -> list[Value] | None:
    """The operands of `first`, if it applies `op` to `count` arrays of the link's dtype. Otherwise None.

    Unless `broadcast` is true, the operands must have the link's shape, or be reshaped to it.
    """
    if first.op is not OPS[op] or [x.dtype for x in first.reads] != [link.dtype] * count:
        return None
    if broadcast or all(always_equal(x.shape, link.shape) for x in first.reads):
        return first.reads
    fits = all(x.form is first.result.form for x in first.reads)
    return [x.reshape(link.shape) for x in first.reads] if fits else None


def _silu_mul(first: Node, link: Value, second: Node) -> Node | None:
    if not always_equal(second.result.size, link.size):  # A gate that is broadcast would be computed many times.
        return None
    if (gate := _operands_if_op(first, link, "silu", 1)) and (up := _other_operand(link, second)):
        return _fused(second, OPS["silu_mul"], {"gate": gate[0], "up": up})
    return None


def _bias_gelu(first: Node, link: Value, second: Node) -> Node | None:
    if pair := _operands_if_op(first, link, "add", 2, broadcast=True):
        return _fused(second, OPS["bias_gelu"], {"x": pair[0], "bias": pair[1], "approximate": _GELUS[second.op]})
    return None


def _add_layer_norm(first: Node, link: Value, second: Node) -> Node | None:
    if link is second.reads[0] and (pair := _operands_if_op(first, link, "add", 2)):
        return _fused(second, OPS["add_layer_norm"], second.arguments | {"x": pair[0], "residual": pair[1]})
    return None


def entry_of(table: KernelTable, call: Lowering) -> Entry | None:
    """The table's first entry for the lowering's op and dtype, or None."""
    forms = [x.form for x in call.steps[-1].values if x]
    keys = ([short_name(forms[0].dtype)] * count for count in (len(forms), 2, 3, 4, 5))
    return next((entry for key in keys for entry in table.lookup_alternatives(call.op.key, key)), None)


def _nanoseconds(table: KernelTable, call: Lowering) -> float:
    """The time that the table's cost model predicts for a lowering, or infinity if the table has no entry."""
    if not (entry := entry_of(table, call)):
        return math.inf
    step = call.steps[-1]
    params = sample_of(step.call.fields | {"batch": math.prod(step.call.fields.get("batch", ()))})
    cost = entry.cost([Layout(sample_of(x.shape)) for x in step.values if x], params)
    return cost.kernel_overhead_ns + cost.flops / _FLOPS_PER_NS + cost.bytes_moved / _BYTES_PER_NS


def can_delay_reads(reads: Sequence[Value], between: Sequence[Node | None]) -> bool:
    """Whether no node in `between` writes to the buffers of `reads`, so that their reader can move past those nodes."""
    written = {dest.buffer.root for node in between if node and (dest := node.written)}
    return not any(x.buffer.root in written for x in reads)


def _cheaper_fusion(
    table: KernelTable | None, rule: PairRule, first: Lowering, name: str, second: Lowering, slot: int
) -> tuple[Node, list[int]] | None:
    """Tries the rule on two lowerings with placeholder operands, so that the answer can be cached.

    Returns the fused node, and the index of each of its reads among the reads of the pair. Returns None if the rule
    does not apply, or if by the table's costs the fusion does not pay.
    """
    pair = [Node(call, [*map(Value.new, call.read_forms)]) for call in (first, second)]
    pair[0].name, fused = name, None
    if (link := pair[1].reads[slot]).dtype == first.results[0].dtype:
        fused = rule(pair[0], link, pair[1])
    if not fused:
        return None
    if table and _nanoseconds(table, fused.call) >= _nanoseconds(table, first) + _nanoseconds(table, second):
        return None
    buffers = [x.buffer for node in pair for x in node.reads]
    return fused, [buffers.index(x.buffer) for x in fused.reads]


def _fuse_pairs(graph: Graph, table: KernelTable | None, rule: PairRule, *seconds: str) -> None:
    """Applies the rule to each pair whose second op is named in `seconds` and is the only reader of the first.

    The fused node takes the second node's place.
    """
    nodes: list[Node | None] = [*graph.nodes]
    if not (candidates := [(at, x) for at, x in enumerate(graph.nodes) if x.op.name in seconds]):
        return
    uses, fusion = graph.count_uses(), cache(partial(_cheaper_fusion, table, rule))  # Layers repeat.
    producers = {node.result.buffer: at for at, node in enumerate(graph.nodes) if node.results and not node.call.out}
    for at, second in candidates:
        for slot, link in enumerate(second.reads):
            source = producers.get(link.buffer)
            if source is None or uses[link.buffer] > 1 or not (first := nodes[source]) or not link.is_whole:
                continue
            found = link.buffer not in graph.recipes and fusion(first.call, first.name, second.call, slot)
            if found and can_delay_reads(first.reads, nodes[source + 1 : at] if graph.written else ()):
                (like, places), reads = found, first.reads + second.reads
                fused = Node(like.call, [reads[x].seen_as(y.form) for x, y in zip(places, like.reads, strict=True)])
                fused.results[0] = second.result.seen_as(like.result.form)
                fused.name, fused.fused = like.name, (*(first.fused or [first.name]), *(second.fused or [second.name]))
                nodes[source], nodes[at] = None, fused
                break
    graph.nodes = [*filter(None, nodes)]


def fuse_biases(graph: Graph, table: KernelTable | None) -> None:
    _fuse_pairs(graph, table, _bias_into_product, "add")


def fuse_gates(graph: Graph, table: KernelTable | None) -> None:
    _fuse_pairs(graph, table, _silu_mul, "mul")


def fuse_epilogues(graph: Graph, table: KernelTable | None) -> None:
    """Fuses residuals, activations and the remaining pairs. Each rule is tried on the whole graph before the next."""
    _fuse_pairs(graph, table, _add_layer_norm, "layer_norm")
    _fuse_pairs(graph, table, _residual_into_layer, "add")
    _fuse_pairs(graph, table, _activation_into_product, *filter(None, ACTIVATIONS))
    _fuse_pairs(graph, table, _bias_gelu, "gelu_tanh", "gelu_erf")
