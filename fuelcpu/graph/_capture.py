"""One trace of a function: from its arguments to a graph with its results."""

import itertools
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FunctionType
from typing import Any, cast

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import set_allocator
from fuelcpu.graph._arguments import VARYING, Arguments, is_array, is_leaf
from fuelcpu.graph._constants import Constants
from fuelcpu.graph._integers import TracedInteger
from fuelcpu.graph._ir import Graph, Kind, Pick, Value, form_of
from fuelcpu.graph._lowering import COPY, node_of
from fuelcpu.graph._memory import clash
from fuelcpu.graph._passes import drop_dead
from fuelcpu.graph._surroundings import Surroundings
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._tracer import Tracer
from fuelcpu.graph._trees import ATOMS, flatten, unflatten
from fuelcpu.ops._tracing import tracing


class Unrepeatable(Exception):
    """The function must run eagerly, for the reason in the message. With no message, only this call must."""


class Capture:
    def __init__(
        self, given: Arguments, around: Surroundings, constants: Constants,
        poison: Callable[[Array], None] | None = None, integers: Collection[int] = (), escaped: set[int] | None = None,
    ) -> None:  # fmt: skip
        """The leaves at `integers` become stand-ins that ops take for their numbers."""
        self.given, self.around = given, around
        self.tracer = Tracer(constants, around.memories, poison)
        self.graph = Graph(self.tracer.nodes, [], self.tracer.written)
        self.escaped = set[int]() if escaped is None else escaped
        """The integer leaves that were used as numbers."""
        self.frozen: dict[int | str, Any] = {}
        """The arguments that the function gets as they are, and not rebuilt."""
        self._leaves: list[Any] = []
        for at, (leaf, kind) in enumerate(zip(given.leaves, given.kinds, strict=True)):
            if kind is VARYING:
                self.graph.arguments.append(value := Value.new(form_of((), np.dtype(np.int64)), Kind.ARGUMENT))
                leaf = TracedInteger(Traced(self.tracer, value), at, self.escaped)
            elif at in integers:
                leaf = TracedInteger(int(leaf), at, self.escaped)
            elif type(kind) is int:
                self.graph.arguments.append((leaf := self._leaves[kind])._value)
            elif kind and len(kind) == 4:
                self.graph.arguments.append(value := Value.new(form_of(*kind[:3]), Kind.ARGUMENT))
                leaf = Traced(self.tracer, value, 0, kind[3])
            self._leaves.append(leaf)

    def call(self, fn: Callable[..., Any], swap: Callable[[Any], Any] = lambda x: x) -> Any:
        """NumPy zeroes new memory meanwhile, so that `np.empty` is the same in every trace."""
        structure, has_keywords = self.given.structure
        self._leaves = [
            x if kind is not None else swap(x) for x, kind in zip(self._leaves, self.given.kinds, strict=True)
        ]
        self._places = {id(x): at for at, x in enumerate(self._leaves)}
        tree = unflatten(structure, iter(self._leaves))
        before = flatten(tree, leaves := list[Any](), self._is_argument_leaf)
        args, kwargs = tree if has_keywords else (tree, {})
        if self.frozen:
            args = [self.frozen.get(at, x) for at, x in enumerate(args)]
            kwargs = {name: self.frozen.get(name, x) for name, x in kwargs.items()}
        allocator = set_allocator(None)
        try:
            with tracing(self.tracer):
                result = fn(*args, **kwargs)
        finally:
            set_allocator(allocator)
        after = flatten(tree, now := list[Any](), self._is_argument_leaf)
        if after != before or any(old is not new for old, new in zip(leaves, now, strict=True)):
            self.tracer.flaw = "it changes a container among its arguments"
        return result

    def _is_argument_leaf(self, x: Any) -> bool:
        return is_leaf(x) or id(x) in self._places

    def check(self) -> None:
        if self.tracer.flaw:
            raise Unrepeatable(self.tracer.flaw)
        if clash([(x.address, len(x.data), x.changing) for x in self.tracer.buffers]):
            raise Unrepeatable("it writes to memory that it reaches by way of two allocations")

    def outline(self) -> int:
        """The same for two shapes that take one path through the function."""
        sources = [(x.kind.value, memory in self.around.memories) for memory, x in self.tracer.buffers.items()]
        changing = sum(x.changing for x in self.around.memories)
        results = [(pick.among, pick.kind) for pick in self.graph.leaves]
        return hash((self.given.structure, changing, *sources, *results, *[node.name for node in self.graph.nodes]))

    def _is_result_leaf(self, x: Any) -> bool:
        """Any other object was made by the call, so each call gets its own."""
        kind = type(x)
        if (
            kind in (Traced, TracedInteger)
            or is_array(x)
            or id(x) in self.around.known
            or isinstance(x, type | np.ufunc)
        ):
            return True
        if kind in (FunctionType, BuiltinFunctionType):
            if getattr(x, "__closure__", None) and "<locals>" in x.__qualname__:
                self.tracer.flaw = "it returns a closure"
            return True
        return (
            issubclass(kind, np.generic | np.dtype)
            or (kind.__module__ or "").startswith("fuelcpu")
            or id(x) in self._places
        )

    def finish(self, result: Any, once: bool = False) -> None:
        """If the graph is run just `once`, the arrays that the function made are its own."""
        graph, leaves = self.graph, list[Any]()
        try:
            graph.structure = flatten(result, leaves, self._is_result_leaf)
        except Exception as error:
            self.tracer.flaw = f"its result cannot be copied ({error})"
        with tracing(self.tracer):
            values = [self._value_of(x, once) for x in leaves]
            self.tracer.settle(once)
        picks = [self._existing(leaf, value) for leaf, value in zip(leaves, values, strict=True)]
        made = self._add_outputs([value for value, pick in zip(values, picks, strict=True) if value and not pick])
        for leaf, value, pick in zip(leaves, values, picks, strict=True):
            graph.leaves.append(pick or made[cast(Value, value)]._replace(kind=_kind_of(leaf)))
        drop_dead(graph)

    def _value_of(self, x: Any, once: bool) -> Value | None:
        if type(x) is TracedInteger:
            x.escape()
        if type(x) is not Traced and (once or not is_array(x) or id(x) in self.around.known or x.dtype == object):
            return None
        return self.tracer.value_of(x)

    def _existing(self, leaf: Any, value: Value | None) -> Pick | None:
        """For a result that a call need not make."""
        if type(leaf) not in ATOMS and id(leaf) in self._places:
            return Pick("leaves", self._places[id(leaf)])
        if not value:
            return Pick("fixed", leaf)
        memory = value.buffer.memory
        if issubclass(_kind_of(leaf), np.generic) or not (
            value.buffer.kind is Kind.STATE or memory in self.around.memories
        ):
            return None
        return Pick("fixed", value.form.at(memory.address + value.offset, memory) if type(leaf) is Traced else leaf)

    def _add_outputs(self, values: list[Value]) -> dict[Value, Pick]:
        """Each value gets an output, for `for_numba`. But Python's results share memory as the eager ones do."""
        graph, values = self.graph, [*dict.fromkeys(values)]
        bases = {x.buffer: ("arrays", at) for at, x in enumerate(graph.arguments)}
        for at, value in enumerate(values):
            if value.is_whole and value.buffer.kind is Kind.TEMPORARY:
                value.buffer.kind, bases[value.buffer] = Kind.RESULT, ("outputs", at)
                graph.outputs.append(value)
            else:
                graph.outputs.append(Value.new(form_of(value.form.shape, value.form.dtype), Kind.RESULT))
                graph.nodes.append(node_of(COPY, (value, graph.outputs[-1])))
        graph.shown_outputs = len(values)
        for a, b in itertools.combinations([x for x in values if x.buffer not in bases], 2):
            if (
                a.buffer not in bases
                and a.overlaps(b)
                and np.shares_memory(a.form.at(2**50 + a.offset), b.form.at(2**50 + b.offset))
            ):
                whole = Value(a.buffer, form_of((a.buffer.nbytes,), np.dtype(np.uint8)))
                bases[a.buffer] = "outputs", len(graph.outputs)
                graph.outputs.append(Value.new(whole.form, Kind.RESULT))
                graph.nodes.append(node_of(COPY, (whole, graph.outputs[-1])))
        own = (Pick("outputs", at) for at in range(len(values)))
        return {
            x: Pick(*bases[x.buffer], x[1:]) if bases.get(x.buffer, pick[:2]) != pick[:2] else pick
            for x, pick in zip(values, own, strict=True)
        }


def _kind_of(result: Any) -> type:
    kind: type = result._kind if type(result) is Traced else type(result)
    return kind if issubclass(kind, np.generic) or hasattr(kind, "untyped_storage") else np.ndarray
