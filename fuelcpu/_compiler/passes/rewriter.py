"""The traversal that most passes use. It offers each node to a rule, which may record other ops in the node's place."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from fuelcpu._compiler.builder import Builder
from fuelcpu._compiler.evaluation import evaluate
from fuelcpu._compiler.ir import Buffer, External, Graph, Node, Value
from fuelcpu._compiler.lower import with_reads
from fuelcpu._core.sizes import always_equal
from fuelcpu._core.views import relocated
from fuelcpu.ops._tracing import tracing

Rule = Callable[["Rewriter", Node], Any]
"""Returns None to keep the node, or else a replacement for each result, of the same shape and with any strides."""


def view_in(view: Value, old: Value, new: Value) -> Value | None:
    """Translates `view`, a view of the dense `old`, into a view of `new`, which has the same elements as `old`.

    Returns None if the strides of `new` allow no such view.
    """
    if new.form.is_dense or not view.size:
        return Value(new.buffer, view.form, new.offset + view.offset if view.size else new.offset)
    if view == old and always_equal(old.shape, new.shape):
        return new
    found = view.dtype == old.dtype and relocated(view.geometry, old.geometry, new.geometry)
    return new.viewed(*found) if found else None


class Rewriter(Builder):
    """Rebuilds a graph node by node, and lets a rule look back at the nodes that produced its operands.

    The rewriter is the active tracer while a rule runs, so the rule records new nodes by calling `fuelcpu.ops`. Later
    readers of a replaced result are redirected to the replacement.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.uses = graph.count_uses()
        """How often each buffer is read. The counts date from before the walk, so use them only to judge what pays."""
        self._producers: dict[Buffer, tuple[Node, int]] = {}
        self._last_writes: dict[Buffer, int] = {}
        self._replaced: dict[Buffer, tuple[Value, Value]] = {}
        self._dense_copies: dict[Buffer, Value] = {}

    def walk(self, rule: Rule) -> bool:
        """Applies the rule to each node in order, and returns whether it replaced any.

        In-place writes, external steps and nodes with a strided result are kept without asking the rule.
        """
        graph, changed = self.graph, False
        nodes, graph.nodes, written = graph.nodes, [], graph.written.copy()
        with tracing(self):
            for node in nodes:
                if self._replaced and any(x.buffer in self._replaced for x in node.reads):
                    node = with_reads(node, [*map(self._redirected, node.reads)])
                is_replaceable = not (node.written or node.call.out or type(node.call) is External)
                if (made := rule(self, node) if is_replaceable else None) is None:
                    self.append(node)
                    continue
                changed = True
                for old, new in zip(node.results, made if type(made) is tuple else [made], strict=False):
                    if old.buffer in written or new.buffer.root in written:
                        self.copy(new, old)
                    else:
                        self._replaced[old.buffer] = old, new
                        self.uses[new.buffer] += self.uses[old.buffer]
        return changed

    def _redirected(self, x: Value) -> Any:
        """The value to read in place of x, whose buffer may have been replaced. A copy is made if no view will do."""
        if x.buffer not in self._replaced:
            return x
        old, new = self._replaced[x.buffer]
        if found := view_in(x, old, new):
            return found
        if x.buffer not in self._dense_copies:
            self._dense_copies[x.buffer] = self.dense_copy(new)
        return view_in(x, old, self._dense_copies[x.buffer])

    def append(self, node: Node) -> None:
        super().append(node)
        node, place = self.graph.nodes[-1], len(self.graph.nodes)
        if node.written:
            self._last_writes[node.written.buffer.root] = place
        elif node.results:
            self._producers[node.result.buffer] = node, place

    def producer(self, x: Any) -> Node | None:
        """The node whose first result x is a view of. None if that result or an operand has since been written to."""
        node, place = self._producers.get(x.buffer, (None, 0)) if type(x) is Value else (None, 0)
        if (
            node
            and self._last_writes
            and any(self._last_writes.get(y.buffer.root, 0) > place for y in (x, *node.reads))
        ):
            return None
        return node

    def producer_of_whole(self, x: Any) -> Node | None:
        """Like `producer`, but x must be the whole result, in its order and shape, ignoring leading 1s."""
        node = self.producer(x)
        if not node or not x.is_whole or not node.result.is_whole or x.dtype != node.result.dtype:
            return None
        rank = min(x.ndim, node.result.ndim)
        return node if always_equal(x.shape[x.ndim - rank :], node.result.shape[node.result.ndim - rank :]) else None

    def have_no_other_readers(self, steps: Iterable[Node], last: Node) -> bool:
        """Whether the results of `steps` are read only by `steps` and `last`, so that fusing would make them dead."""
        steps = {*steps} - {last}
        inside = Counter(x.buffer for node in (*steps, last) for x in node.reads)
        return all(self.uses[node.result.buffer] <= inside[node.result.buffer] for node in steps)

    def number(self, x: Any) -> Any:
        """The Python number for x, if x is a number or a constant of one element, broadcast or not. Otherwise None."""
        if type(x) is not Value:
            return x if isinstance(x, int | float) else None
        is_one = all(size == 1 or not stride for size, stride in zip(x.shape, x.strides, strict=True)) and x.size
        if is_one and self.graph.is_constant(element := x.viewed((), ())):
            return evaluate(self.graph, element).item()
        return None

    def repeat(self, node: Node, **arguments: Any) -> Any:
        """Records the node's op again with some arguments replaced, and returns the new result."""
        made = self.apply(node.op, (), node.arguments | arguments)
        self.graph.nodes[-1].name, self.graph.nodes[-1].fused = node.name, node.fused
        return made

    def mark_fused(self, steps: Iterable[Node], result: Any) -> Any:
        """Labels the last recorded node as the fusion of `steps`, for listings. Returns `result` unchanged."""
        ordered = sorted({*steps}, key=lambda node: self._producers.get(node.result.buffer, (node, 2**62))[1])
        self.graph.nodes[-1].fused = tuple(name for node in ordered for name in node.fused or [node.name])
        return result
