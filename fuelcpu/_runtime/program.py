"""A compiled graph, and its binding to one call's sizes.

Binding works as a linker does. It tests the guards, evaluates a few formulas, and adds their values to some words in a
copy of the program's block. So threads can run one program at different sizes.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import native
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelError, FuelMemoryError, FuelValueError, error_prefix, prefix_error
from fuelcpu._runtime import arenas, callbacks
from fuelcpu._runtime.placement import Placement, Temporaries
from fuelcpu._runtime.steps import ExternalStep, Segment, Step

_MOST_PLACEMENTS = 4


class Relocations(NamedTuple):
    """A list of fix-ups to a program's block: value number `sources[i]` is added to word number `words[i]`."""

    words: Array
    sources: Array

    def applied(self, block: Array, values: Array) -> Array:
        copy = block.copy()
        copy[self.words] += values[self.sources]
        return copy


class StepFailure(Exception):
    """A step has rejected its operands at run time, for example because of a bad index."""

    def __init__(self, error: FuelError, after_write: bool) -> None:
        self.error, self.after_write = error, after_write
        """`after_write` tells whether the call may already have changed one of its arguments."""


class Timing(NamedTuple):
    """The times that one run of a program records."""

    ours: Array
    """Seconds for each of the program's steps."""
    external: dict[int, float]
    """Seconds for each external step, by its index among the stages."""


@dataclass(eq=False)
class Program:
    """A compiled graph, which serves all sizes that pass its guards. `bind` prepares it to run with one call's sizes.

    `words` is the block that C replays. `size_words` and `arena_words` list the words in it to which binding adds the
    value of a formula, or the offset of a temporary.
    """

    name: str
    stages: list[Segment | ExternalStep]
    words: Array
    size_words: Relocations
    arena_words: Relocations
    temporaries: Temporaries
    evaluate: Callable[..., Any]
    """Maps a call's sizes to the formulas' values and the contents of `sized_slots`, or to None if a guard fails."""
    slots: list[Any]
    """The initial contents of the slots that follow the inputs."""
    sized_slots: list[int]
    list_steps: Callable[[Sequence[int]], tuple[Step, ...]]
    constants: dict[int, tuple[Any, int]]
    """The object that keeps each constant alive, and the constant's size in bytes, by the `id` of that object."""
    _placements: list[tuple[Placement, Array]] = field(default_factory=list)
    """The most recent placements, each with a copy of the block that has its offsets applied."""

    def __post_init__(self) -> None:
        weakref.finalize(self, arenas.release_large).atexit = False

    def bind(self, sizes: tuple[int, ...], exactly: bool = False) -> "BoundProgram | None":
        """Binds the program to a call's sizes, or returns None if they fail a guard.

        Unless `exactly` is true, the placement may be an earlier one, or have room for larger sizes.
        """
        if not (evaluated := self.evaluate(*sizes)):
            return None
        with error_prefix(self.name):
            try:
                values = np.array(evaluated[0], np.int64)
            except OverflowError:
                raise FuelMemoryError("its intermediates are too large to index") from None
            placement, placed_words = self._placed(values, exactly)
            slots = self.slots.copy()
            for at, content in zip(self.sized_slots, evaluated[1], strict=True):
                slots[at] = content
            words = self.size_words.applied(placed_words, values) if len(self.size_words.words) else placed_words
            bound = BoundProgram(self, sizes, words, placement, slots)
            if (budget := self.temporaries.budget) is not None and placement.arena_bytes > budget:
                step, why = placement.explain_excess(budget)
                excess = f"memory_budget is {budget} bytes, expected at least {placement.arena_bytes}"
                raise FuelMemoryError(f"{excess}: at step {step} ({bound.steps[step].op}), {why}")
        return bound

    def _placed(self, values: Array, exactly: bool) -> tuple[Placement, Array]:
        for placed in () if exactly else self._placements:
            if self.temporaries.can_reuse(placed[0], values):
                return placed
        placement = self.temporaries.place(values, exactly)
        placed = placement, self.arena_words.applied(self.words, placement.offsets)
        self._placements = [placed, *self._placements][:_MOST_PLACEMENTS]
        return placed


class BoundProgram:
    """A program with its sizes filled in and its temporaries placed, ready to run."""

    def __init__(
        self, program: Program, sizes: tuple[int, ...], words: Array, placement: Placement, slots: list[Any]
    ) -> None:
        self.program, self.sizes, self.words, self.placement, self.slots = program, sizes, words, placement, slots

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return self.program.list_steps(self.sizes)

    def new_timing(self) -> Timing:
        return Timing(np.zeros(len(self.steps)), {})

    def run(
        self,
        inputs: list[Any],
        address_of: Callable[[Any], int] | None = None,
        timing: Timing | None = None,
        marker: Callable[[str], AbstractContextManager[Any]] | None = None,
    ) -> list[Any]:
        """Runs the program on `inputs`, and returns the final contents of all the slots.

        `address_of` gives the address of the object in a slot. Without it, the slots that C uses must hold objects with
        the buffer protocol. `timing` receives the time of each step. With a `marker`, each op runs by itself inside the
        context manager `marker(op_name)`.
        """
        slots = inputs + self.slots
        read = slots.__getitem__
        try:
            arena = arenas.take(self.placement.arena_bytes)
        except MemoryError:
            raise FuelMemoryError(
                f"{self.program.name}: could not allocate {self.placement.arena_bytes} bytes"
            ) from None
        try:
            for at, stage in enumerate(self.program.stages):
                if type(stage) is Segment:
                    bases = [*map(address_of, map(read, stage.slots))] if address_of else [*map(read, stage.slots)]
                    if marker:
                        self._replay_marked(at, stage, arena, bases, marker)
                    else:
                        self._replay(at, self.words[stage.start :], stage.steps, arena, bases, timing)
                elif type(stage) is ExternalStep:
                    start = timing and perf_counter_ns()
                    slots[stage.result] = stage.function(*map(read, stage.slots))
                    if timing and start:
                        timing.external[at] = (perf_counter_ns() - start) / 1e9
                for slot in stage.frees:
                    slots[slot] = None
        finally:
            arenas.give_back(arena)
        return slots

    def _replay_marked(self, at: int, segment: Segment, arena: Any, bases: list[Any], marker: Any) -> None:
        """Replays a segment one node at a time, each inside its marker.

        A segment starts with its number of nodes. So in a copy of the block, setting the word before a node to 1 makes
        that node a segment by itself.
        """
        words, node, first = self.words.copy(), segment.start + 1, segment.steps.start
        for _ in range(words[segment.start]):
            values, steps = words[node + words[node] :][:2].tolist()
            words[node - 1] = 1
            with marker(self.steps[first + steps - 1].op):
                self._replay(at, words[node - 1 :], slice(first, first + steps), arena, bases, None)
            node, first = node + 1 + 2 * values, first + steps

    def _replay(self, at: int, words: Array, steps: slice, arena: Any, bases: list[Any], timing: Timing | None) -> None:
        if bases and type(bases[0]) is int and 0 in bases:
            raise self._failure(FuelValueError("a tensor has no memory"), at)
        times = np.zeros(steps.stop - steps.start + 1, np.int64) if timing else None
        if failure := native.replay(words, times, arena, *bases):
            callbacks.reraise()
            step = self.steps[number := steps.start + failure[0]]
            prefix_error(
                f"{self.program.name}: step {number}, {step.op}", error := native.error_from(failure[1:], step._names)
            )
            raise error if isinstance(error, MemoryError) else self._failure(error, at + 1)
        if timing and times is not None:
            timing.ours[steps] = np.diff(times) / 1e9

    def _failure(self, error: FuelError, stages_begun: int) -> StepFailure:
        return StepFailure(error, any(stage.writes_argument for stage in self.program.stages[:stages_begun]))
