"""Turns "copy, change the copy, copy it back" into a change in place. Functional graphs update a KV cache that way."""

from bisect import bisect_right
from collections import defaultdict

from fuelcpu._compiler.ir import Buffer, External, Graph, Kind, Node, Value
from fuelcpu._compiler.lower import COPY, with_reads
from fuelcpu._compiler.passes.rewriter import view_in


class _CopyEliminator:
    """The graph's nodes, with None for each that has been removed, and an index of the users of each buffer."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[Node | None](graph.nodes)
        self.users = defaultdict[Buffer, list[int]](list)
        """The places of the nodes that read or write each root buffer, in order."""
        for at, node in enumerate(graph.nodes):
            for buffer in {x.buffer.root for x in node.reads}:
                self.users[buffer].append(at)
        self.external_slots = {at for x in graph.nodes if type(x.call) is External for at in x.call.step.slots}

    def users_after(self, x: Value, place: int) -> list[tuple[int, Node]]:
        places = self.users[x.buffer.root]
        return [(at, node) for at in places[bisect_right(places, place) :] if (node := self.nodes[at])]

    def can_merge(self, source: Value, copy: Value, place: int) -> bool:
        """Whether `source` can stand in for `copy` in all the nodes after index `place`."""
        root, later = source.buffer.root, self.users_after(source, place)
        if not later:
            return root.kind is Kind.TEMPORARY and root in self.graph.written and source.is_whole
        back_at, back = later[0]
        if back.op is not COPY or back.reads != [copy, source] or root.slot in self.external_slots:
            return False
        # After the copy back, the two hold the same values until either changes.
        left = self.users_after(copy, back_at)
        changed = {node.written.buffer.root for _, node in (*left, *later[1:]) if node.written}
        return not left or changed.isdisjoint([root, copy.buffer])

    def merge(self, source: Value, copy: Value, place: int) -> None:
        """Removes the copy at `place` and redirects its users to `source`, if all their views can be translated."""
        users = self.users_after(copy, place)
        reads = [[view_in(x, copy, source) if x.buffer is copy.buffer else x for x in node.reads] for _, node in users]
        if all(map(all, reads)):
            self.nodes[place] = None
            for (at, node), values in zip(users, reads, strict=True):
                moved = with_reads(node, [*filter(None, values)])
                moved.written = None if moved.call.writes is None else moved.reads[moved.call.writes]
                self.nodes[at] = None if moved.op is COPY and moved.reads[0] == moved.reads[1] else moved
            self.users[source.buffer.root] = sorted({*self.users[source.buffer.root], *self.users[copy.buffer]})


def update_in_place(graph: Graph) -> None:
    """Removes such copies from the last to the first, so that the outermost of nested updates goes first."""
    if not any(buffer.kind is Kind.TEMPORARY for buffer in graph.written):
        return
    copies = _CopyEliminator(graph)
    for place in reversed(range(len(graph.nodes))):
        if (node := copies.nodes[place]) and node.op is COPY:
            source, copy = node.reads
            is_new = copy.buffer.kind is Kind.TEMPORARY and copy.is_whole and copies.users[copy.buffer][0] == place
            if is_new and copies.can_merge(source, copy, place):
                copies.merge(source, copy, place)
    graph.nodes = [*filter(None, copies.nodes)]
