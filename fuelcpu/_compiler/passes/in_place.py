"""Lets ops put their results where copies would take them. After this a result need not be new, so it comes last."""

from fuelcpu._compiler.ir import Graph, Kind, Node, Value
from fuelcpu._compiler.lower import COPY, writing_to


def _become_results(graph: Graph) -> None:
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
    """An elementwise routine may write over any of its inputs, and some others over their first."""
    step, *others = node.call.steps
    routine = step.call.routine
    slots = () if others else step.slots if node.op.elementwise else step.slots[: bool(routine and routine.in_place)]
    return all(not x.overlaps(dest) or (at in slots and x == dest) for at, x in enumerate(node.reads))


def _took_over(maker: Node, copy: Node) -> bool:
    source, dest = copy.reads
    if not source.is_whole or source.buffer.kind is not Kind.TEMPORARY or not _may_write_to(maker, dest):
        return False
    if not dest.form.is_dense:
        if maker.op.name in ("index_add", "scatter_add") and maker.reads[0] != dest:  # They are slow on a whole view.
            return False
        if source.form is not maker.call.results[0] or not (call := writing_to(maker.call, dest.form)):
            return False
        maker.call = call
    maker.results[0] = dest
    return True


def write_in_place(graph: Graph) -> None:
    uses = graph.count_uses()
    _become_results(graph)
    kept = graph.nodes[:1]
    for node in graph.nodes[1:]:
        follows_maker = node.op is COPY and kept[-1].results[:1] == node.reads[:1] and uses[node.reads[0].buffer] == 1
        if not (follows_maker and _took_over(kept[-1], node)):
            kept.append(node)
    graph.nodes = kept
