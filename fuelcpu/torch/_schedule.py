"""What a graph does for one set of sizes: runs of our steps, and PyTorch's ops between them.

Whatever PyTorch holds lies in a numbered slot, and the inputs come first. Our intermediates lie in one arena.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
import torch

from fuelcpu._core import native
from fuelcpu._core.dtypes import Array
from fuelcpu.graph._program import Program
from fuelcpu.torch._frozen import forget

_address = torch.Tensor.data_ptr


class Unsuitable(Exception):
    """This call cannot go on, and PyTorch must run the whole graph. That gives its own errors too."""


@dataclass(frozen=True, slots=True)
class Slot:
    at: int


def slots_in(item: Any) -> list[int]:
    if isinstance(item, list | tuple | dict):
        return [at for part in (item.values() if isinstance(item, dict) else item) for at in slots_in(part)]
    return [item.at] if type(item) is Slot else []


def filled(item: Any, slots: list[Any]) -> Any:
    kind = type(item)
    if kind is Slot:
        return slots[item.at]
    if isinstance(item, list | tuple):
        made = [slots[x.at] if type(x) is Slot else filled(x, slots) for x in item]
        return made if isinstance(item, list) else tuple(made)
    return {name: filled(x, slots) for name, x in item.items()} if isinstance(item, dict) else item


@dataclass(slots=True)
class TorchStep:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int
    reads: list[int]
    left: tuple[str, str] | None = None
    """The op and the reason, if it is more than a view or an allocation."""
    frees: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Segment:
    words: Array
    steps: slice
    adopts: list[int]
    """The slots that no earlier segment uses. Their addresses follow the earlier ones."""
    reads: list[int]
    frees: list[int] = field(default_factory=list)


class Timing(NamedTuple):
    ours: Array
    """Seconds for each of the program's steps."""
    theirs: dict[int, float]
    """By their place in the schedule."""


class Writes:
    """The inputs that a graph changes. PyTorch may later pass others that share their memory, and not say so."""

    def __init__(self, spans: dict[int, int], written: list[int]) -> None:
        """`spans` has the bytes that each input covers."""
        self._inputs, self._bytes, self._written = [*spans], np.array([*spans.values()], np.int64), written
        self._rows = [self._inputs.index(at) for at in written if spans.get(at)]

    def check(self, inputs: list[Any]) -> None:
        starts = np.array([*map(_address, map(inputs.__getitem__, self._inputs))], np.int64)
        ends = starts + self._bytes
        if np.count_nonzero((starts[self._rows, None] < ends) & (starts < ends[self._rows, None])) > len(self._rows):
            raise Unsuitable("an input that it changes shares memory with another", False)

    def note(self, inputs: list[Any]) -> None:
        torch.autograd.graph.increment_version(changed := [inputs[at] for at in self._written])
        forget(changed)


@dataclass
class Schedule:
    program: Program
    steps: list[TorchStep | Segment]
    slots: list[Any]
    """Those after the inputs, as they start."""
    results: Any
    writes: Writes | None
    first_write: int
    """The step from which inputs may have changed."""

    def run(self, inputs: list[Any], timing: Timing | None = None) -> Any:
        if self.writes:
            self.writes.check(inputs)
        slots, addresses, claim = inputs + self.slots, list[int](), self.program._claim
        arena = claim.take()
        try:
            for at, step in enumerate(self.steps):
                if type(step) is Segment:
                    addresses += map(_address, map(slots.__getitem__, step.adopts))
                    self._replay(at, step, arena, addresses, timing)
                elif type(step) is TorchStep:
                    start = timing and perf_counter_ns()
                    args, kwargs = (
                        (filled(step.args, slots), filled(step.kwargs, slots))
                        if step.reads
                        else (step.args, step.kwargs)
                    )
                    slots[step.result] = step.function(*args, **kwargs)
                    if timing and start:
                        timing.theirs[at] = (perf_counter_ns() - start) / 1e9
                for slot in step.frees:
                    slots[slot] = None
        finally:
            claim.give_back(arena)
            if self.writes:
                self.writes.note(inputs)
        return filled(self.results, slots)

    def _replay(self, at: int, segment: Segment, arena: Any, addresses: Sequence[int], timing: Timing | None) -> None:
        if 0 in addresses:
            raise Unsuitable("a tensor has no memory", at > self.first_write)
        times = np.zeros(segment.steps.stop - segment.steps.start + 1, np.int64) if timing else None
        if failure := native.replay(segment.words, times, arena, *addresses):
            step = self.program.steps[segment.steps.start + failure[0]]
            if isinstance(error := native.error_from(failure[1:], step._names), MemoryError):
                raise error
            raise Unsuitable(f"{step.op}: {error}", at >= self.first_write)
        if timing and times is not None:
            timing.ours[segment.steps] = np.diff(times) / 1e9
