"""From a call to a program: trace, make sure that the trace can be repeated, rewrite, and encode."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from fuelcpu._core.errors import FuelError
from fuelcpu.graph._arguments import VARYING, Arguments, is_integer, is_leaf, parse
from fuelcpu.graph._capture import Capture, Unrepeatable
from fuelcpu.graph._chains import CHAIN, fuse_chains
from fuelcpu.graph._effects import Effects
from fuelcpu.graph._examination import examine, integers_that_may_vary
from fuelcpu.graph._first_sights import Sights
from fuelcpu.graph._fusions import fuse_pairs, generalise, keeps_bits, own_table
from fuelcpu.graph._ir import Kind
from fuelcpu.graph._lowering import COPY
from fuelcpu.graph._memory import memory_of
from fuelcpu.graph._packing import copy_constants, pack_weights
from fuelcpu.graph._passes import drop_repeated, write_in_place
from fuelcpu.graph._program import Program
from fuelcpu.graph._surroundings import Surroundings
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._trees import ATOMS, flatten
from fuelcpu.graph._walk import Walk

if TYPE_CHECKING:
    from fuelcpu.graph._compiled import Compiled


_LONG = 64


class Scope:
    """A function's plans for one state of its surroundings, and for one set of objects among its arguments."""

    def __init__(self, walk: Walk) -> None:
        self.around = Surroundings(walk)
        self.programs: dict[Any, Program] = {}
        self.watchers: list[Any] = []
        self.sights = Sights(self.around.memories)


class Once(Exception):
    """The trace has had effects, so it stands for this call and no other. `finish` completes the call."""

    def __init__(self, reason: str, finish: Callable[[], Any], effects: Effects) -> None:
        super().__init__(reason)
        self.finish, self.effects = finish, effects


class Build:
    def __init__(self, compiled: "Compiled", scope: Scope, given: Arguments, args: Any, kwargs: Any) -> None:
        self.compiled, self.scope, self.around, self.given = compiled, scope, scope.around, given
        self.args, self.kwargs = args, kwargs
        self.frozen = {at: x for at, x in [*enumerate(args), *kwargs.items()] if _is_frozen(x)}
        self.walk = partial(_walk, [compiled._fn, *given.objects], self.around)
        self.effects = Effects(self.around, self.walk, thorough=not compiled._examined)

    def _with_varying(self, integers: Collection[int]) -> Arguments:
        return parse(self.compiled._name, self.args, self.kwargs, lambda _: integers)

    def program(self) -> tuple[Program, Arguments]:
        if self.around.consumable is not None:
            raise Unrepeatable(f"it can reach a {type(self.around.consumable).__name__}, which a trace would use up")
        capture = self._first_trace(self.given)
        try:
            capture.check()
            is_new = (outline := capture.outline()) not in self.compiled._examined
            # Memory that is written for the first time may have been folded, and may be scratch or state.
            if (frees := self._has_new_integers() or is_new) or any(x.changing for x in capture.tracer.seen):
                capture = self._examined(first := capture, is_new, frees)
                # A stand-in for an integer may have sent the first trace down a path that no real call takes.
                self.compiled._examined.update([capture.outline(), *[outline] * (VARYING not in first.given.kinds)])
        except Unrepeatable:
            self.effects.restore_logs()
            raise
        return self._rewritten(capture), capture.given

    def _has_new_integers(self) -> bool:
        """True for the second value of a fixed integer on these shapes, where it may be a position after all."""
        integers = {at for at, leaf in enumerate(self.given.leaves) if is_integer(leaf)}
        if all(self.given.kinds[at] is VARYING for at in integers):
            return False
        return self.compiled._positions.count_trace(self._with_varying(integers).signature) == 2

    def _first_trace(self, given: Arguments) -> Capture:
        """The one that stands for this call."""
        capture = Capture(given, self.around, self.compiled._constants)
        capture.frozen, capture.tracer.is_wary = self.frozen, not self.scope.programs
        capture.tracer.checksums = None if self.compiled._examined else {}
        try:
            result = capture.call(self.compiled._fn)
            if not (capture.escaped or (reason := self.effects.reason())):
                capture.finish(result)
                return capture
        except BaseException as error:
            self.effects.forget_leaks()
            if not (isinstance(error, Exception) and VARYING in given.kinds):
                users_own = isinstance(error, Exception) and not isinstance(error, FuelError)
                if users_own and capture.tracer.written and self.effects.can_undo():
                    self.effects.undo()
                    raise Unrepeatable from error  # What it wrote before it raised must be written.
                raise
        else:
            if not capture.escaped and reason:
                raise Once(reason, partial(self._finish_once, capture, result, reason), self.effects)
        # An integer that was only a position in earlier traces is a number in this one.
        self.effects.restore_logs()
        left = {at for at, kind in enumerate(given.kinds) if kind is VARYING and capture.escaped} - capture.escaped
        return self._first_trace(self._narrowed(left))

    def _narrowed(self, integers: set[int]) -> Arguments:
        """Remembers that for these shapes, just those integers are read when the plan runs."""
        positions = self.compiled._positions
        positions.narrow(self._with_varying(positions.widen(self.given.structure, integers)).signature, integers)
        self.given = self._with_varying(integers)
        return self.given

    def _finish_once(self, capture: Capture, result: Any, reason: str) -> Any:
        leaks, may_start_again = self.effects.leaks(), self.effects.can_undo()
        try:
            capture.finish([result, [x for _, _, x in leaks]], once=True)
            capture.check()
            if capture.tracer.wrote_memory:
                raise Unrepeatable("NumPy may read an array that ops write")
            if not may_start_again:
                self.compiled._constants.forget()
                if any(memory.checksum() != old for memory, old in (capture.tracer.checksums or {}).items()):
                    raise Unrepeatable("an op reads that array first")
            if not (program := self._rewritten(capture)).takes(capture.given):
                raise Unrepeatable("it writes to an argument that overlaps another array")
            result, stored = program.run(capture.given)
        except BaseException as error:
            self.effects.forget_leaks()
            if not isinstance(error, Unrepeatable):
                raise
            if not may_start_again:
                raise TracingError(f"{reason}, and {error}: do one of these outside it, or write with out=") from None
        else:
            for (site, key, _), value in zip(leaks, stored, strict=True):
                site.put(key, value)
            return result
        self.effects.undo()
        return self.compiled._fn(*self.args, **self.kwargs)

    def _examined(self, first: Capture, is_new: bool, frees_integers: bool) -> Capture:
        """The further traces leave no mark in the function's logs."""
        growth = self.effects.growth()

        def trace(given: Arguments, poison: Any = None, swap: Any = lambda x: x, **integers: Any) -> Capture:
            capture = Capture(given, self.around, self.compiled._constants, poison, **integers)
            capture.frozen, logs = self.frozen, Effects(self.around, self.walk)
            try:
                capture.finish(capture.call(swap(self.compiled._fn), swap))
            finally:
                logs.restore_logs(growth)
            capture.check()
            return capture

        given = self._with_varying(()) if frees_integers else first.given
        capture = examine(first, partial(trace, given), self.walk, is_new)
        if not frees_integers:
            return capture
        if integers := integers_that_may_vary(capture, partial(trace, given)):
            with suppress(Exception):  # NumPy may read the rows that they pick, or an array that those go into.
                varied = trace(self._with_varying(integers))
                if _arrays_written(varied) <= _arrays_written(capture):
                    self._narrowed(integers)
                    return varied
        self._narrowed(set())
        return capture

    def _rewritten(self, capture: Capture) -> Program:
        compiled, graph, buffers, around = self.compiled, capture.graph, capture.tracer.buffers, self.around
        generalise(graph)
        written = {*graph.nodes}
        if compiled._fuse:
            drop_repeated(graph)
            fuse_pairs(graph, compiled._table or own_table())
            written.update(node for node in graph.nodes if node.fused and keeps_bits(node))
            fuse_chains(graph, compiled._table)
        packed = pack_weights(graph, compiled._constants, around.memories, reorders=compiled._fuse)
        copy_constants(graph, compiled._constants)
        plain = all(node in written or node.call.op is CHAIN for node in graph.nodes) and len(written) >= _LONG
        plain &= not (capture.tracer.used_operators or around.logs or compiled._budget)
        plain &= not any(node.call.op is COPY and node.reads[1].buffer.kind is Kind.RESULT for node in graph.nodes)
        self.scope.sights.note_plan(self.given, plain)
        write_in_place(graph)
        lasting = [x for x, buffer in buffers.items() if x in around.memories or buffer.kind is Kind.STATE]
        for memory in (x for x in around.memories if not x.changing):
            memory.readers.add(self.scope)
            if memory in buffers:
                compiled._constants.note(memory)
        program = Program(compiled._name, graph, compiled._budget, (packed, lasting))
        program.tensors = [
            x for x in around.tensors if (memory := memory_of(x)) in buffers and buffers[memory] in graph.written
        ]
        program.own_bytes = sum(buffers[x].nbytes for x in buffers.keys() - lasting)
        sources = {*lasting, *around.memories} if program.written else [x for x in lasting if x.changing]
        program.spans = {x: (x.address, len(x.data), x.changing and x in buffers) for x in sources}
        return program


def _arrays_written(capture: Capture) -> int:
    return sum(memory.changing for memory in capture.tracer.buffers)


def _is_frozen(x: Any) -> bool:
    """It is compared by value and holds no array, as a frozen dataclass of settings."""
    if type(x) in ATOMS or is_leaf(x) or isinstance(x, tuple | MethodType):
        return False
    try:
        hash(x)
        flatten(x, leaves := list[Any](), is_leaf)
    except Exception:
        return False
    return all(type(leaf) in ATOMS or isinstance(leaf, type) for leaf in leaves)


def _walk(roots: list[Any], around: Surroundings, *names: str, follows_logs: bool = False) -> Walk:
    return Walk(roots, [*around.names, *names], follows_logs)
