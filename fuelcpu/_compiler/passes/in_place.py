"""Removes a copy by having the op before it write straight to the copy's destination.

The other passes assume that each result is a new buffer, so this pass comes last.
"""

from fuelcpu._compiler.ir import Graph, Kind, Node, Value
from fuelcpu._compiler.lower import COPY, writing_to


def _promote_to_results(graph: Graph) -> None:
    """A temporary that is copied whole into a result, with the same strides, becomes that result."""
    written_later, kept = set(), []
    results = {node.written.buffer for node in graph.nodes if node.written and node.written.buffer.kind is Kind.RESULT}
    for node in reversed(graph.nodes):
        source, dest = node.reads if node.op is COPY else (None, node.written)
        if source and dest and source.buffer.kind is Kind.TEMPORARY and dest.buffer in results:
            is_same = source.form is dest.form and source.fills_buffer and dest.fills_buffer
            if is_same and source.buffer not in written_later:
                source.buffer.kind, source.buffer.slot = Kind.RESULT, dest.buffer.slot
                continue
        if dest:
            written_later.add(dest.buffer)
        kept.append(node)
    graph.nodes = kept[::-1]


def _may_write_to(node: Node, dest: Value) -> bool:
    """Whether the node's result can go to `dest`, which may overlap its operands.

    An elementwise routine may write exactly over any of its inputs, and some other routines over their first.
    """
    step, *others = node.call.steps
    routine = step.call.routine
    slots = () if others else step.slots if node.op.elementwise else step.slots[: bool(routine and routine.in_place)]
    return all(not x.overlaps(dest) or (at in slots and x == dest) for at, x in enumerate(node.reads))


def _try_writing_directly(producer: Node, copy: Node) -> bool:
    """Makes `producer` write to the destination of `copy` if it can, and returns whether it does."""
    source, dest = copy.reads
    if not source.is_whole or source.buffer.kind is not Kind.TEMPORARY or not _may_write_to(producer, dest):
        return False
    if not dest.form.is_dense:
        if (
            producer.op.name in ("index_add", "scatter_add") and producer.reads[0] != dest
        ):  # They are slow on a whole view.
            return False
        if source.form is not producer.call.results[0] or not (call := writing_to(producer.call, dest.form)):
            return False
        producer.call = call
    producer.results[0] = dest
    return True


def write_in_place(graph: Graph) -> None:
    uses = graph.count_uses()
    _promote_to_results(graph)
    kept = graph.nodes[:1]
    for node in graph.nodes[1:]:
        follows_producer = (
            node.op is COPY and kept[-1].results[:1] == node.reads[:1] and uses[node.reads[0].buffer] == 1
        )
        if not (follows_producer and _try_writing_directly(kept[-1], node)):
            kept.append(node)
    graph.nodes = kept
