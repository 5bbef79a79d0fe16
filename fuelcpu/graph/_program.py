"""A graph placed in an arena and encoded for `fc_replay`. dispatch/replay.c declares the layout.

It keeps no node, so that hundreds of shapes cost little memory and no time in the garbage collector.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from fuelcpu import to_torch
from fuelcpu._core import native
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelMemoryError, FuelValueError, blaming
from fuelcpu._core.interop import as_view, note_write
from fuelcpu._core.native import span_of
from fuelcpu.graph import _arenas, _user_kernels
from fuelcpu.graph._arguments import Arguments
from fuelcpu.graph._ir import Buffer, Graph, Kind, Pick, Step
from fuelcpu.graph._memory import Memory, clash, known_memory
from fuelcpu.graph._placement import Placement
from fuelcpu.graph._trees import unflatten
from fuelcpu.ops._runner import allocator

_TEMPORARY = Kind.TEMPORARY


def _numbers(items: Iterable[int]) -> Array:
    return np.array([*items], np.int64)


class Program:
    def __init__(self, name: str, graph: Graph, budget: int | None, kept: Any) -> None:
        self.name, self._structure, self._leaves = name, graph.structure, graph.leaves
        self._gives_its_output = (
            graph.structure is None and graph.leaves[0].among == "outputs" and graph.leaves[0][2:] == (None, np.ndarray)
        )
        self.forms = [x.form for x in graph.arguments + graph.outputs]
        self.argument_count, self.shown_outputs = len(graph.arguments), graph.shown_outputs
        self._calls = [node.call for node in graph.nodes]
        self._titles = {
            at: (x.name, x.fused) for at, x in enumerate(graph.nodes) if x.fused or x.name is not x.call.op.name
        }
        with blaming(name):
            self._kept = kept, [*map(attrgetter("owner"), self._encode(graph))]
        self.arena_bytes, self._claim = self.placement.arena_bytes, _arenas.claim(self.placement.arena_bytes)
        self.own_bytes = 0
        """Of the constants that no other plan shares."""
        self.written = {at for at, x in enumerate(graph.arguments) if x.buffer in graph.written}
        self._distinct = [*{x.buffer: at for at, x in enumerate(graph.arguments)}.values()]
        self.spans: dict[Memory, tuple[int, int, bool]] = {}
        """The closed-over memory that matters if an argument is part of it."""
        self.tensors: list[Any] = []
        """The closed-over tensors that it writes to."""
        self._outputs = [(allocator(x.form.nbytes), x.form.shape, x.form.dtype) for x in graph.outputs]
        self.plan: Any = lambda: None
        """A weak reference to the `Plan` that shows it."""
        if budget is not None and self.arena_bytes > budget:
            step, why = self.placement.excess(budget)
            excess = f"memory_budget is {budget} bytes, expected at least {self.arena_bytes}"
            raise FuelMemoryError(f"{name}: {excess}: at step {step} ({self.steps[step].op}), {why}")

    def _encode(self, graph: Graph) -> list[Buffer]:
        """Every loop over the values is in C, since this runs for each new shape."""
        given, calls = graph.arguments + graph.outputs, self._calls
        values = [*chain.from_iterable([node.reads + node.results for node in graph.nodes])]
        buffers = [*dict.fromkeys(map(itemgetter(0), given + values))]
        number_of = dict(zip(buffers, count()))
        self._kinds = [*map(attrgetter("kind"), buffers)]
        self._numbers = numbers = _numbers(map(number_of.__getitem__, map(itemgetter(0), values)))

        ends = _numbers([len(call.steps) for call in calls]).cumsum()
        self.step_count = int(ends[-1]) if calls else 0
        uses = np.concatenate([np.empty((0, 2), np.int64), *[call.uses for call in calls]])
        uses += ends.repeat([len(call.uses) for call in calls])[:, None]
        first, last = np.full(len(buffers), self.step_count), np.zeros(len(buffers), np.int64)
        np.minimum.at(first, numbers, uses[:, 0])
        np.maximum.at(last, numbers, uses[:, 1])
        inside = np.flatnonzero([kind is _TEMPORARY for kind in self._kinds])
        self._temporaries = inside = inside[first[inside].argsort(kind="stable")]
        self.placement = Placement(
            first[inside], last[inside], _numbers([buffers[at].nbytes for at in inside.tolist()])
        )

        bases, starts = np.zeros(len(buffers), np.int64), _numbers(map(attrgetter("address"), buffers))
        bases[inside], starts[inside] = 1, self.placement.blocks[:, 3]
        bases[[number_of[x.buffer] for x in given]] = range(2, 2 + len(given))
        places = np.stack([bases[numbers], starts[numbers] + _numbers(map(itemgetter(2), values))], 1)
        self.words = np.concatenate([_numbers([len(calls), *[call.address for call in calls]]), places.ravel()])
        return buffers

    def pieces(self, counts: Iterable[int]) -> Iterator[tuple[Array, slice]]:
        """The words and the steps of runs of so many nodes, to be replayed in turn on one arena."""
        node, place, step = 0, 1 + len(self._calls), 0
        for size in counts:
            calls = self._calls[node : node + size]
            places, steps = 2 * sum(len(call.uses) for call in calls), sum(len(call.steps) for call in calls)
            parts = [size], self.words[1 + node : 1 + node + size], self.words[place : place + places]
            yield np.concatenate(parts), slice(step, step + steps)
            node, place, step = node + size, place + places, step + steps

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        counters = defaultdict[Kind, Iterator[int]](count)
        names = [f"{kind.value}{next(counters[kind])}" for kind in self._kinds]
        for at, number in enumerate(self._temporaries):
            names[number] = f"t{at}"
        numbers, steps = iter(self._numbers), []
        for at, call in enumerate(self._calls):
            name, fused = self._titles.get(at, (call.op.name, ()))
            own = [*(names[next(numbers)] for _ in call.uses), "const"]
            for step in call.steps:
                shown = [(own[slot], x.form) for slot, x in zip(step.slots, step.values, strict=True) if x]
                cut, positions = (
                    -len(step.call.results),
                    [(own[x.slot], call.read_forms[x.slot]) for _, x in step.call.patches],
                )
                parts = step.call, step.names, shown[:cut], shown[cut:], positions
                steps.append(Step(step.name or name, *parts, () if step.name else fused))
        return tuple(steps)

    def takes(self, given: Arguments) -> bool:
        """Not if an array that it writes shares memory with another, or is a converted copy."""
        if not (self.written or self.spans):
            return True
        for at in self.written:
            if (memory := known_memory(given.arrays[at])) and not memory.changing:
                memory.mark_changing()  # Another function has taken it for a constant.
        spans: list[Any] = [(*span_of(given.arrays[at])[1:], at in self.written) for at in self._distinct]
        if not clash([*spans, *self.spans.values()]):
            return not given.converted
        for memory, (start, length, _) in self.spans.items():
            if any(clash([span, (start, length, False)]) for span in spans):
                memory.mark_changing()
        return False

    def run(self, given: Arguments, times: Array | None = None) -> Any:
        for at in self.written:
            if not given.arrays[at].flags.writeable:
                raise FuelValueError(f"{self.name}: array {at} is read-only, expected writable memory")
            if type(source := given.sources[at]) is not np.ndarray:
                as_view(f"{self.name}: array {at}", source)
                note_write(source)
        for tensor in self.tensors:
            note_write(tensor)
        try:
            outputs, arena = [allocate(shape, dtype) for allocate, shape, dtype in self._outputs], self._claim.take()
        except MemoryError:
            raise FuelMemoryError(f"{self.name}: could not allocate its results and {self.arena_bytes} bytes") from None
        failure = native.replay(self.words, times, arena, *given.arrays, *outputs)
        self._claim.give_back(arena)
        if failure:
            _user_kernels.reraise()
            step = self.steps[failure[0]]
            with blaming(f"{self.name}: step {failure[0]}, {step.op}"):
                raise native.error_from(failure[1:], step._names)
        if self._gives_its_output:
            return outputs[0]
        return unflatten(self._structure, _picked(self._leaves, given, outputs))


def _picked(picks: Sequence[Pick], given: Arguments, outputs: list[Array]) -> Iterator[Any]:
    for among, at, view, kind in picks:
        x = outputs[at] if among == "outputs" else at if among == "fixed" else getattr(given, among)[at]
        if (
            view
            and among == "arrays"
            and type(given.sources[at]) is kind
            and hasattr(kind, "as_strided")
            and view[0].dtype == x.dtype
        ):
            # Only PyTorch's own view follows a storage that moves.
            source = given.sources[at]
            steps = [stride // x.itemsize for stride in view[0].strides]
            yield source.as_strided(view[0].shape, steps, source.storage_offset() + view[1] // x.itemsize)
            continue
        if view:
            x = view[0].at(span_of(x)[0] + view[1], x, x.flags.writeable)
        yield x if kind is np.ndarray else x[()] if issubclass(kind, np.generic) else to_torch(x)
