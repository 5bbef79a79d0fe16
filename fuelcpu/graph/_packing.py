"""Passes that give a graph its own copies of its constants, so that no change from outside is half seen."""

from collections.abc import Collection
from operator import itemgetter
from typing import Any

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._core.conv_geometry import parse_layout
from fuelcpu._core.dtypes import FLOATS, short_name
from fuelcpu.graph._constants import Constants
from fuelcpu.graph._fusions import CONV, LINEAR, in_place_of
from fuelcpu.graph._ir import Graph, Kind, Node, Value, Weight, form_of
from fuelcpu.graph._memory import Memory
from fuelcpu.ops._products import PRODUCT, RESIDUAL_LAYER
from fuelcpu.ops._registry import OPS, OpDef

_WIDEST_VECTOR = 16
_LOOKUP, _CONV1D = OPS["index_select"], OPS["conv1d"]
_ON_WEIGHTS = {LINEAR, RESIDUAL_LAYER, PRODUCT, CONV, _CONV1D, _LOOKUP, OPS["grouped_linear"]}


def _product_as_layer(a: Value, b: Value, reorders: bool, **rest: Any) -> dict[str, Any] | None:
    """Packing keeps the bits of a product only if b is row-major and fills a vector."""
    form = b.form
    if len(form.shape) < 2 or form.size != form.shape[-2] * form.shape[-1] or short_name(form.dtype) not in FLOATS:
        return None
    if form.shape[-1] < _WIDEST_VECTOR or not (reorders or form.strides[-1] == form.dtype.itemsize):
        return None
    return {"x": a, "w": b.seen_as(form_of(form.shape[:-3:-1], form.dtype, form.strides[:-3:-1])), **rest}


def _packable(node: Node, reorders: bool) -> tuple[OpDef, dict[str, Any], str] | None:
    """The op and arguments to use, and the name of the weight among them."""
    op, arguments = node.call.op, node.arguments
    if op is PRODUCT:
        layer = _product_as_layer(**arguments, reorders=reorders)
        return (LINEAR, layer, "w") if layer else None
    if op is CONV:
        usual = parse_layout(arguments["layout"]).w_order == (0, 1, 2, 3) and type(arguments["weight"]) is Value
        return (op, arguments, "weight") if usual else None
    if op is _LOOKUP:
        return (op, arguments, "x") if type(arguments["x"]) is Weight else None
    return op, arguments, "weight" if op is _CONV1D else "w"


def pack_weights(graph: Graph, constants: Constants, lasting: Collection[Memory], reorders: bool) -> list[PackedWeight]:
    """Unless it `reorders`, `matmul` keeps its order of summation. The plan must keep what this returns."""
    kept, nodes = [], graph.nodes.copy()
    for at, node in enumerate(nodes):
        if (
            node.call.op not in _ON_WEIGHTS
            or not node.reads[node.call.op is not _LOOKUP and len(node.reads) > 1].buffer.memory
        ):
            continue
        if not (found := _packable(node, reorders)):
            continue
        op, arguments, name = found
        weight = arguments[name]
        coding, parts = (weight.coding, [*weight.parts]) if type(weight) is Weight else (None, [weight])
        if (coding and coding.packed) or not all(
            type(x) is Value and x.buffer.kind is Kind.CONSTANT and x.form.size for x in parts
        ):
            continue

        def pack(coding: Any = coding, parts: Any = parts) -> PackedWeight:
            arrays = [x.array() for x in parts]
            return PackedWeight(QuantizedWeight._of(coding, *arrays) if coding else arrays[0])

        if all(x.buffer.memory in lasting for x in parts):
            extras = [(x.buffer.memory.address + x.offset, x.buffer.memory.fingerprint()) for x in parts[1:]]
            packed = constants.derived(parts[0], (coding, *extras), pack)
        else:
            kept.append(packed := constants.by_content(parts, coding, pack))
        nodes[at] = in_place_of(node, op, arguments | {name: constants.in_place(packed)[0]}, node)
    graph.replace(nodes)
    return kept


def copy_constants(graph: Graph, constants: Constants) -> None:
    """The tracer has copied the small ones, and those that the function made. Read-only memory stays in place."""
    live = {x for x in graph.uses if x.owner is x.memory and x.kind is Kind.CONSTANT and x.memory.writable}
    for node in (node for node in graph.nodes if live and not live.isdisjoint(map(itemgetter(0), node.reads))):
        node.reads = [constants.copied(x) if x.buffer in live else x for x in node.reads]
    graph.replace(graph.nodes, changed=bool(live))
