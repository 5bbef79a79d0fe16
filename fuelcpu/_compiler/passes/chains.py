"""Fuses the remaining elementwise ops into chains. A chain runs all its ops on one tile at a time, in the L1 cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuelcpu._compiler.ir import Buffer, Graph, Node, Value
from fuelcpu._compiler.lower import with_arguments
from fuelcpu._compiler.passes.epilogues import can_delay_reads, entry_of
from fuelcpu._core import routines
from fuelcpu._core.dtypes import INTEGERS, Array, Dtype
from fuelcpu._core.geometry import ranked
from fuelcpu._core.native import lib
from fuelcpu._core.sizes import always_equal
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Call, Planner, run
from fuelcpu.ops._spec import Spec, common_shape
from fuelcpu.ops._types import Operands, Out

if TYPE_CHECKING:
    from fuelcpu.dispatch import KernelTable


@Planner("*inputs")
def _plan_chain(*given: Any) -> Call:
    *inputs, links, dtype = given
    shape = common_shape(*inputs)
    fields = {
        "broadcast": [x.broadcast_to(shape) for x in inputs],
        "input_dtypes": [Spec.tag(x) for x in inputs],
        "length": len(links),
        "links": [
            {"call": dict(call), "sources": sources, "tile": tile, "constant": x} for call, sources, tile, x in links
        ],
    }
    return Call(routines.CHAIN, fields | ranked(shape), shape, dtype)


def _chain(inputs: Operands, links: tuple[Any, ...], dtype: Dtype, *, out: Out = None) -> Array:
    return run(_plan_chain, (links, dtype), out, *inputs)


CHAIN = OpDef(_chain, "elementwise", name="chain", elementwise=True)


def _encode_chain(nodes: Sequence[Node]) -> tuple[list[Value], list[tuple[Any, ...]]] | None:
    """Encodes the nodes as a chain: returns its inputs, and the fields of an `fc_chain_link` for each node.

    Returns None if the chain would exceed the kernel's limit on inputs, tiles or links.
    """
    inputs: dict[Value, int] = {}
    tiles: dict[Value, int] = {}
    links, last_use = [], {x: node for node in nodes for x in node.reads}
    for node in nodes:
        (step,), constant, sources = node.call.steps, 0.0, []
        for slot, operand in zip(step.slots[:-1], step.values, strict=False):
            if slot < 0:
                constant = float(operand.array())
                sources.append(lib.FC_LINK_CONSTANT)
            elif (x := node.reads[slot]) in tiles:
                sources.append(lib.FC_CHAIN_INPUTS + tiles[x])
            else:
                sources.append(inputs.setdefault(x, len(inputs)))
        tiles = {x: tile for x, tile in tiles.items() if last_use[x] is not node}
        tiles[node.result] = tile = min({*range(len(tiles) + 1)} - {*tiles.values()})
        call = tuple((name, tuple(x) if type(x) is list else x) for name, x in step.call.fields["call"].items())
        links.append((call, tuple(sources), tile, constant))
        if len(inputs) > lib.FC_CHAIN_INPUTS or tile >= lib.FC_CHAIN_TILES or len(links) > lib.FC_CHAIN_LINKS:
            return None
    return [*inputs], links


def _is_formula(node: Node, table: KernelTable | None) -> bool:
    """Whether the node can be in a chain: it must be a single call of the `map` routine, and not on integers."""
    if len(node.call.steps) > 1 or node.call.steps[0].call.routine is not routines.MAP:
        return False
    if node.call.steps[0].call.fields["call"]["dtype"] in INTEGERS:
        return False
    # Another table's costs say nothing of a chain, unless its entries are ours.
    return not table or getattr(entry_of(table, node.call), "source", None) == "portable-cpu"


def fuse_chains(graph: Graph, table: KernelTable | None) -> None:
    """Grows chains from the last node back. A node joins a chain that has its shape and holds all of its readers."""
    formulas = {node: at for at, node in enumerate(graph.nodes) if node.op.elementwise and _is_formula(node, table)}
    uses, readers = graph.count_uses(), dict[Buffer, list[Node]]()
    chains: dict[Node, list[Node]] = {}
    for node, at in reversed(formulas.items()):
        result, chains[node] = node.result, [node]
        for x in node.reads:
            readers.setdefault(x.buffer, []).append(node)
        if len(users := readers.get(result.buffer, [])) != uses[result.buffer] or not users:
            continue
        if any(chains[user] is not chains[users[0]] for user in users):
            continue
        chain = chains[users[0]]
        last = chain[-1]
        as_made = all(x == result for use in chain for x in use.reads if x.buffer is result.buffer)
        same_type = node.reads[0].itemsize // 8 == last.reads[0].itemsize // 8
        fits = as_made and same_type and always_equal(result.shape, last.result.shape) and result.dtype != np.bool_
        if fits and can_delay_reads(node.reads, graph.nodes[at + 1 : formulas[last]]) and _encode_chain([node, *chain]):
            chain.insert(0, node)
            chains[node] = chain
    kept = []
    for node in graph.nodes:
        if node not in chains or len(chain := chains[node]) == 1:
            kept.append(node)
        elif node is chain[-1]:
            inputs, links = _encode_chain(chain) or ([], [])
            arguments = {"inputs": tuple(inputs), "links": tuple(links), "dtype": node.result.dtype}
            kept.append(with_arguments(node, CHAIN, **arguments))
            kept[-1].name = CHAIN.name
            kept[-1].fused = tuple(name for link in chain for name in link.fused or [link.name])
    graph.nodes = kept
