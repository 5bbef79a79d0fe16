"""Lowering: finds the calls of C routines that an op makes, given the forms of its operands.

The op's own body and planner are run on symbolic sizes, so the compiler has no shape logic of its own. Lowerings are
cached by op, forms and options. A model's layers repeat, so most nodes cost only a lookup.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler.ir import Form, Kind, Node, Position, Value, Weight, form_of
from fuelcpu._core.native import exact_key, ffi, lib
from fuelcpu._core.routines import PACKET_HEAD
from fuelcpu._core.scalars import RunTime
from fuelcpu._core.sizes import has_sizes, sample_of
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Planner, contiguous_copy, run_in_python
from fuelcpu.ops._tracing import tracing
from fuelcpu.ops._types import Destination, Operand

_ATOMS = frozenset([int, float, bool, str])


class LoweredStep(NamedTuple):
    """One call of a routine within a lowering."""

    name: str | None
    """The name to show in listings, or None for the name of the node."""
    call: Any
    names: Sequence[str]
    values: list[Any]
    slots: list[int]
    """Each value's index among the node's reads and results, or -1 for None or a constant that the op supplies."""


class Lowering:
    """The routine calls (`steps`) and result forms of an op, for given options and operand forms.

    `pattern` is the op's arguments, with each operand replaced by its form. Nodes with the same op and pattern share a
    lowering. The constructor runs the op's body with this object as the tracer, to record the steps.
    """

    def __init__(self, op: OpDef, pattern: tuple[Any, ...], out: Form | None = None) -> None:
        """`out` is the form of the first result, if that result is not to be dense."""
        self.op, self.pattern, self.out = op, pattern, out
        self.steps: list[LoweredStep] = []
        self._reads: list[Value] = []
        arguments = [self._stand_in(item) for item in pattern]
        with tracing(self):
            returned = call_body(op, arguments, **({"out": Value.new(out)} if out else {}))
        results = [*returned] if type(returned) is tuple else [returned]
        self.writes = self._reads.index(results.pop()) if op.writes else None
        """The index of the operand that the op changes in place, or None."""
        self.result_count, self.read_forms = len(results), [x.form for x in self._reads]
        self.may_fail = op.family == "host" or "indices" in op.roles.values() or op.refuses_values(self.read_forms)
        """Whether the operands' values may make the op raise. Such a node is kept even if its result is unused."""
        self.is_symbolic = has_sizes(pattern) or any(x.is_symbolic for x in self._reads)

        values = {x.buffer: x for x in self._reads + results}
        for x in (x for step in self.steps for x in step.values if x and x.buffer.kind is Kind.TEMPORARY):
            values.setdefault(x.buffer, x)
        self.results = [x.form for x in values.values()][len(self._reads) :]
        slots = {buffer: at for at, buffer in enumerate(values)}
        for step in self.steps:
            step.slots.extend([slots.get(x.buffer, -1) if x else -1 for x in step.values])

    def _stand_in(self, item: Any) -> Any:
        if type(item) is Form:
            self._reads.append(Value.new(item, Kind.ARGUMENT))
            return self._reads[-1]
        if type(item) is Position:
            self._stand_in(item.value)
            return RunTime(len(self._reads) - 1, item.addend)
        if type(item) is Weight:
            return item.with_arrays(self._stand_in(item.parts))
        return tuple(map(self._stand_in, item)) if type(item) is tuple else item

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op.body(*args, **kwargs)

    def dense_copy(self, source: Value) -> Any:
        return contiguous_copy(source)  # type: ignore[arg-type]

    def run(self, plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
        if operands and Value not in map(type, operands):
            with tracing(None):
                return run_in_python(plan, options, out, operands)
        call, arrays = plan.prepare(options, operands)
        return self.record(call, [*map(plan.name_of, range(len(arrays))), *["out"] * len(call.results)], arrays, out)

    def record(self, call: Any, names: Sequence[str], operands: Sequence[Any], out: Any = None) -> Any:
        """Adds a step and returns its results. An operand whose strides the routine cannot take is copied first."""
        in_place, values = call.shape is None, list[Any]()
        last = len(operands) + len(call.results) - 1 - in_place
        for slot, x in enumerate(operands):
            if type(x) is not Value:
                values.append(None if x is None else Value.holding(np.array(x, order="C")))
            elif call.strided >> (last - slot) & 1 or _routine_accepts(call, slot, last + 1, x.form):
                values.append(x)
            else:
                values.append(contiguous_copy(x))  # type: ignore[arg-type]
                self.steps[-1] = self.steps[-1]._replace(name="contiguize")
        results = [] if in_place else [Value.new(form_of(*x)) for x in call.results]
        if out is not None:
            results[0] = out
        self.steps.append(LoweredStep(None, call, names, values + results, []))
        made = tuple(results or operands[-1:])
        return made[0] if len(made) == 1 else made

    def filled(self, reads: Sequence[Any]) -> list[Any]:
        """The op's arguments: the pattern, with the values in `reads` in place of its forms."""
        given = iter(reads)
        return [next(given) if type(item) is Form else _filled(item, given) for item in self.pattern]


def call_body(op: OpDef, arguments: Sequence[Any], **more: Any) -> Any:
    """Calls the op's Python body. `arguments` has one item for each parameter, even the keyword-only ones."""
    keywords = dict([*zip(op.roles, arguments, strict=True)][op.positional :])
    return op.body(*arguments[: op.positional], **keywords, **more)


def _routine_accepts(call: Any, slot: int, count: int, form: Form) -> bool:
    """Whether the routine accepts this form's strides for operand `slot` of `count`.

    C is asked about the sizes of the traced call. The answer holds for all sizes, because a form has guards on which of
    its axes are long enough to matter.
    """
    if form.is_dense:
        return True
    shape, strides = (ffi.new("int64_t[]", sample_of(numbers)) for numbers in (form.shape, form.strides))
    view = ffi.new("fc_view *", [len(form.shape), form.dtype.itemsize, shape, strides])
    return bool(lib.fc_takes_view(PACKET_HEAD.unpack_from(call.packet)[0], slot, count, view))


def writing_to(call: Lowering, out: Form) -> Lowering | None:
    """The same lowering with a first result of the form `out`, or None if the routine cannot write that form."""
    last = call.steps[-1]
    takes = _routine_accepts(last.call, len(last.values) - len(last.call.results), len(last.values), out)
    return _lowered(call.op, call.pattern, call, out) if takes and "out" in call.op.parameters else None


def _filled(item: Any, reads: Iterator[Any]) -> Any:
    if type(item) is Form:
        return next(reads)
    if type(item) in (tuple, Position, Weight):
        return tuple.__new__(type(item), [_filled(part, reads) for part in item])
    return item


def _pattern_of(item: Any, reads: list[Value], options: list[Any]) -> Any:
    """Replaces each value in an argument by its form. The values are appended to `reads`, and the rest to `options`."""
    kind = type(item)
    if kind is Value:
        reads.append(item)
        return item.form
    if kind is Weight:
        reads += item.parts
        return Weight(item.coding, tuple([part.form for part in item.parts]))
    if kind is tuple or kind is Position:
        return tuple.__new__(kind, [_pattern_of(part, reads, options) for part in item])
    options.append(item)
    return item


@lru_cache(2048)
def _lowered(op: OpDef, pattern: tuple[Any, ...], spelling: Any, out: Form | None = None) -> Lowering:
    """A cached `Lowering`. `spelling` is only part of the cache key, and tells 1 from 1.0, and 0.0 from -0.0."""
    return Lowering(op, pattern, out)


def node_of(op: OpDef, arguments: Sequence[Any], convert: Callable[[Any, str, Any], Any] | None = None) -> Node:
    """Makes a node, without adding it to a graph. `arguments` has one item for each of the op's parameters.

    `convert(argument, name, role)`, if given, turns the operands into values.
    """
    reads: list[Value] = []
    pattern, options = list[Any](), list[Any]()
    for item, (name, role) in zip(arguments, op.roles.items(), strict=True):
        if convert and item is not None and (type(item) not in _ATOMS or role == "indices"):
            item = convert(item, name, role)
        pattern.append(None if item is None else _pattern_of(item, reads, options))
    if op.family == "host":
        return Node(Lowering(op, tuple(pattern)), reads)
    return Node(_lowered(op, tuple(pattern), exact_key(options) or repr(options)), reads)


def with_arguments(node: Node, op: OpDef | None = None, /, **arguments: Any) -> Node:
    """A node that makes the same result buffers as `node`, with some arguments replaced.

    If `op` is given, it replaces the node's op, and none of the old arguments are kept.
    """
    made = node_of(op or node.op, op.bind((), arguments)[0] if op else [*(node.arguments | arguments).values()])
    if node.call.out and (call := writing_to(made.call, node.call.out)):
        made = Node(call, made.reads)
    for at, (old, new) in enumerate(zip(node.results[: node.call.result_count], made.results, strict=False)):
        made.results[at] = old.seen_as(new.form)
    made.name, made.fused = node.name, node.fused
    return made


def with_reads(node: Node, reads: list[Value]) -> Node:
    """The node with other operands of the same shapes. If their forms are the same too, `node` is changed in place."""
    if any(ours.form is not theirs.form for ours, theirs in zip(reads, node.reads, strict=True)):
        return with_arguments(node, **dict(zip(node.op.roles, node.call.filled(reads), strict=True)))
    node.reads = reads
    return node


def _copy(source: Operand, dest: Destination) -> Any:
    if dest.form.is_dense:  # type: ignore[attr-defined]
        return contiguous_copy(source, dest)  # type: ignore[arg-type]
    return ops.write_slice(dest, source, (0,) * dest.ndim)  # type: ignore[attr-defined]


COPY = OpDef(_copy, "movement", name="copy", moves=True)
"""Copies one value into another. A traced `out=` is always recorded as the op followed by this copy."""
