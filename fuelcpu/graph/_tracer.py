"""Records ops as steps. The shapes and parameters come from the ops' own plans.

An op that reads only constants is also run at once, so that its result is a plain array. `_constants.py` later
decides whether its step is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fuelcpu import ops
from fuelcpu._errors import FuelValueError
from fuelcpu._scalars import RunTime
from fuelcpu.graph._ir import Buffer, Kind, Position, Step, View
from fuelcpu.graph._traced import Traced, TracingError
from fuelcpu.ops._runner import Call, Plan, checked_out, contiguous_copy, intake, plain_options, run
from fuelcpu.ops._tracing import tracing


class Tracer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.closed_over: dict[int, Buffer] = {}
        self.written: list[Buffer] = []
        """The closed-over buffers that steps write to."""
        self.frozen: dict[Buffer, str] = {}
        """Those that an op has made a weight of."""

    def view_of(self, value: Any) -> View:
        if isinstance(value, Traced):
            if value._tracer is not self:
                raise TracingError("a traced value has outlived its trace: pass it to the compiled function instead")
            if value._addend:
                raise TracingError("a traced integer plus a number may only be a k_len, a position or a start")
            return value._view
        owner = value
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self.closed_over:
            low, high = byte_bounds(owner)
            self.closed_over[id(owner)] = Buffer(Kind.CONSTANT, high - low, owner, low)
        buffer = self.closed_over[id(owner)]
        return View(buffer, value.shape, value.dtype, value.strides, value.ctypes.data - buffer.address)

    def is_known(self, view: View) -> bool:
        return view.buffer.kind is Kind.CONSTANT and not any(map(view.buffer.may_share_memory, self.written))

    def freeze(self, op: str, source: Any) -> None:
        if isinstance(source, Traced):
            raise TracingError(f"{op}: w is traced, expected a constant: {op} it outside the compiled function")
        if isinstance(source, np.ndarray):
            self.frozen[self.view_of(source).buffer] = op

    def _with_positions(self, option: Any, positions: list[Position]) -> Any:
        if isinstance(option, Traced) and not option.shape and option.dtype.kind in "iu":
            positions.append(Position(self.view_of(Traced(option._tracer, option._view)), option._addend))
            return RunTime(len(positions) - 1)
        if type(option) in (tuple, list):
            return tuple(self._with_positions(item, positions) for item in option)
        return option

    def run(self, plan: Plan, op: str, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
        """What `ops._runner.run` does while this thread traces."""
        positions: list[Position] = []
        options = plain_options(op, self._with_positions(options, positions))
        values = [None if x is None else intake(op, plan.name_of(slot), x) for slot, x in enumerate(operands)]
        key = [part for x in values for part in ((None, None) if x is None else (x.shape, x.dtype))]
        call = plan.memo(op, len(values), *key, *options)
        names = [*map(plan.name_of, range(len(values))), *["out"] * (1 + len(call.extras))]
        known = call.shape is not None and out is None and not positions
        if known and all(x is None or self.is_known(self.view_of(x)) for x in values):
            with tracing(None):
                done: Any = run(plan, op, options, None, *values)
            step = Step(op, call, names, self._readable(op, call, values), [], _folded=True)
            step._results = [self.view_of(x) for x in (done if call.extras else [done])]
            self.steps.append(step)
            return done
        return self.record(op, call, names, values, out, positions)

    def _readable(self, op: str, call: Call, values: Sequence[Any]) -> list[View | None]:
        """The operands, each copied first if the routine cannot take its strides."""
        views = [None if x is None else self.view_of(x) for x in values]
        last = len(views) + len(call.extras) - (call.shape is None)
        return [
            self._copied(x) if view and not view.is_dense and not call.strided >> (last - slot) & 1 else view
            for slot, (x, view) in enumerate(zip(values, views, strict=True))
        ]

    def _copied(self, value: Any) -> View:
        return self.view_of(contiguous_copy("contiguize", value))

    def record(
        self,
        op: str,
        call: Call,
        names: Sequence[str],
        values: Sequence[Any],
        out: Any,
        positions: Sequence[Position] = (),
    ) -> Any:
        in_place = call.shape is None
        given = values[-1] if in_place else out if out is None else checked_out(op, call, out)
        if isinstance(given, np.ndarray) and not given.flags.writeable:
            raise FuelValueError(f"{op}: {names[-1 - in_place]} is read-only, expected writable memory")
        wanted = None if given is None else self.view_of(given)
        if wanted and wanted.buffer.owner is not None and wanted.buffer not in self.written:
            self.written.append(wanted.buffer)

        operands = self._readable(op, call, values)
        target = operands.pop() if in_place else wanted if wanted and wanted.is_dense else None
        for slot, view in enumerate(operands):
            # Only an elementwise routine may write over its own input.
            if view and target and view.overlaps(target) and not (call.routine == "map" and view == target):
                if in_place:
                    operands[slot] = self._copied(Traced(self, view))
                else:
                    target = None
        target = target or View.of_new(Kind.TEMPORARY, call.shape or (), call.dtype)
        extras = [View.of_new(Kind.TEMPORARY, *extra) for extra in call.extras]
        self.steps.append(Step(op, call, names, operands, [target, *extras], positions))
        if wanted and target != wanted:
            self.copy(target, wanted)
        result = Traced(self, target) if given is None else given if in_place else out
        return (result, *(Traced(self, extra) for extra in extras)) if extras else result

    def copy(self, source: View, to: View) -> None:
        if to.is_dense and not source.overlaps(to):
            ops.contiguize(Traced(self, source), out=Traced(self, to))
        else:
            ops.write_slice(Traced(self, to)[None], Traced(self, source)[None], (0,) * (len(to.shape) + 1))

    def steps_of(self, emit: Callable[[], object]) -> list[Step]:
        """The steps that `emit` records, kept apart from the trace."""
        before, self.steps = self.steps, []
        try:
            with tracing(self):
                emit()
            return self.steps
        finally:
            self.steps = before

    def values_of(self, views: Sequence[View | None]) -> list[Any]:
        return [view and Traced(self, view) for view in views]
