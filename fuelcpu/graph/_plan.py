"""A traced function, ready to replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import _native, _scalars, _text
from fuelcpu._dtypes import Array
from fuelcpu._errors import FuelMemoryError, FuelValueError, blaming
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph import _placement, _user_kernels
from fuelcpu.graph._arguments import Arguments, parse
from fuelcpu.graph._ir import Buffer, Kind, Step, View
from fuelcpu.graph._profile import Profile, profile_of
from fuelcpu.graph._program import encode
from fuelcpu.graph._trees import unflatten
from fuelcpu.ops._runner import allocator, contiguous_copy


class Trace(NamedTuple):
    steps: list[Step]
    arguments: list[View]
    outputs: list[View]
    """The arrays that each call allocates."""
    structure: Any
    pickers: list[Callable[[Sequence[Any], Sequence[Array]], Any]]
    """For each leaf of the result, a function from the call's leaves and outputs to it."""


def _name_buffers(trace: Trace) -> None:
    counts: Counter[Kind] = Counter()
    views = [*trace.arguments, *trace.outputs, *(view for step in trace.steps for view in step._views())]
    for buffer in dict.fromkeys(view.buffer for view in views):
        buffer.name = f"{buffer.kind.value}{counts[buffer.kind]}"
        counts[buffer.kind] += 1


class Plan:
    """The steps of a compiled function for one set of shapes and dtypes. Calling it runs them."""

    __module__ = "fuelcpu.graph"

    def __init__(
        self, name: str, trace: Trace, given: Arguments, integers_vary: bool, budget: int | None, table: KernelTable
    ) -> None:
        _name_buffers(trace)
        self._name, self._trace, self._table = name, trace, table
        self._signature, self._integers_vary = given.signature, integers_vary
        with blaming(name):
            self._blocks = _placement.place(trace.steps, budget)
        self.steps: tuple[Step, ...] = tuple(trace.steps)
        self.arena_bytes = _placement.extent(self._blocks)
        """The memory for the intermediates of one call. Constants, arguments and results are apart from it."""
        self.peak_live_bytes = _placement.peak_live_bytes(self._blocks)
        """The least that any arena could take."""
        places: dict[Buffer, tuple[int, int]] = {block.buffer: (1, block.offset) for block in self._blocks}
        places |= {view.buffer: (2 + at, 0) for at, view in enumerate(trace.arguments + trace.outputs)}
        self._program = encode(trace.steps, places)
        written = {view.buffer for step in trace.steps for view in step._results}
        self._written = [at for at, view in enumerate(trace.arguments) if view.buffer in written]
        self._outputs = [(allocator(view.buffer.nbytes), view.shape, view.dtype) for view in trace.outputs]
        self._idle_arenas: list[memoryview] = []

    def _replay(self, given: Arguments, times: Array | None = None) -> Any:
        arrays = [x if x.flags.c_contiguous else contiguous_copy(self._name, x) for x in given.arrays]
        for at in self._written:
            if not given.arrays[at].flags.writeable:
                raise FuelValueError(f"{self._name}: array {at} is read-only, expected writable memory")
        try:
            outputs = [allocate(shape, dtype) for allocate, shape, dtype in self._outputs]
            # Each call in progress has an arena of its own.
            try:
                arena = self._idle_arenas.pop()
            except IndexError:
                arena = CpuStorageBytes.alloc(max(self.arena_bytes, 1)).bytes_mut()
        except MemoryError:
            raise FuelMemoryError(
                f"{self._name}: could not allocate its results and {self.arena_bytes} bytes"
            ) from None
        failure = _native.replay(self._program, times, arena, *arrays, *outputs)
        self._idle_arenas.append(arena)
        if failure:
            _user_kernels.reraise()
            step = self.steps[failure[0]]
            raise _native.error_from(failure[1:], f"{self._name}: step {failure[0]}, {step.op}", step._names)
        for at in self._written:
            if arrays[at] is not given.arrays[at]:
                given.arrays[at][...] = arrays[at]
        return unflatten(self._trace.structure, (pick(given.leaves, outputs) for pick in self._trace.pickers))

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = parse(self._name, args, kwargs, self._integers_vary)
        if given.signature != self._signature:
            raise FuelValueError(
                f"{self._name}: the arguments are {given.kinds}, expected the plan's {self._signature[1]}"
            )
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replay(self._parse(args, kwargs))

    def explain(self) -> str:
        """Each step, with what was fused into it and where its result lies."""
        offsets = {block.buffer: block.offset for block in self._blocks}
        rows = [
            (at, offsets.get(step._results[0].buffer, ""), f"{step}  # {' + '.join(step.fused)}".removesuffix("  # "))
            for at, step in enumerate(self.steps)
        ]
        sizes = f"an arena of {_text.size(self.arena_bytes)} for a peak of {_text.size(self.peak_live_bytes)}"
        return f"{self._name}: {len(rows)} steps, {sizes}\n{_text.columns(['', 'offset', 'step'], rows, text=[2])}"

    def profile(self, *args: Any, repeats: int = 5, **kwargs: Any) -> Profile:
        """Times each step, as the median of `repeats` runs after a first one. Each writes what a call writes."""
        given = self._parse(args, kwargs)
        times = np.zeros((_scalars.integer("profile: repeats", repeats, 1) + 1, len(self.steps) + 1), np.int64)
        for row in times:
            self._replay(given, row)
        return profile_of(self._name, self.steps, np.median(np.diff(times[1:]), 0) / 1e9, self._blocks, self._table)

    def for_numba(self) -> Any:
        """An `@njit` function that runs the plan, on C-contiguous arrays: the arguments, then the results."""
        from fuelcpu.graph._numba import njit_function

        return njit_function(self)
