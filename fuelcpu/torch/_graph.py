"""What AOTAutograd calls in place of a graph."""

import ctypes
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from fuelcpu._core.errors import FuelError
from fuelcpu._core.native import lib
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._building import Builder
from fuelcpu.torch._frozen import ByWeights
from fuelcpu.torch._options import Options
from fuelcpu.torch._schedule import Schedule, Unsuitable
from fuelcpu.torch._survey import Survey

_MOST_SCHEDULES = 256
_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter])

# PyTorch's own, which GNU's, LLVM's and Intel's runtimes all export.
_OPENMP = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0

observer: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)
"""If there is one, it gets the graph, its schedule or the reason why there is none, and the inputs. It runs them."""


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported | FuelError) else f"a fault of ours: {error!r}"


class CompiledGraph:
    def __init__(self, module: GraphModule, fixed: Collection[int], options: Options, role: str, ending: str) -> None:
        self.module, self.role, self.ending = module, role, ending
        self._boxed_call = True  # Dynamo's wrappers copy only an instance's attributes.
        self._schedules: dict[Any, Schedule | str] = {}
        self._by_weights = ByWeights()
        try:
            self._survey: Survey | str = Survey(module, fixed, options)
        except Exception as error:  # Whatever went wrong, PyTorch can run the graph.
            self._survey = _reason(error)

    def __call__(self, boxed: list[Any]) -> Any:
        inputs = boxed.copy()
        boxed.clear()
        ours, theirs = lib.fc_get_num_threads(), torch.get_num_threads()
        if ours != theirs:
            lib.fc_set_num_threads(theirs)
        lib.fc_borrow_threads(_OPENMP)
        try:
            schedule = self._schedule_for(inputs)
            observe = observer.get()
            return observe(self, schedule, inputs) if observe else self.run(schedule, inputs)
        finally:
            lib.fc_borrow_threads(0)
            if ours != theirs:
                lib.fc_set_num_threads(ours)

    def run(self, schedule: Schedule | str, inputs: list[Any], timing: Any = None) -> Any:
        if isinstance(schedule, str):
            return self.module.forward(*inputs)
        try:
            return schedule.run(inputs, timing)
        except Unsuitable as stop:
            why, has_written = stop.args
        results = self.module.forward(*inputs)
        if has_written:
            raise RuntimeError(f"fuelcpu: {why}, after an input had been changed")
        return results

    def _schedule_for(self, inputs: list[Any]) -> Schedule | str:
        if isinstance(survey := self._survey, str):
            return survey
        tensors = [inputs[at] for at in survey.varying]
        if not _ORDINARY.issuperset(map(type, tensors)):
            return "an input is not an ordinary tensor"
        schedules = self._by_weights[[inputs[at] for at in survey.frozen]] if survey.frozen else self._schedules
        key = (*[inputs[at] for at in survey.numeric], *[(x.shape, x.stride(), x.dtype) for x in tensors])
        if (schedule := schedules.pop(key, None)) is None:
            try:
                schedule = Builder(survey, inputs).build()
            except Exception as error:
                schedule = _reason(error)
            if len(schedules) >= _MOST_SCHEDULES:
                schedules.pop(next(iter(schedules.copy())), None)
        schedules[key] = schedule
        return schedule
