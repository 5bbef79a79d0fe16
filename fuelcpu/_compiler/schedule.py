"""Cuts a graph into stages: segments of nodes that run in one call into C, and the external steps between them."""

from collections.abc import Iterable

from fuelcpu._compiler.ir import External, Graph, Kind, Node
from fuelcpu._runtime import ExternalStep, Segment

Stage = tuple[Segment | ExternalStep, list[Node]]


class _Scheduler:
    """Collects nodes into an open segment, until an external step forces that segment to close."""

    def __init__(self, graph: Graph) -> None:
        self.stages: list[Stage] = []
        self.allocations = dict(graph.allocations)
        self._open()

    def _open(self) -> None:
        self._nodes, self._used, self._filled = list[Node](), dict[int, None](), set[int]()
        self._writes_argument = False

    def close(self) -> None:
        if self._nodes:
            self.stages.append((Segment([*self._used], self._writes_argument), self._nodes))
            self._open()

    def allocate(self, slots: Iterable[int]) -> None:
        self.stages += [(self.allocations.pop(slot), []) for slot in slots if slot in self.allocations]

    def add_external(self, node: Node) -> None:
        """Adds an external step, ahead of the open segment if dependencies allow, so as not to split the segment."""
        step = node.call.step
        if node.written or self._writes_argument or not self._filled.isdisjoint(step.slots):
            self.close()
        step.writes_argument = bool(node.written)
        self.allocate(step.slots)
        self.stages.append((step, []))

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        used = [slot for x in node.reads + node.results if (slot := x.buffer.slot) is not None]
        self.allocate(used)
        self._used |= dict.fromkeys(used)
        for buffer in (x.buffer for x in (*node.results, node.written) if x):
            if buffer.slot is not None:
                self._filled.add(buffer.slot)
                self._writes_argument |= buffer.kind is Kind.ARGUMENT


def stages_of(graph: Graph) -> list[Stage]:
    """The graph's stages in order, each with its nodes. A stage also lists the slots that can be freed after it."""
    scheduler = _Scheduler(graph)
    for node in graph.nodes:
        (scheduler.add_external if type(node.call) is External else scheduler.add)(node)
    scheduler.close()
    scheduler.allocate([*scheduler.allocations])

    made = {stage.result for stage, _ in scheduler.stages if type(stage) is ExternalStep} - graph.returned
    last_users = {slot: stage for stage, _ in scheduler.stages for slot in stage.slots if slot in made}
    for slot, stage in last_users.items():
        stage.frees.append(slot)
    return scheduler.stages
