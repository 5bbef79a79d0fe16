"""Passes that fuse an op with the one that feeds it."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from fuelcpu._core.conv_geometry import parse_layout, window
from fuelcpu._core.dtypes import FLOATS, short_name
from fuelcpu._core.geometry import ACTIVATIONS
from fuelcpu._core.layout import Layout
from fuelcpu._core.weight_formats import Coding
from fuelcpu.dispatch import Entry, KernelTable, default_table
from fuelcpu.graph._ir import Graph, Node, Value, Weight
from fuelcpu.graph._lowering import Lowered, node_of
from fuelcpu.ops._conv import TRANSPOSED
from fuelcpu.ops._products import PRODUCT, RESIDUAL_LAYER
from fuelcpu.ops._registry import OPS, OpDef

# A core's rough rates. Only their ratio matters, since costs are only compared.
_FLOPS_PER_NS, _BYTES_PER_NS = 50, 15

LINEAR: OpDef = OPS["linear"]
CONV: OpDef = OPS["conv2d"]
_GELUS = {OPS["gelu_tanh"]: "tanh", OPS["gelu_erf"]: "none"}

own_table = cache(default_table)


def in_place_of(node: Node, op: OpDef, arguments: dict[str, Any], named: Node | None = None) -> Node:
    """A node whose result has the bytes of the old one's, though maybe another shape."""
    new = node_of(op, op.bind((), arguments)[0] if len(arguments) < len(op.roles) else [arguments[x] for x in op.roles])
    new.results[0] = node.results[0].seen_as(new.results[0].form)
    if named:
        new.name, new.fused = named.name, named.fused
    return new


def _as_transposed(x: Value, weight: Any, bias: Any = None, input_shape: Any = None, **o: Any) -> dict[str, Any]:
    if input_shape:
        kernel = (weight.coding if type(weight) is Weight else weight.form).shape[2:]
        slide = window(o["stride"], o["padding"], o["dilation"])
        axes = zip(input_shape[2:], x.form.shape[2:], slide.stride, slide.extents(kernel), strict=True)
        o["output_padding"] = tuple(size - (count - 1) * stride - extent for size, count, stride, extent in axes)
    options = tuple(o[name] for name in ("stride", "padding", "dilation", "groups", "output_padding", "winograd"))
    return {"x": x, "weight": weight, "bias": bias, "options": options, "activation": None}


def _as_nf4_layer(x: Value, packed: Value, absmax: Value, block_size: int) -> dict[str, Any]:
    rows, half = packed.form.shape
    return {"x": x, "w": Weight(Coding("nf4", (rows, 2 * half), block_size), (packed, absmax))}


_GENERAL_FORMS: dict[OpDef, tuple[OpDef, Callable[..., dict[str, Any]]]] = {
    OPS["matmul"]: (PRODUCT, dict),
    OPS["fused_linear"]: (PRODUCT, dict),
    OPS["qmatmul"]: (LINEAR, dict),
    OPS["nf4_matmul"]: (LINEAR, _as_nf4_layer),
    OPS["conv_transpose2d"]: (TRANSPOSED, _as_transposed),
    OPS["conv2d_backward_input"]: (TRANSPOSED, lambda grad, **rest: _as_transposed(grad, **rest)),
}


def generalise(graph: Graph) -> None:
    """Leaves four kinds of product, each of which takes a bias and an activation."""
    nodes = graph.nodes.copy()
    for at, node in enumerate(nodes):
        if general := _GENERAL_FORMS.get(node.call.op):
            nodes[at] = in_place_of(node, general[0], general[1](**node.arguments), node)
    graph.replace(nodes)


def _is_open_product(first: Node, link: Value, second: Node) -> bool:
    fits = (
        first.call.op in (LINEAR, RESIDUAL_LAYER, PRODUCT, CONV, TRANSPOSED) and short_name(link.form.dtype) in FLOATS
    )
    return fits and second.results[0].form.size == link.form.size and not first.arguments["activation"]


def _other_operand(link: Value, second: Node) -> Value | None:
    others = [x for x in second.reads if x is not link and x.form.dtype == link.form.dtype]
    return others[0] if others else None


def _bias_into_product(first: Node, link: Value, second: Node) -> Node | None:
    bias = _other_operand(link, second)
    if not bias or bias.form.size not in bias.form.shape or not _is_open_product(first, link, second):
        return None
    arguments, made, shape, axis = first.arguments, first.results[0].form.shape, link.form.shape, -1
    if first.call.op in (CONV, TRANSPOSED):
        axis, fits = parse_layout(arguments.get("layout")).out_order.index(1) - 4, shape == made
    else:
        fits = shape[-1:] == made[-1:] and ("b" not in arguments or len(arguments["b"].form.shape) > 1)
    sizes = bias.form.shape
    if (
        not fits
        or arguments["bias"]
        or min(len(sizes), len(shape)) < -axis
        or not bias.form.size == sizes[axis] == shape[axis]
    ):
        return None
    vector = bias.seen_as(bias.form.viewed(lambda x: x.reshape(-1, copy=False))[0][0]) if len(sizes) > 1 else bias
    return in_place_of(second, first.call.op, arguments | {"bias": vector}, first)


def _residual_into_layer(first: Node, link: Value, second: Node) -> Node | None:
    """Only in the working types, where the sum is rounded no less than it was."""
    if first.call.op is not LINEAR or link.form.dtype.itemsize < 4 or not _is_open_product(first, link, second):
        return None
    residual, arguments = _other_operand(link, second), first.arguments
    shape = first.results[0].form.shape
    if not residual or not residual.form.is_dense or residual.form.shape != link.form.shape:
        return None
    if type(weight := arguments["w"]) is Weight and not weight.coding.kind.takes_residual:
        return None
    return in_place_of(second, RESIDUAL_LAYER, arguments | {"residual": residual.reshaped(shape)}, first)


def _activation_into_product(first: Node, link: Value, second: Node) -> Node | None:
    if not _is_open_product(first, link, second):
        return None
    return in_place_of(second, first.call.op, first.arguments | {"activation": second.name}, first)


def _inputs(first: Node, link: Value, op: str, count: int, broadcast: bool = False) -> list[Value] | None:
    """The first node's, if it is that op on arrays of the link's type, shaped as the link is."""
    if first.call.op is not OPS[op] or [x.form.dtype for x in first.reads] != [link.form.dtype] * count:
        return None
    if broadcast or all(x.form.shape == link.form.shape for x in first.reads):
        return first.reads
    fits = all(x.form is first.results[0].form for x in first.reads)
    return [x.reshaped(link.form.shape) for x in first.reads] if fits else None


def _silu_mul(first: Node, link: Value, second: Node) -> Node | None:
    if (gate := _inputs(first, link, "silu", 1)) and (up := _other_operand(link, second)):
        return in_place_of(second, OPS["silu_mul"], {"gate": gate[0], "up": up})
    return None


def _bias_gelu(first: Node, link: Value, second: Node) -> Node | None:
    if pair := _inputs(first, link, "add", 2, broadcast=True):
        return in_place_of(
            second, OPS["bias_gelu"], {"x": pair[0], "bias": pair[1], "approximate": _GELUS[second.call.op]}
        )
    return None


def _add_layer_norm(first: Node, link: Value, second: Node) -> Node | None:
    if link is second.reads[0] and (pair := _inputs(first, link, "add", 2)):
        return in_place_of(second, OPS["add_layer_norm"], second.arguments | {"x": pair[0], "residual": pair[1]})
    return None


# Each rule with the ops that may come second. A rule is tried on the whole graph before the next.
_RULES = [
    (_bias_into_product, {OPS["add"]}),
    (_add_layer_norm, {OPS["layer_norm"]}),
    (_residual_into_layer, {OPS["add"]}),
    (_silu_mul, {OPS["mul"]}),
    (_activation_into_product, {OPS[name] for name in ACTIVATIONS if name}),
    (_bias_gelu, set(_GELUS)),
]


def keeps_bits(fused: Node) -> bool:
    """Not if it saves a rounding to a narrow type, or may start a convolution's sum from the bias."""
    return fused.results[0].form.dtype.itemsize >= 4 and fused.call.op not in (CONV, TRANSPOSED)


def entry_of(table: KernelTable, call: Lowered) -> Entry | None:
    forms = [x.form for x in call.steps[-1].values if x]
    keys = ([short_name(forms[0].dtype)] * count for count in (len(forms), 2, 3, 4, 5))
    return next((entry for key in keys for entry in table.lookup_alternatives(call.op.key, key)), None)


def _nanoseconds(table: KernelTable, call: Lowered) -> float:
    if not (entry := entry_of(table, call)):
        return math.inf
    step = call.steps[-1]
    params = step.call.fields | {"batch": math.prod(step.call.fields.get("batch", ()))}
    cost = entry.cost([Layout(x.form.shape) for x in step.values if x], params)
    return cost.kernel_overhead_ns + cost.flops / _FLOPS_PER_NS + cost.bytes_moved / _BYTES_PER_NS


def is_undisturbed(reads: Sequence[Value], between: Sequence[Node | None]) -> bool:
    """Whether a node could read these later."""
    written = {dest.buffer for node in between if node and (dest := node.written)}
    return not any(x.buffer in written for x in reads)


def _cheaper_fusion(
    table: KernelTable, rule: Callable[..., Node | None], first: Lowered, name: str, second: Lowered, slot: int
) -> tuple[Node, list[int]] | None:
    """A fused node on stand-ins, and the place of each of its reads among those of the two."""
    pair = [Node(call, [*map(Value.new, call.read_forms)]) for call in (first, second)]
    pair[0].name, fused = name, None
    if (link := pair[1].reads[slot]).form.dtype == first.results[0].dtype:
        fused = rule(pair[0], link, pair[1])
    if not fused or _nanoseconds(table, fused.call) >= _nanoseconds(table, first) + _nanoseconds(table, second):
        return None
    buffers = [x.buffer for node in pair for x in node.reads]
    return fused, [buffers.index(x.buffer) for x in fused.reads]


def fuse_pairs(graph: Graph, table: KernelTable) -> None:
    """A fused node takes the second one's place. It must be the only reader of the first."""
    nodes: list[Node | None] = [*graph.nodes]
    used = [node.call.op for node in graph.nodes]
    uses, fusion = graph.uses, cache(partial(_cheaper_fusion, table))  # A model's layers repeat.
    makers = {node.results[0].buffer: at for at, node in enumerate(graph.nodes) if node.results}
    for rule, seconds in (x for x in _RULES if not x[1].isdisjoint(used)):
        for at, second in [(at, node) for at, node in enumerate(nodes) if node and node.call.op in seconds]:
            for slot, link in enumerate(second.reads):
                source = makers.get(link.buffer)
                if source is None or uses[link.buffer] > 1 or not (first := nodes[source]) or not link.is_whole:
                    continue
                found = fusion(rule, first.call, first.name, second.call, slot)
                if found and is_undisturbed(first.reads, nodes[source + 1 : at]):
                    (like, places), reads = found, first.reads + second.reads
                    fused = Node(like.call, [reads[x].seen_as(y.form) for x, y in zip(places, like.reads, strict=True)])
                    fused.results[0] = second.results[0].seen_as(like.results[0].form)
                    fused.name, fused.fused = like.name, (*(first.fused or [first.name]), second.name)
                    nodes[source], nodes[at] = None, fused
                    break
    graph.replace([*filter(None, nodes)])
