"""Records ops as the nodes of a graph. While a `Builder` is the tracer, `fuelcpu.ops` takes and returns values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight, ops
from fuelcpu._compiler.ir import Buffer, External, Form, Graph, Kind, Node, Position, Value, Weight
from fuelcpu._compiler.lower import COPY, node_of
from fuelcpu._core.dtypes import Array, Dtype, as_dtype, short_name
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.sizes import Size
from fuelcpu._runtime import ExternalStep
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Planner, as_operand, check_out, plain, run_in_python
from fuelcpu.ops._tracing import tracing
from fuelcpu.ops._types import is_several

_NUMBERS = frozenset([int, float, bool, str])


def size_as_value(size: Any, dtype: Any = "i64") -> Any:
    """Records a scalar value that holds a symbolic size, so that ops can compute with the size at run time."""
    number = ops.arange(1, "i64", size).reshape(())
    return number if as_dtype(dtype) == np.int64 else ops.cast(number, dtype)


def size_as_operand(size: Any, dtype: Dtype) -> Any:
    """Converts a symbolic size for use as an operand beside an array of `dtype`.

    The result is a scalar value of that dtype. If the dtype is a narrow float or a bool, or the size is out of its
    range, the result is a Python int instead, with a guard that pins the size.
    """
    if dtype.kind in "iu":
        fits = np.iinfo(dtype).min <= size <= np.iinfo(dtype).max
    else:
        fits = short_name(dtype) in ("f32", "f64")
    return size_as_value(size, dtype) if fits else int(size)


class Builder:
    """Appends nodes to a graph. Inside `tracing(builder)`, each call of an op goes to `apply` instead of running.

    The tracer of `fuelcpu.graph` and the passes' `Rewriter` are subclasses.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._weights: dict[PackedWeight, Weight] = {}
        self._size_slots: dict[Any, int] = {}

    def constant(self, array: Array) -> Value:
        """Copies a small array into the graph. Equal arrays share a value, which exposes common subexpressions."""
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.graph.literals:
            self.graph.literals[key] = Value.holding(np.array(array, order="C"))
        return self.graph.literals[key]

    def weight(self, packed: PackedWeight) -> Weight:
        """Adds the arrays of a packed weight to the graph as constants, without copying them."""
        if packed not in self._weights:
            parts = tuple(map(Value.holding, packed._parts))
            for part in parts:
                # The program must keep the weight alive, since the shared store refers to it only weakly.
                part.buffer.owner = packed
            self._weights[packed] = Weight(packed._coding, parts)
        return self._weights[packed]

    def value_of(self, x: Any, name: str) -> Value:
        """The value for an operand. Anything that is not yet a value becomes a constant."""
        return x if type(x) is Value else self.constant(as_operand(name, x))

    def destination(self, x: Any, name: str) -> Value:
        """The value for an operand that an op writes to."""
        return self.value_of(x, name)

    def position(self, x: Any) -> Any:
        """Converts an integer argument, such as a `k_len`. A scalar value becomes a `Position`, read at run time."""
        if isinstance(x, tuple | list):
            return tuple(map(self.position, x))
        return Position(x, 0) if type(x) is Value else int(x) if isinstance(x, np.integer) else plain(x)

    def _converted(self, x: Any, name: str, role: str | None) -> Any:
        """Converts an op's argument to what a node holds, according to the role of its parameter."""
        kind = type(x)
        if role == "lengths":
            role = "indices" if is_several(x) else "position"
        if kind in (Weight, Position):
            return x
        if role == "position":
            return self.position(x)
        if kind is PackedWeight:
            return self.weight(x)
        if kind is Size and role == "indices":
            return self.value_of(size_as_value(x), name)
        if kind in _NUMBERS or issubclass(kind, np.generic):
            return int(x) if role == "indices" and issubclass(kind, np.integer) else x
        if role is None:
            return x if name == "step" and hasattr(x, "record") else plain(x)
        if kind is QuantizedWeight:
            return Weight(x._coding, tuple(self.value_of(part, name) for part in x._parts))
        if role == "several":
            if not isinstance(x, list | tuple):
                raise FuelTypeError(f"{name} is a {kind.__name__}, expected a list of arrays")
            return tuple([self.value_of(item, f"{name}[{at}]") for at, item in enumerate(x)])
        return self.destination(x, name) if role == "written" else self.value_of(x, name)

    def _with_sizes_as_operands(self, op: OpDef, arguments: list[Any]) -> list[Any]:
        operands = [at for at, role in enumerate(op.roles.values()) if role == "read"]
        like = next((arguments[at] for at in operands if hasattr(arguments[at], "dtype")), None)
        for at in (at for at in operands if type(arguments[at]) is Size):
            size = arguments[at]
            arguments[at] = int(size) if like is None else size_as_operand(size, self.value_of(like, "x").dtype)
        return arguments

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a call of an op, and returns stand-ins for its results. An `out=` is recorded as a separate copy."""
        arguments, out = op.bind(args, kwargs)
        if Size in map(type, arguments):
            arguments = self._with_sizes_as_operands(op, arguments)
        operands = [x for x, role in zip(arguments, op.roles.values(), strict=True) if role and x is not None]
        if operands and all(type(x) in _NUMBERS or issubclass(type(x), np.generic) for x in operands):
            arguments[0] = as_operand(op.operands[0], arguments[0])  # A node needs something to read.
        self.append(node := node_of(op, arguments, self._converted))
        if node.written:
            return arguments[0]
        results = [*map(self.stand_in, node.results[: node.call.result_count])]
        if out is not None:
            check_out(dest := self.destination(out, "out"), node.result.shape, node.result.dtype)  # type: ignore[arg-type]
            self.copy(node.result, dest)
            results[0] = out
        return results[0] if len(results) == 1 else tuple(results)

    def stand_in(self, value: Value) -> Any:
        """The object that a traced op returns for a result. A subclass may wrap the value."""
        return value

    def run(self, plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
        """Runs a routine eagerly. One that is called directly, as to unpack a weight, is not part of the graph."""
        with tracing(None):
            return run_in_python(plan, options, out, operands)

    def append(self, node: Node) -> None:
        """Adds a node to the graph, and notes whether it writes in place or depends on constants alone."""
        graph, dest = self.graph, node.written
        if dest:
            graph.written.add(dest.buffer.root)
            others = [x for slot, x in enumerate(node.reads) if slot != node.call.writes and x.overlaps(dest)]
            if others:  # A routine refuses to read what it writes.
                reads = [
                    self.dense_copy(x) if slot != node.call.writes and x in others else x
                    for slot, x in enumerate(node.reads)
                ]
                node = node_of(node.op, node.call.filled(reads))
        elif node.op.family != "host" and not node.call.is_symbolic and graph.is_constant(node.reads):
            graph.recipes.update((x.buffer, node) for x in node.results)
        elif node.results and node.result.buffer in graph.recipes:
            for x in node.results:
                graph.recipes.pop(x.buffer, None)
        graph.nodes.append(node)

    def copy(self, source: Value, dest: Value) -> None:
        if dest.size and source != dest:
            self.append(node_of(COPY, (source, dest)))

    def dense_copy(self, source: Value) -> Value:
        return self.value_of(ops.contiguize(source), "x")  # type: ignore[arg-type]

    def slot_for(self, sizes: Any) -> int:
        """The slot in which each call has the number for a symbolic size, or for a tuple of sizes."""
        if sizes not in self._size_slots:
            self._size_slots[sizes] = self.graph.new_slot(sizes)
        return self._size_slots[sizes]

    def external(
        self, function: Callable[..., Any], slots: Sequence[int], name: str = "", why: str = "", written: Any = None
    ) -> int:
        """Records an external step that calls `function` on the objects in `slots`. Returns the slot of its result.

        `why` is the reason, shown in reports, that the op is left to the front end. It is empty for a mere view.
        `written` is the value of an argument that the function changes.
        """
        step = ExternalStep(function, (*slots,), self.graph.new_slot(), name, why)
        self.append(node := Node(External(step, 0 if written else None), [written] if written else []))
        node.name = name
        return step.result

    def new_result(self, form: Form, allocate: Callable[..., Any], *sizes: Any) -> Value:
        """A value for one of the program's results, whose memory each call gets from `allocate(*sizes)`."""
        slot = self.graph.new_slot()
        self.graph.allocations[slot] = ExternalStep(allocate, (*map(self.slot_for, sizes),), slot)
        return Value(Buffer(Kind.RESULT, form.nbytes, slot=slot), form)
