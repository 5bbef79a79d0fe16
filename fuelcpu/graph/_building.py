"""From a call to a program: trace, make sure that the trace can be repeated, rewrite, and encode."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from fuelcpu.graph._arguments import VARYING, Arguments, parse
from fuelcpu.graph._capture import Capture, Unrepeatable
from fuelcpu.graph._chains import CHAIN, fuse_chains
from fuelcpu.graph._effects import CHANGED_OBJECTS, Effects
from fuelcpu.graph._examination import examine, integers_that_may_vary
from fuelcpu.graph._fusions import fuse_pairs, generalise, own_table
from fuelcpu.graph._ir import Kind
from fuelcpu.graph._lowering import COPY
from fuelcpu.graph._packing import copy_constants, pack_weights
from fuelcpu.graph._passes import drop_repeated, write_in_place
from fuelcpu.graph._program import Program
from fuelcpu.graph._surroundings import Surroundings
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._walk import Walk

if TYPE_CHECKING:
    from fuelcpu.graph._compiled import Compiled


_LONG, _MOST_SEEN = 64, 512


class Scope:
    """A function's plans for one state of its surroundings, and for one set of objects among its arguments."""

    def __init__(self, walk: Walk) -> None:
        self.around = Surroundings(walk)
        self.programs: dict[Any, Program] = {}
        self.watchers: list[Any] = []
        self.as_written: dict[Any, bool] = {}
        """For each structure of arguments, whether all its plans are long, and give the eager function's very bits."""
        self._seen: set[Any] = set()

    def may_skip_tracing(self, given: Arguments) -> bool:
        """True at the first sight of a shape, if running eagerly is the same. Many shapes never come again."""
        if not self.as_written.get(given.structure) or given.signature in self._seen:
            return False
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(given.signature)
        return True


class Once(Exception):
    """The trace has had effects, so it stands for this call and no other. `finish` completes the call."""

    def __init__(self, reason: str, finish: Callable[[], Any], effects: Effects) -> None:
        super().__init__(reason)
        self.finish, self.effects = finish, effects


class Build:
    def __init__(self, compiled: "Compiled", scope: Scope, given: Arguments, args: Any, kwargs: Any) -> None:
        self.compiled, self.scope, self.around, self.given = compiled, scope, scope.around, given
        self.args, self.kwargs = args, kwargs
        self.walk = partial(_walk, [compiled._fn, *given.objects], self.around)
        self.effects = Effects(self.around, self.walk)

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
            if is_new or any(x.changing for x in capture.tracer.seen):
                capture = self._examined(capture, is_new)
                self.compiled._examined.update([outline, capture.outline()])
        except Unrepeatable:
            self.effects.restore_logs()
            raise
        return self._rewritten(capture), capture.given

    def _first_trace(self, given: Arguments) -> Capture:
        """The one that stands for this call."""
        capture = Capture(given, self.around, self.compiled._constants)
        capture.tracer.is_wary = not self.scope.programs
        try:
            result = capture.call(self.compiled._fn)
            if not (capture.escaped or (reason := self.effects.reason())):
                capture.finish(result)
                return capture
        except BaseException as error:
            self.effects.forget_leaks()
            if not (isinstance(error, Exception) and VARYING in given.kinds):
                raise
        else:
            if not capture.escaped and reason:
                raise Once(reason, partial(self._finish_once, capture, result, reason), self.effects)
        # An integer that was only a position in earlier traces is a number in this one.
        self.effects.restore_logs()
        varying = self.compiled._varying
        varying[given.structure] = varying[given.structure] - capture.escaped if capture.escaped else set()
        return self._first_trace(self._with_varying(varying[given.structure]))

    def _finish_once(self, capture: Capture, result: Any, reason: str) -> Any:
        leaks, may_start_again = self.effects.leaks(), reason is CHANGED_OBJECTS and threading.active_count() == 1
        try:
            capture.finish([result, [x for _, _, x in leaks]], once=True)
            capture.check()
            if capture.tracer.wrote_memory if may_start_again else capture.tracer.made_after_write:
                raise Unrepeatable("NumPy may read an array that ops write")
            if not (program := self._rewritten(capture)).takes(capture.given):
                raise Unrepeatable("it writes to an argument that overlaps another array")
            result, stored = program.run(capture.given)
        except BaseException as error:
            self.effects.forget_leaks()
            if not isinstance(error, Unrepeatable):
                raise
            if not may_start_again:
                raise TracingError(f"{reason}, and {error}: do one of these outside it") from None
        else:
            for (site, key, _), value in zip(leaks, stored, strict=True):
                site.put(key, value)
            return result
        self.effects.undo()
        return self.compiled._fn(*self.args, **self.kwargs)

    def _examined(self, first: Capture, is_new: bool) -> Capture:
        """The further traces leave no mark in the function's logs."""
        varying, logs = self.compiled._varying, Effects(self.around, self.walk)

        def trace(given: Arguments, poison: Any = None, swap: Any = lambda x: x, **integers: Any) -> Capture:
            capture = Capture(given, self.around, self.compiled._constants, poison, **integers)
            try:
                capture.finish(capture.call(swap(self.compiled._fn), swap))
            finally:
                logs.restore_logs()
            capture.check()
            return capture

        given = self._with_varying(()) if is_new else first.given
        capture = examine(first, partial(trace, given), self.walk, is_new)
        if is_new and varying.get(given.structure, True):
            integers = integers_that_may_vary(capture, partial(trace, given))
            varying[given.structure] = integers = integers & varying.get(given.structure, integers)
            return trace(self._with_varying(integers)) if integers else capture
        return capture

    def _rewritten(self, capture: Capture) -> Program:
        compiled, graph, buffers, around = self.compiled, capture.graph, capture.tracer.buffers, self.around
        generalise(graph)
        written = {*graph.nodes}
        if compiled._fuse:
            drop_repeated(graph)
            fuse_pairs(graph, compiled._table or own_table())
            fuse_chains(graph, compiled._table)
        packed = pack_weights(graph, compiled._constants, around.memories, reorders=compiled._fuse)
        copy_constants(graph, compiled._constants)
        plain = all(node in written or node.call.op is CHAIN for node in graph.nodes) and len(written) >= _LONG
        plain &= not (capture.tracer.used_operators or around.logs or compiled._budget)
        plain &= not any(node.call.op is COPY and node.reads[1].buffer.kind is Kind.RESULT for node in graph.nodes)
        self.scope.as_written[self.given.structure] = plain and self.scope.as_written.get(self.given.structure, True)
        write_in_place(graph)
        lasting = [x for x, buffer in buffers.items() if x in around.memories or buffer.kind is Kind.STATE]
        for memory in (x for x in around.memories if not x.changing):
            memory.readers.add(self.scope)
            if memory in buffers:
                compiled._constants.note(memory)
        program = Program(compiled._name, graph, compiled._budget, (packed, lasting))
        program.own_bytes = sum(buffers[x].nbytes for x in buffers.keys() - lasting)
        sources = {*lasting, *around.memories} if program.written else [x for x in lasting if x.changing]
        program.spans = {x: (x.address, len(x.data), x.changing and x in buffers) for x in sources}
        return program


def _walk(roots: list[Any], around: Surroundings, *names: str) -> Walk:
    return Walk(roots, [*around.names, *names], around.logged)
