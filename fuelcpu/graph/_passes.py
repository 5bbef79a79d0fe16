"""The passes that only drop or redirect nodes. Each changes a graph's nodes, and none its meaning."""

from typing import Any

from fuelcpu.graph._ir import Buffer, Graph, Kind, Node, Value
from fuelcpu.graph._lowering import COPY, writing_to


def drop_dead(graph: Graph) -> None:
    uses = graph.uses
    if all(node.call.op is not COPY if node.written else node.results[0].buffer in uses for node in graph.nodes):
        return
    needed, kept = {x.buffer for x in graph.outputs}, []
    for node in reversed(graph.nodes):
        if (dest := node.written) is None:
            wanted = node.call.may_fail or any(x.buffer in needed for x in node.results)
        else:
            wanted = dest.buffer in needed or dest.buffer.kind is not Kind.TEMPORARY or node.call.op is not COPY
        if wanted:
            kept.append(node)
            needed.update([x.buffer for x in node.reads])
            if dest and node.call.op is COPY and dest.is_whole and node.reads[0].buffer is not dest.buffer:
                needed.discard(dest.buffer)  # What it held before does not matter.
    graph.replace(kept[::-1])


def drop_repeated(graph: Graph) -> None:
    changing = graph.written | {x.buffer for x in graph.outputs}
    first: dict[Any, Node] = {}
    same: dict[Buffer, Buffer] = {}
    kept = []
    for node in graph.nodes:
        if same:
            node.reads = [x._replace(buffer=same[x.buffer]) if x.buffer in same else x for x in node.reads]
        earlier = first.setdefault((node.call, *node.reads), node)
        if earlier is node or any(x.buffer in changing for x in (*node.reads, *node.results, *earlier.results)):
            kept.append(node)
        else:
            same |= {ours.buffer: theirs.buffer for ours, theirs in zip(node.results, earlier.results, strict=True)}
    graph.replace(kept)


def _may_write_to(node: Node, dest: Value) -> bool:
    """An elementwise routine may write over any of its inputs, and some others over their first."""
    step, *others = node.call.steps
    routine = step.call.routine
    slots = (
        () if others else step.slots if node.call.op.elementwise else step.slots[: bool(routine and routine.in_place)]
    )
    return all(not x.overlaps(dest) or (at in slots and x == dest) for at, x in enumerate(node.reads))


def write_in_place(graph: Graph) -> None:
    """Lets an op put its result where a copy would take it. After this a result need not be new, so it comes last."""
    if COPY not in [node.call.op for node in graph.nodes]:
        return
    uses, kept = graph.uses, graph.nodes[:1]
    for node in graph.nodes[1:]:
        if node.call.op is COPY and kept[-1].results[:1] == node.reads[:1]:
            source, dest = node.reads
            alone = uses[source.buffer] == 1 and source.is_whole and _may_write_to(kept[-1], dest)
            if (
                alone
                and not dest.form.is_dense
                and source.form is kept[-1].call.results[0]
                and (call := writing_to(kept[-1].call, dest.form))
            ):
                kept[-1].call, kept[-1].results[0] = call, dest
                continue
            if alone and dest.form.is_dense:
                kept[-1].results[0] = dest
                continue
        kept.append(node)
    graph.replace(kept)
