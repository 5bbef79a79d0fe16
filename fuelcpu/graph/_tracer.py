"""Runs a function on stand-ins, and records its ops as nodes.

An op that reads only constants is run at once, so that its result is a plain array.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.native import span_of
from fuelcpu.graph._constants import Constants
from fuelcpu.graph._integers import TracedInteger
from fuelcpu.graph._ir import Buffer, Form, Kind, Node, Position, Value, Weight, form_of, new_tuple
from fuelcpu.graph._lowering import COPY, node_of
from fuelcpu.graph._memory import Memory, memory_of
from fuelcpu.graph._traced import Traced, TracingError
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import Planner, check_out, destination, intake, plain, run_anew
from fuelcpu.ops._tracing import tracing
from fuelcpu.ops._types import is_several

_STATE = Kind.STATE
_RESTING = frozenset([type(None), int, float, bool, str, np.float64])
"""Arguments that an op takes as they are."""


def _plain_index(x: Any) -> Any:
    return x.as_operand() if type(x) is TracedInteger else x


class Tracer:
    def __init__(
        self, constants: Constants, lasting: Collection[Memory], poison: Callable[[Array], None] | None
    ) -> None:
        self.nodes: list[Node] = []
        self.constants, self.lasting = constants, lasting
        """`lasting` is the memory known to outlive a call."""
        self.poison = poison
        """If given, it fills whatever an op writes to in an array that the function made."""
        self.buffers: dict[Memory, Buffer] = {}
        self.seen: dict[Memory, bytes] = {}
        """The fingerprint at its last use, of all but state."""
        self.written: set[Buffer] = set()
        self.scalars: dict[Buffer, list[Traced]] = {}
        self._calls: dict[tuple[Any, ...], Any] = {}
        self.flaw: str | None = None
        """Why the nodes do not say what the function does, if they do not."""
        self.is_wary = True
        """It looks at large closed-over arrays at each use. A path that has been examined needs no more."""
        self.checksums: dict[Memory, Any] | None = None
        """If wanted, that of each large closed-over array at its first use."""
        self.used_operators = False
        self.folds = True
        """It runs an op on constants at once."""
        self._arrays: dict[int, tuple[Any, Memory, Form, int]] = {}
        self._memories: dict[int, Memory] = {}
        self.wrote_memory = False

    def _taken(self, x: Any, name: str) -> tuple[Any, Memory, Form, int]:
        """What was given, its memory, its form and its offset. Keeping it stops a later array from getting its id."""
        if (known := self._arrays.get(id(x))) and type(x) is not list:
            return known
        array = x if type(x) is np.ndarray and x.dtype.isnative else intake(name, x)
        address = span_of(array)[0]
        if not (memory := self._memories.get(id(array.base))):
            memory = memory_of(x if hasattr(x, "data_ptr") and address == x.data_ptr() and array.size else array)
            self._memories |= {id(array.base): memory} if type(array.base) is np.ndarray else {}
        form = form_of(array.shape, array.dtype, array.strides)
        known = self._arrays[id(x)] = (x, array), memory, form, address - memory.address if form.size else 0
        return known

    def _differs_from_copy(self, memory: Memory, buffer: Buffer | None) -> bool:
        copied = buffer and self.is_wary and not (memory.is_small or buffer.owner is memory or self.poison)
        return bool(buffer and copied and not np.array_equal(buffer.owner, memory.data))

    def _buffer_of(self, memory: Memory) -> Buffer:
        buffer = self.buffers.get(memory)
        if buffer and (buffer.kind is _STATE or (buffer.owner is memory and not self.is_wary)):
            return buffer
        if not buffer and memory.changing:
            buffer = Buffer(Kind.STATE, len(memory.data), memory.address, memory, memory)
        elif (found := memory.fingerprint()) != self.seen.get(memory) or self._differs_from_copy(memory, buffer):
            if buffer and (buffer in self.written or not memory.is_small):
                self.flaw = "it changes an array with NumPy between two ops that use it"
                return buffer
            self.seen[memory], lasts = found, memory in self.lasting
            if memory.is_small or (memory.writable and not lasts):
                buffer = Buffer.holding(found if memory.is_small else memory.data.copy())
                buffer.memory = memory
            else:
                buffer = Buffer(Kind.CONSTANT, len(memory.data), memory.address, memory, memory)
                if self.checksums is not None and memory.writable:
                    self.checksums[memory] = memory.checksum()
        assert buffer
        self.buffers[memory] = buffer
        return buffer

    def value_of(self, x: Any, name: str = "x") -> Value:
        if type(x) is Traced:
            if x._tracer is not self:
                raise TracingError("a traced value has outlived its trace: pass it to the compiled function instead")
            if x._addend:
                shifted = operator.add(Traced(self, x._value)[None], x._addend)
                x._value, x._addend = shifted._value.reshaped(()), 0
            return x._value
        _, memory, form, offset = self._taken(x, name)
        return new_tuple(Value, (self._buffer_of(memory), form, offset))  # type: ignore[no-any-return]

    def _converted(self, x: Any, name: str, role: str | None) -> Any:
        kind = type(x)
        if role == "lengths":
            role = "indices" if type(x) is not TracedInteger and is_several(x) else "position"
        if kind is Traced and x._tracer is self and not x._addend and role != "position":
            return x._value
        if kind is PackedWeight:
            return self.constants.in_place(x)[0]
        if kind is TracedInteger:
            x = x.as_operand() if role == "position" or role == "indices" else x.escape()
            kind = type(x)
        if role in ("position", "indices") and issubclass(kind, np.integer):
            return int(x)
        if kind in _RESTING or issubclass(kind, np.generic):
            return x
        if role == "position":
            if kind is tuple or kind is list:
                return tuple([item if type(item) is int else self._converted(item, name, role) for item in x])
            if kind is Traced and x.ndim == 1:
                return self._converted(tuple(x), name, role)
            if (
                issubclass(kind, Traced | np.ndarray)
                and not x.shape
                and (x._value.form if kind is Traced else x).dtype.kind in "iu"
            ):
                return Position(
                    self.value_of(Traced(x._tracer, x._value) if kind is Traced else x), getattr(x, "_addend", 0)
                )
        if role is None or role == "position":
            return self.value_of(x) if kind is Traced else x if name == "step" else plain(x)
        if kind is QuantizedWeight:
            return Weight(x._coding, tuple(map(self.value_of, x._parts)))
        if role == "several":
            if not isinstance(x, list | tuple):
                raise FuelTypeError(f"{name} is a {kind.__name__}, expected a list of arrays")
            return tuple([self.value_of(item, f"{name}[{at}]") for at, item in enumerate(x)])
        return self._destination(x, name) if role == "written" else self.value_of(x, name)

    def _is_constant(self, x: Any, role: str | None) -> bool:
        if type(x) in (tuple, list):
            return all(self._is_constant(item, role) for item in x)
        if type(x) is QuantizedWeight:
            return self._is_constant(x._parts, role)
        if type(x) is TracedInteger:
            return role == "indices" and type(x.as_operand()) is int
        if type(x) is Traced:
            return False
        return not (role and hasattr(x, "__dlpack__") and self._taken(x, "x")[1].changing)

    def _spell(self, items: Iterable[Any], key: list[Any], reads: list[Value]) -> bool:
        """Adds what decides an op's lowering, and its reads. It gives False for anything unusual."""
        for x in items:
            kind = type(x)
            if kind is Traced and x._tracer is self:
                reads.append(value := x._value)
                key += value.form, x._addend
            elif kind is PackedWeight:
                weight, spelling = self.constants.in_place(x)
                reads += weight.parts
                key.append(spelling)
            elif x is None or (kind in _RESTING and (x or not issubclass(kind, float))):  # The two zeros are equal.
                key += kind, x
            elif kind is np.ndarray:
                reads.append(value := self.value_of(x))
                key.append(value.form)
            elif kind is tuple or kind is list:
                key += tuple, len(x)
                if not self._spell(x, key, reads):
                    return False
            else:
                return False
        return True

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What an op does while this thread traces. A model's layers repeat, so most calls are like an earlier one."""
        key: list[Any] = [op, *kwargs]
        reads: list[Value] = []
        usual = Traced in map(type, args) and "out" not in kwargs and self._spell(args, key, reads)
        usual = usual and (not kwargs or self._spell(kwargs.values(), key, reads))
        if usual and (call := self._calls.get(tuple(key))):
            node, out = Node(call, reads), None
            if op.writes:
                self._destination(args[0], op.writes)
        else:
            arguments, out = op.bind(args, kwargs)
            if op.makes_weight:
                return self._weight(op, arguments)
            if (
                out is None
                and self.folds
                and not op.writes
                and op.family != "host"
                and all(map(self._is_constant, arguments, op.roles.values()))
            ):
                with tracing(None):
                    return op.body(*map(_plain_index, args), **{k: _plain_index(x) for k, x in kwargs.items()})
            node, args = node_of(op, arguments, self._converted), (*arguments,)
            if usual and node.reads == reads:
                self._calls[tuple(key)] = node.call
        if node.written:
            self._append_write(node, node.written)
            return args[0]
        self.nodes.append(node)
        first = Traced(self, node.results[0])
        if out is not None:
            dest = self._destination(out, "out")
            check_out(Traced(self, dest), first.shape, first.dtype)  # type: ignore[arg-type]
            self._append_write(node_of(COPY, (node.results[0], dest)), dest)
            first = out
        count = node.call.result_count
        return first if count == 1 else (first, *(Traced(self, x) for x in node.results[1:count]))

    def _weight(self, op: OpDef, arguments: list[Any]) -> Any:
        """One that is made of a closed-over array serves every shape."""
        self.freeze(op.name, source := arguments[0])
        with tracing(None):
            if hasattr(source, "__dlpack__") and self._taken(source, "w")[1] in self.lasting:
                return self.constants.derived(self.value_of(source), repr(arguments[1:]), op.body, *arguments)
            return op.body(*arguments)

    def run(self, plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
        with tracing(None):
            return run_anew(plan, options, out, operands)

    def freeze(self, op: str, source: Any) -> None:
        if not self._is_constant(source, "weight"):
            raise TracingError(
                f"{op}: w is traced or written to, expected a constant: {op} it outside the compiled function"
            )

    def _destination(self, x: Any, name: str) -> Value:
        if type(x) is Traced:
            form = x._value.form
            if issubclass(x._kind, np.generic):
                raise FuelTypeError(f"{name} is a {x._kind.__name__}, expected an array")
            writable = (
                not any(size > 1 and not stride for size, stride in zip(form.shape, form.strides, strict=True))
                or not form.size
            )
        else:
            writable = (x if type(x) is np.ndarray and x.dtype.isnative else destination(name, x)).flags.writeable
        if not writable:
            raise FuelValueError(f"{name} is read-only, expected writable memory")
        return self.value_of(x, name)

    def assign(self, dest: Any, source: Any) -> None:
        """`dest[...] = source`."""
        target = self._destination(dest, "the array")
        form = target.form
        source = (
            source._as_array().astype(form.dtype, copy=False)
            if type(source) is Traced
            else np.asarray(source, form.dtype)
        )
        if source.shape != form.shape:
            source = np.broadcast_to(source.reshape(source.shape[max(source.ndim - len(form.shape), 0) :]), form.shape)
        if (value := self.value_of(source)) != target:
            self._append_write(node_of(COPY, (value, target)), target)

    def _append_write(self, node: Node, dest: Value) -> None:
        buffer = dest.buffer
        for scalar in self.scalars.pop(buffer, ()):
            if scalar._value.buffer is buffer:
                scalar._value = Traced(self, scalar._value).copy()._value
        if [x.buffer for x in node.reads].count(buffer) > 1:
            # A routine refuses to read what it writes.
            reads = [
                Traced(self, x).copy()._value if slot != node.call.writes and x.overlaps(dest) else x
                for slot, x in enumerate(node.reads)
            ]
            node = node_of(node.call.op, node.call.filled(reads))
        self.nodes.append(node)
        self.written.add(buffer)
        if memory := buffer.memory:
            self.wrote_memory = True
            if not memory.changing:
                memory.mark_changing()
            if memory in self.lasting:
                buffer.kind, buffer.address, buffer.owner = Kind.STATE, memory.address, memory
            elif self.poison and buffer.kind is not Kind.STATE:
                self.poison(dest.form.at(memory.address + dest.offset))
                self.seen[memory] = memory.fingerprint()

    def settle(self, once: bool) -> None:
        """Decides what each written array is, now that the function has returned.

        If the graph is run just `once`, ops write to the arrays themselves. Otherwise one that the function made
        is scratch, which starts each call as it was made.
        """
        self.scalars.clear()  # They refer to this, so only the collector could free it.
        for memory, buffer in self.buffers.items():
            if buffer.kind is Kind.STATE:
                continue
            copied = not (memory.is_small or buffer.owner is memory or self.poison)
            changed = memory.fingerprint() != self.seen[memory] or (
                copied and not np.array_equal(buffer.owner, memory.data)
            )
            if changed and (buffer in self.written or not memory.is_small):
                self.flaw = "it changes an array with NumPy after an op has used it"
            if buffer in self.written and once:
                buffer.kind, buffer.address, buffer.owner = Kind.STATE, memory.address, memory
            elif buffer in self.written:
                start = Value(Buffer.holding(buffer.owner), form_of((buffer.nbytes,), np.dtype(np.uint8)))
                buffer.kind, buffer.address, buffer.owner, buffer.memory = Kind.TEMPORARY, 0, None, None
                first = next(
                    at
                    for at, node in enumerate([*self.nodes, None])
                    if not node or any(x.buffer is buffer for x in node.reads)
                )
                self.nodes.insert(first, node_of(COPY, (start, start._replace(buffer=buffer))))
