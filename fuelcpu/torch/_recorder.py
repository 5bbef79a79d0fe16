"""Records our ops as nodes of a graph, while ATen's are translated."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fuelcpu import PackedWeight
from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import span_of
from fuelcpu.graph._ir import Buffer, Form, Kind, Node, Value, Weight, form_of
from fuelcpu.graph._lowering import COPY, node_of, writing_to
from fuelcpu.graph._traced import Traced
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._tracing import tracing

# Each shape's plan keeps its own constants, so larger ones are computed on each call.
MOST_FOLDED_BYTES = 1 << 15

_weights: WeakKeyDictionary[PackedWeight, Weight] = WeakKeyDictionary()


def lasting(address: int, form: Form, owner: object) -> Value:
    """Memory that the plan reads in place, and that is not folded."""
    return Value(Buffer(Kind.STATE, form.nbytes, address, owner), form)


def _arrays(item: Any) -> Any:
    return item.array() if type(item) is Value else tuple(map(_arrays, item)) if type(item) is tuple else item


def _without_repeats(flags: Array) -> Array:
    """A mask that is the same for every query is then broadcast, and attention can skip its hidden keys."""
    for axis in range(flags.ndim):
        if flags.shape[axis] > 1 and (flags == (first := flags.take([0], axis))).all():
            flags = first
    return flags


class Recorder:
    def __init__(self) -> None:
        self.folds = True
        self.nodes: list[Node] = []
        self.scalars: dict[Buffer, list[Traced]] = {}
        self._constants: dict[Any, Value] = {}

    def constant(self, array: Array) -> Traced:
        """Equal ones are the same value, so that the nodes that read them can be found to repeat."""
        held = _without_repeats(array) if array.dtype == np.bool_ else array
        key = held.dtype, held.shape, held.tobytes()
        if (value := self._constants.get(key)) is None:
            value = self._constants[key] = Value.holding(np.array(held, order="C"))
        if held is not array:
            strides = tuple(step * (size > 1) for size, step in zip(held.shape, value.form.strides, strict=True))
            value = Value(value.buffer, form_of(array.shape, array.dtype, strides))
        return Traced(self, value)

    def weight(self, x: PackedWeight) -> Weight:
        if (known := _weights.get(x)) is None:
            parts = [lasting(span_of(part)[0], form_of(part.shape, part.dtype), part) for part in x._parts]
            known = _weights[x] = Weight(x._coding, tuple(parts))
        return known

    def _converted(self, x: Any, name: str = "", role: str | None = None) -> Any:
        kind = type(x)
        if kind is Traced:
            return x._value
        if kind is PackedWeight:
            return self.weight(x)
        if kind is np.ndarray:
            return self.constant(x)._value
        return tuple(map(self._converted, x)) if isinstance(x, list | tuple) else x

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An `out` must be new, and its strides are only a wish."""
        arguments, out = op.bind(args, kwargs)
        node = node_of(op, arguments, self._converted)
        for x in node.reads:
            if x.buffer.kind is not Kind.CONSTANT:
                break
        else:
            if self.folds and node.results and node.results[0].form.nbytes <= MOST_FOLDED_BYTES:
                return self._folded(node)
        if out is not None and not out._value.form.is_dense and (call := writing_to(node.call, out._value.form)):
            node = Node(call, node.reads)
        self.nodes.append(node)
        if node.written:
            return args[0]
        count = node.call.result_count
        return Traced(self, node.results[0]) if count == 1 else tuple(Traced(self, x) for x in node.results[:count])

    def _folded(self, node: Node) -> Any:
        op, arguments = node.call.op, [*map(_arrays, node.call.filled(node.reads))]
        with tracing(None):
            keywords = dict([*zip(op.roles, arguments, strict=True)][op.positional :])
            made = op.body(*arguments[: op.positional], **keywords)
        return tuple(map(self.constant, made)) if type(made) is tuple else self.constant(made)

    def copy(self, source: Value, dest: Value) -> None:
        if dest.form.size:
            self.nodes.append(node_of(COPY, (source, dest)))
