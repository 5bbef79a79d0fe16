"""A graph's program for all the sizes that pass its guards, and how a call runs it on tensors."""

from typing import Any

import numpy as np
import torch

from fuelcpu._compiler import Settings, compile_graph
from fuelcpu._core.collector import collector_paused
from fuelcpu._runtime import BoundProgram, StepFailure, Timing
from fuelcpu.torch._frozen import note_writes
from fuelcpu.torch._observers import is_profiling, profiled
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._translation import Translation, Unsuitable, has_layout

_address = torch.Tensor.data_ptr


class Plan:
    @collector_paused()
    def __init__(self, survey: Survey, inputs: list[Any], precision: str | None) -> None:
        translation = Translation(survey, inputs)
        self._results, graph, slot_for = translation.translate(), translation.graph, translation.builder.slot_for
        self._layouts = [slot_for(translation.layout(node)) - len(inputs) for node in survey.varying]
        """Where a bound program has the layout that it expects of each input that may vary."""
        self.written = [survey.inputs[node] for node in survey.written]
        if self.written:
            spans = {at: translation.value(x).form.nbytes for x, at in survey.tensors.items() if inputs[at] is not None}
            self._tensors, self._span_bytes = [*spans], slot_for((*spans.values(),)) - len(inputs)
            self._written_rows = [row for row, (at, size) in enumerate(spans.items()) if at in self.written and size]
        self.program = compile_graph(graph, Settings(precision=precision))
        self.frozen = {buffer.slot for buffer in graph.consumed if buffer.slot is not None} | {*survey.handles.values()}
        """The inputs whose values have gone into the program."""

    def fits(self, bound: BoundProgram, tensors: list[torch.Tensor]) -> bool:
        """Dynamo's guards make this hold, but a backward graph has none."""
        layouts = [*map(bound.slots.__getitem__, self._layouts)]
        return [(x.shape, x.stride()) for x in tensors] == layouts or all(map(has_layout, tensors, layouts))

    def _overlaps(self, bound: BoundProgram, inputs: list[Any]) -> bool:
        """PyTorch may pass an input that shares memory with one that the graph changes, and not say so."""
        starts = np.array([*map(_address, map(inputs.__getitem__, self._tensors))], np.int64)
        ends, rows = starts + np.array(bound.slots[self._span_bytes], np.int64), self._written_rows
        return int(np.count_nonzero((starts[rows, None] < ends) & (starts < ends[rows, None]))) > len(rows)

    def run(self, bound: BoundProgram, inputs: list[Any], timing: Timing | None = None) -> list[Any]:
        if self.written and self._overlaps(bound, inputs):
            raise Unsuitable("an input that it changes shares memory with another")
        try:
            slots = bound.run(inputs, _address, timing, profiled if is_profiling() and not timing else None)
        except StepFailure as failure:
            raise Unsuitable(failure.error, failure.after_write) from None
        finally:
            if self.written:
                note_writes([inputs[at] for at in self.written])
        return [*map(slots.__getitem__, self._results)]
