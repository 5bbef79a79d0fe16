"""Runs a block as a chain of stages, each of which is compiled by itself.

A stage ends where a shape or a branch depends on data, or at a node that runs on the host, which here means in Python.
Each stage has its own cache of plans. The point at which a plan ends decides which stage comes next, so a plan includes
the branch that each `If` on its way took.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._compiler import Builder, Graph, Kind, Settings, Value, compile_graph, form_of
from fuelcpu._core.collector import collector_paused
from fuelcpu._core.errors import FuelError, FuelValueError
from fuelcpu._core.sizes import Size, Symbols, sample_of
from fuelcpu._runtime import BoundProgram, Program, ProgramCache, StepFailure
from fuelcpu.onnx._errors import Fail, InvalidArgument
from fuelcpu.onnx._known import SymbolicArray, is_known, known
from fuelcpu.onnx._model import Block, Node
from fuelcpu.onnx._options import RunOptions
from fuelcpu.onnx._reader import Reader
from fuelcpu.onnx._translation import Cursor, Translation, node_error
from fuelcpu.ops._runner import allocator
from fuelcpu.ops._tracing import tracing

_MOST_RECENT = 32
_MOST_READ = 1 << 16
_USUAL_RANK = 8
_SHAPE, _ELEMENT = 0, 1
_ndarray = np.ndarray

NumberId = tuple[int, int, int]
"""Identifies one size or element of a value: the value's number, _SHAPE or _ELEMENT, and the axis or flat index."""


class RunContext(NamedTuple):
    """The options and the observer of one call of a session."""

    options: RunOptions | None = None
    observer: Callable[[BoundProgram, list[Any], str], list[Any]] | None = None
    """If set, runs each program. It is passed the program, its inputs, and the reason why it ends early."""


class Engine:
    """Runs a session's stages, and holds the state that they share."""

    def __init__(self, name: str, reader: Reader, root: Block, settings: Settings) -> None:
        self.name, self.reader, self.root, self.settings = name, reader, root, settings
        self.expansions: dict[Any, Block] = {}
        self.varying: set[NumberId] = set()
        """The sizes and elements that plans keep symbolic: those that are expected to change, and any that has."""
        self.first_numbers: dict[NumberId, int] = {}
        self.lock = threading.RLock()
        """Held while a plan is compiled. Running a plan takes no lock."""
        self._stages: dict[Any, Stage] = {}

    def mark_varying(self, value: int, axes: Iterable[int] = range(_USUAL_RANK)) -> None:
        """Notes that a value's sizes on these axes will change."""
        self.varying.update((value, _SHAPE, axis) for axis in axes)

    def needs(self, cursor: Cursor) -> set[int]:
        """Returns the values, other than constants, that must be supplied to run on from a cursor."""
        needed: set[int] = set()
        for block, at in cursor:
            needed = needed.difference(*(node.outputs for node in block.nodes[at:])) | block.needs(at)
        return {value for value in needed if value not in self.reader.constants}

    def stage(self, cursor: Cursor, reads: Iterable[int] = ()) -> "Stage":
        key = cursor, frozenset(reads)
        return self._stages.get(key) or self._stages.setdefault(key, Stage(self, *key))

    def run(self, stage: "Stage | None", values: dict[int, Any], run: RunContext) -> dict[int, Any]:
        """Runs a stage and all that follow it. Returns the outputs of the stage's outermost block."""
        while stage:
            if run.options and run.options.terminate:
                raise Fail("the run was stopped, since its options have terminate set")
            inputs = [*map(values.__getitem__, stage.inputs)]
            plan, bound = stage.plan_for(self, inputs)
            if plan.has_sequences:
                inputs = [*_leaves(inputs)]
            try:
                slots = run.observer(bound, inputs, plan.end_reason) if run.observer else bound.run(inputs)
            except StepFailure as failure:
                raise InvalidArgument(failure.error) from None
            values = {
                value: slots[at] if type(at) is int else [*map(slots.__getitem__, at)] for value, at in plan.results
            }
            if node := plan.host_node:
                values.update(self._on_host(node, values, run))
            stage = plan.next
        return values

    def _on_host(self, node: Node, values: dict[int, Any], run: RunContext) -> Iterable[Any]:
        assert node.rule
        try:
            results = node.rule.run_on_host(node, values, self, run)
            return [(output, results[at]) for at, output in enumerate(node.outputs) if output is not None]
        except Fail:
            raise
        except Exception as error:
            raise node_error(node, error) from error


class StagePlan(NamedTuple):
    """A stage's program for all the sizes that pass its guards, and the host node and the stage that run after it."""

    program: Program
    has_sequences: bool
    results: list[tuple[int, Any]]
    """Each value that is still needed, with its slot, or a sequence's slots."""
    host_node: Node | None
    next: "Stage | None"
    end_reason: str


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for x in values:
        yield from x if type(x) is list else [x]


def _signature_of(x: Any) -> Any:
    return tuple(map(_signature_of, x)) if type(x) is list else (x.shape, x.dtype)


def _array_of(dtype: Any, shape: Any, items: Any) -> Any:
    return np.array(items, dtype).reshape(shape)


class Stage:
    """The nodes from a cursor up to the next point where a plan must end, with the plans compiled for them."""

    def __init__(self, engine: Engine, cursor: Cursor, reads: frozenset[int]) -> None:
        """`reads` has the values whose elements are known at compile time. Integers among them may be symbolic."""
        self._cursor, self.inputs = cursor, sorted(engine.needs(cursor) | reads)
        self._reads = [at for at, value in enumerate(self.inputs) if value in reads]
        self._plans = ProgramCache[StagePlan]()
        self._recent: dict[Any, tuple[StagePlan, BoundProgram]] = {}

    def plan_for(self, engine: Engine, inputs: list[Any]) -> tuple[StagePlan, BoundProgram]:
        signature = [(x.shape, x.dtype) if type(x) is _ndarray else _signature_of(x) for x in inputs]
        for at in self._reads:
            signature.append(inputs[at].tobytes())
        if not (found := self._recent.get(key := tuple(signature))):
            found = self._find(engine, inputs)
            if len(self._recent) >= _MOST_RECENT:
                self._recent = {}
            self._recent[key] = found
        return found

    def _find(self, engine: Engine, inputs: list[Any]) -> tuple[StagePlan, BoundProgram]:
        """Looks up a plan in the program cache, or compiles one.

        The cache key has a pattern for each input: its dtype, its shape, and its elements if they are read. None stands
        for each symbolic number. A sequence's pattern is None followed by the patterns of its tensors.
        """
        sizes: list[int] = []

        def fixed(value: int, kind: int, numbers: Iterable[int]) -> Iterator[int | None]:
            for at, number in enumerate(numbers):
                if engine.first_numbers.setdefault(number_id := (value, kind, at), number) != number:
                    engine.varying.add(number_id)
                if is_symbolic := number > 1 and number_id in engine.varying:
                    sizes.append(number)
                yield None if is_symbolic else number

        def pattern(value: int, x: Any, is_read: bool) -> Any:
            if type(x) is list:
                return (None, *(pattern(value, item, False) for item in x))
            if not is_read:
                return x.dtype, (*fixed(value, _SHAPE, x.shape),), None
            if x.size > _MOST_READ:
                raise InvalidArgument(f"a tensor that sets a shape has {x.size} elements, expected up to {_MOST_READ}")
            is_whole = x.dtype.kind in "iu"
            return x.dtype, x.shape, (*fixed(value, _ELEMENT, x.ravel().tolist()),) if is_whole else x.tobytes()

        key = tuple(pattern(value, inputs[at], at in self._reads) for at, value in enumerate(self.inputs))
        if found := self._plans.find(key, (*sizes,)):
            return found
        with engine.lock:
            found = self._plans.find(key, (*sizes,))
            return found or self._plans.add(key, self._compile(engine, key, sizes), (*sizes,))

    @collector_paused()
    def _compile(self, engine: Engine, patterns: tuple[Any, ...], sizes: list[int]) -> StagePlan:
        count = sum(len(x) - 1 if x[0] is None else 1 for x in patterns)
        graph = Graph(engine.name, symbols := Symbols(sizes), count)
        graph.parameters = engine.reader.constants.parameters.copy()
        given, slots = iter(symbols.sizes), iter(range(count))

        def stand_in(pattern: Any) -> Any:
            if pattern[0] is None:
                return [*map(stand_in, pattern[1:])]
            (dtype, shape, elements), slot = pattern, next(slots)
            if type(elements) is bytes:
                return np.frombuffer(elements, dtype).reshape(shape)
            numbers = tuple(next(given) if x is None else x for x in (shape if elements is None else elements))
            if elements is None:
                return Value.new(form_of(numbers, dtype), Kind.ARGUMENT, slot)
            return known(numbers, dtype).reshape(shape)

        values = dict(zip(self.inputs, map(stand_in, patterns), strict=True))
        passed = {x: x.buffer.slot for x in _leaves(values.values()) if type(x) is Value}
        translation = Translation(engine.reader, engine.expansions, builder := Builder(graph), values)
        with tracing(builder):
            cursor, host_node, reads = translation.advance(self._cursor)
            is_last = not host_node and not reads
            later = engine.needs(cursor) | reads
            wanted = {*cursor[0][0].outputs} if is_last else later.difference(host_node.outputs if host_node else ())
            made = {value: translation[value] for value in sorted(wanted | _host_needs(engine, host_node))}
            shared = None if is_last and cursor[0][0] is engine.root else passed
            results = [(value, _result_slot(builder, x, shared)) for value, x in made.items()]
        graph.returned.update(_leaves(slot for _, slot in results))
        try:
            program = compile_graph(graph, engine.settings)
        except FuelError as error:
            raise error if isinstance(error, MemoryError) else InvalidArgument(error) from None
        engine.varying.update(number for value, x in made.items() for number in _symbolic_numbers(value, x))
        engine.varying.update((value, _ELEMENT, 0) for value in reads if not made[value].shape)
        for value in later - made.keys():
            engine.mark_varying(value)
        reads |= {value for value in later & made.keys() if is_known(made[value])}
        following = None if is_last else engine.stage(cursor, reads)
        block, at = cursor[-1]
        end_reason = (
            "" if is_last else f"Python runs {host_node}" if host_node else f"{block.nodes[at]} depends on data"
        )
        return StagePlan(program, any(x[0] is None for x in patterns), results, host_node, following, end_reason)


def _host_needs(engine: Engine, node: Node | None) -> set[int]:
    """Returns the values to pass to a host node. Constants that only its subgraphs use are computed there instead."""
    if not node:
        return set()
    return {value for value in node.uses if value in node.inputs or value not in engine.reader.constants}


def _symbolic_numbers(value: int, x: Any) -> Iterator[NumberId]:
    kind, numbers = (_ELEMENT, x.items.flat) if type(x) is SymbolicArray else (_SHAPE, getattr(x, "shape", ()))
    return ((value, kind, at) for at, number in enumerate(numbers) if type(number) is Size)


def _result_slot(builder: Builder, x: Any, shared: dict[Value, Any] | None) -> Any:
    """Returns the slot in which a program leaves a result, or a list of slots for a sequence.

    `shared` has the slots of the inputs, which may be passed on without a copy. If it is None, the result is new
    memory.
    """
    if type(x) is list:
        return [_result_slot(builder, item, shared) for item in x]
    if type(x) is SymbolicArray:
        return builder.external(partial(_array_of, x.dtype, x.shape), [builder.slot_for((*x.items.flat,))])
    if type(x) is _ndarray:
        slot = builder.graph.new_slot(x := np.array(x, order="C"))
        return builder.external(np.array, [slot]) if shared is None else slot
    if shared and x in shared:
        return shared[x]
    form = form_of(x.shape, x.dtype)
    if sample_of(form.nbytes) >= 2**60:
        raise FuelValueError(f"a result has shape {sample_of(x.shape)}, which is too large to index")
    result = builder.new_result(form, allocator(form.nbytes), x.shape, x.dtype)
    builder.copy(x, result)
    return result.buffer.slot
