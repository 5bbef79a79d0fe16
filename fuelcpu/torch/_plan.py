"""Compiles a graph into a program, and runs that program on PyTorch's tensors."""

from typing import Any

import numpy as np
import torch

from fuelcpu._compiler import Settings, compile_graph
from fuelcpu._core.collector import collector_paused
from fuelcpu._runtime import BoundProgram, StepFailure, Timing
from fuelcpu.torch._frozen import note_writes
from fuelcpu.torch._observers import is_profiling, profiled
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._translation import FallBackToPyTorch, Translation, has_layout

_address = torch.Tensor.data_ptr


class TorchPlan:
    """A graph's program for all the sizes that pass its guards, with what a call needs to pass tensors in and out."""

    @collector_paused()
    def __init__(self, survey: Survey, inputs: list[Any], precision: str | None) -> None:
        translation = Translation(survey, inputs)
        self._results, graph, slot_for = translation.translate(), translation.graph, translation.builder.slot_for
        self._layouts = [slot_for(translation.layout(node)) - len(inputs) for node in survey.varying]
        """For each input whose layout may vary, the slot in which a bound program has the expected layout."""
        self.written = [survey.inputs[node] for node in survey.written]
        if self.written:
            spans = {at: translation.value(x).form.nbytes for x, at in survey.tensors.items() if inputs[at] is not None}
            self._tensors, self._span_bytes = [*spans], slot_for((*spans.values(),)) - len(inputs)
            self._written_rows = [row for row, (at, size) in enumerate(spans.items()) if at in self.written and size]
        self.program = compile_graph(graph, Settings(precision=precision))
        self.frozen = {buffer.slot for buffer in graph.consumed if buffer.slot is not None} | {*survey.handles.values()}
        """The indices of the inputs whose values are compiled into the program."""

    def fits(self, bound: BoundProgram, tensors: list[torch.Tensor]) -> bool:
        """Whether the tensors have the expected layouts. Dynamo's guards ensure that, but a backward graph has none."""
        layouts = [*map(bound.slots.__getitem__, self._layouts)]
        return [(x.shape, x.stride()) for x in tensors] == layouts or all(map(has_layout, tensors, layouts))

    def _overlaps(self, bound: BoundProgram, inputs: list[Any]) -> bool:
        """Whether an input that the graph writes to shares memory with another. PyTorch does not always say so."""
        starts = np.array([*map(_address, map(inputs.__getitem__, self._tensors))], np.int64)
        ends, rows = starts + np.array(bound.slots[self._span_bytes], np.int64), self._written_rows
        return int(np.count_nonzero((starts[rows, None] < ends) & (starts < ends[rows, None]))) > len(rows)

    def run(self, bound: BoundProgram, inputs: list[Any], timing: Timing | None = None) -> list[Any]:
        if self.written and self._overlaps(bound, inputs):
            raise FallBackToPyTorch("an input that it changes shares memory with another")
        try:
            slots = bound.run(inputs, _address, timing, profiled if is_profiling() and not timing else None)
        except StepFailure as failure:
            raise FallBackToPyTorch(failure.error, failure.after_write) from None
        finally:
            if self.written:
                note_writes([inputs[at] for at in self.written])
        return [*map(slots.__getitem__, self._results)]
