"""From an op on operands of known forms to calls of routines.

The op's own body does it, on stand-ins, so the graph has no shape logic. It is done once for each set of forms and
options: a model's layers repeat, and a node costs only a lookup.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import short_name
from fuelcpu._core.native import exact_key, ffi, lib, span_of
from fuelcpu._core.routines import PACKET_HEAD
from fuelcpu._core.scalars import RunTime
from fuelcpu.graph._ir import Buffer, Form, Kind, Node, Position, Value, Weight, form_of, new_tuple
from fuelcpu.graph._traced import Traced
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Planner, contiguous_copy, run_anew
from fuelcpu.ops._tracing import tracing
from fuelcpu.ops._types import Destination, Operand

_ATOMS = frozenset([int, float, bool, str])
_TEMPORARY = Kind.TEMPORARY


class RoutineCall(NamedTuple):
    name: str | None
    """None for the op's own."""
    call: Any
    names: Sequence[str]
    values: list[Any]
    slots: list[int]
    """Where each value is among the node's reads and results. -1 is for a constant of the op's, or None."""


@lru_cache(1024)
def _view_of(form: Form) -> tuple[Any, ...]:
    """An `fc_view`, and what it points at."""
    shape, strides = ffi.new("int64_t[]", form.shape), ffi.new("int64_t[]", form.strides)
    return ffi.new("fc_view *", [len(form.shape), form.dtype.itemsize, shape, strides]), shape, strides


class Lowered:
    """An op with its options, and forms in place of its operands. While it is being made, it is the tracer."""

    def __init__(self, op: OpDef, pattern: tuple[Any, ...], out: Form | None = None) -> None:
        """`out` is for a result that is not to be dense."""
        self.op, self.pattern = op, pattern
        self.steps: list[RoutineCall] = []
        self._reads: list[Value] = []
        self.scalars: dict[Buffer, list[Traced]] = {}
        self._waits, self._views = False, list[Any]()
        arguments = [self._stand_in(item) for item in pattern]
        keywords = dict([*zip(op.roles, arguments, strict=True)][op.positional :])
        if out:
            keywords["out"] = Traced(self, Value.new(out))
        with tracing(self):
            returned = op.body(*arguments[: op.positional], **keywords)
        results = [x._value for x in (returned if type(returned) is tuple else [returned])]
        self.writes = self._reads.index(results.pop()) if op.writes else None
        """Which of its reads it changes."""
        self.result_count, self.read_forms = len(results), [x.form for x in self._reads]
        self.may_fail = op.family == "host" or "indices" in op.roles.values() or op.refuses_values(self.read_forms)
        """Its operands' values may make it raise, so it runs even if nothing needs it."""
        self._encode(results)

    def _encode(self, results: list[Value]) -> None:
        """As dispatch/replay.c reads it. `uses` has each slot's first and last step, counted back from the end."""
        values = {x.buffer: x for x in self._reads + results}
        for x in (x for step in self.steps for x in step.values if x and x.buffer.kind is _TEMPORARY):
            values.setdefault(x.buffer, x)
        self.results = [x.form for x in values.values()][len(self._reads) :]
        slots, words = dict(zip(values, count())), [len(values), len(self.steps)]
        uses = [[-1, -len(self.steps)] for _ in values]
        for at, step in enumerate(self.steps, -len(self.steps)):
            step.slots.extend([slots.get(x.buffer, -1) if x else -1 for x in step.values])
            packet, patches = np.frombuffer(step.call.packet, np.int64), step.call.patches if self._waits else ()
            words += int(packet[0]), len(step.slots), len(patches)
            words += packet.nbytes - PACKET_HEAD.size, span_of(packet)[0] + PACKET_HEAD.size
            for back, (slot, x) in enumerate(zip(step.slots, step.values, strict=True), 1 - len(step.slots)):
                words += (slot, *self._place(x, step.call.strided >> -back & 1)) if x else (slot, 0, 0, 0)
            for field, item in patches:
                dtype = getattr(lib, f"FC_{short_name(self.read_forms[item.slot].dtype).upper()}")
                words += item.slot, 0, 0, 0, dtype, item.addend, field
            for slot in {*step.slots, *[item.slot for _, item in patches]} - {-1}:
                uses[slot] = [min(uses[slot][0], at), at]
        self.uses, self._words = np.array(uses, np.int64).reshape(-1, 2), np.array(words, np.int64)
        self.address = span_of(self._words)[0]

    def _place(self, x: Value, as_span: bool) -> tuple[int, int, int]:
        start, form = x.buffer.address + x.offset, x.form
        if as_span or form.is_dense:
            return start + form.low, form.nbytes, 0
        self._views.append(view := _view_of(form))
        return start, form.size * form.dtype.itemsize, int(ffi.cast("uintptr_t", view[0]))

    def _stand_in(self, item: Any) -> Any:
        if type(item) is Form:
            self._reads.append(Value.new(item, Kind.ARGUMENT))
            return Traced(self, self._reads[-1])
        if type(item) is Position:
            self._stand_in(item.value)
            self._waits = True
            return RunTime(len(self._reads) - 1, item.addend)
        if type(item) is Weight:
            return item.with_arrays(self._stand_in(item.parts))
        return tuple(map(self._stand_in, item)) if type(item) is tuple else item

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op.body(*args, **kwargs)

    def run(self, plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
        if operands and Traced not in map(type, operands):
            with tracing(None):
                return run_anew(plan, options, out, operands)
        call, arrays = plan.prepare(options, operands)
        return self.record(call, [*map(plan.name_of, range(len(arrays))), *["out"] * len(call.results)], arrays, out)

    def record(self, call: Any, names: Sequence[str], operands: Sequence[Any], out: Any = None) -> Any:
        """Operands whose strides the routine cannot take are copied first."""
        in_place, values = call.shape is None, list[Value | None]()
        last = len(operands) + len(call.results) - 1 - in_place
        for slot, x in enumerate(operands):
            if type(x) is not Traced:
                values.append(None if x is None else Value.holding(np.array(x, order="C")))
            elif call.strided >> (last - slot) & 1 or _takes(call, slot, last + 1, x._value.form):
                values.append(x._value)
            else:
                values.append(contiguous_copy(x)._value)  # type: ignore[arg-type, attr-defined]
                self.steps[-1] = self.steps[-1]._replace(name="contiguize")
        results = (
            [] if in_place else [out._value] if out is not None else [Value.new(form_of(*x)) for x in call.results]
        )
        self.steps.append(RoutineCall(None, call, names, values + results, []))
        made = tuple(Traced(self, x) for x in results) or operands[-1:]
        return made[0] if len(made) == 1 else made

    def filled(self, reads: Sequence[Value]) -> list[Any]:
        """The pattern, with values in place of its forms."""
        given = iter(reads)
        return [next(given) if type(item) is Form else _filled(item, given) for item in self.pattern]


def _takes(call: Any, slot: int, count: int, form: Form) -> bool:
    return form.is_dense or bool(
        lib.fc_takes_view(PACKET_HEAD.unpack_from(call.packet)[0], slot, count, _view_of(form)[0])
    )


def writing_to(call: Lowered, out: Form) -> Lowered | None:
    """The same call with a result of that form, if its routine can write one."""
    last = call.steps[-1]
    takes = _takes(last.call, len(last.values) - len(last.call.results), len(last.values), out)
    return _lowered(call.op, call.pattern, call, out) if takes and "out" in call.op.parameters else None


def _filled(item: Any, reads: Iterator[Value]) -> Any:
    if type(item) is Form:
        return next(reads)
    if type(item) in (tuple, Position, Weight):
        return new_tuple(type(item), [_filled(part, reads) for part in item])
    return item


def _pattern_of(item: Any, reads: list[Value], options: list[Any]) -> Any:
    kind = type(item)
    if kind is Value:
        reads.append(item)
        return item.form
    if kind is Weight:
        reads += item.parts
        return new_tuple(Weight, (item.coding, tuple([part.form for part in item.parts])))
    if kind is tuple or kind is Position:
        return new_tuple(kind, [_pattern_of(part, reads, options) for part in item])
    options.append(item)
    return item


@lru_cache(1024)
def _lowered(op: OpDef, pattern: tuple[Any, ...], spelling: Any, out: Form | None = None) -> Lowered:
    """The options' spelling tells 1 from 1.0, and 0.0 from -0.0."""
    return Lowered(op, pattern, out)


def node_of(op: OpDef, arguments: Sequence[Any], convert: Callable[[Any, str, Any], Any] | None = None) -> Node:
    """There is an argument for each parameter. `convert(argument, name, role)` makes values of the operands."""
    reads: list[Value] = []
    pattern, options = list[Any](), list[Any]()
    for item, (name, role) in zip(arguments, op.roles.items()):  # noqa: B905
        if item is None:
            pattern.append(None)
        elif type(item) in _ATOMS and role != "indices":
            pattern.append(item)
            options.append(item)
        elif type(item := convert(item, name, role) if convert else item) is Value:
            reads.append(item)
            pattern.append(item.form)
        else:
            pattern.append(_pattern_of(item, reads, options))
    if op.family == "host":
        call = Lowered(op, tuple(pattern))
    else:
        call = _lowered(op, tuple(pattern), exact_key(options) or repr(options))
    return Node(call, reads)


def _copy(source: Operand, dest: Destination) -> Any:
    if dest._value.form.is_dense:  # type: ignore[attr-defined]
        return contiguous_copy(source, dest)  # type: ignore[arg-type]
    return ops.write_slice(dest, source, (0,) * dest.ndim)  # type: ignore[attr-defined]


COPY = OpDef(_copy, "movement", name="copy", moves=True)
"""The only node that stands for an `out=`."""
