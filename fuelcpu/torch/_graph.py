"""What AOTAutograd calls in place of a graph."""

import ctypes
import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from fuelcpu._core.errors import FuelError
from fuelcpu._core.runtime import using_threads
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._building import Builder
from fuelcpu.torch._frozen import ByWeights
from fuelcpu.torch._options import Options
from fuelcpu.torch._schedule import Schedule, Unsuitable
from fuelcpu.torch._survey import Survey

_MOST_SCHEDULES = 256
_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter])
_Made = TypeVar("_Made")


def _find_openmp() -> int:
    """The address of the `GOMP_parallel` that PyTorch calls, or 0. GNU's, LLVM's and Intel's runtimes all export it.

    On Linux a preloaded runtime comes before the one that PyTorch was linked with. Windows finds none.
    """
    for library in [None] * (sys.platform == "linux") + [torch._C.__file__]:
        if entry := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(entry, ctypes.c_void_p).value or 0
    return 0


_OPENMP = _find_openmp()

observer: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)
"""If there is one, it gets the graph, its schedule or the reason why there is none, and the inputs. It runs them."""


def _unless_refused(make: Callable[[], _Made]) -> _Made | str:
    """Gives the reason for a deliberate refusal, which is remembered. Any other error may pass, so it is raised."""
    try:
        return make()
    except MemoryError:
        raise
    except (Unsupported, FuelError) as refusal:
        return str(refusal)


class CompiledGraph:
    def __init__(self, module: GraphModule, fixed: Collection[int], options: Options, role: str, ending: str) -> None:
        self.module, self.role, self.ending = module, role, ending
        self._boxed_call = True  # Dynamo's wrappers copy only an instance's attributes.
        self._schedules: dict[Any, Schedule | str] = {}
        self._by_weights = ByWeights()
        self._survey = _unless_refused(partial(Survey, module, fixed, options))

    def __call__(self, boxed: list[Any]) -> Any:
        inputs = boxed.copy()
        boxed.clear()
        with using_threads(torch.get_num_threads(), _OPENMP):
            schedule = self._schedule_for(inputs)
            observe = observer.get()
            return observe(self, schedule, inputs) if observe else self.run(schedule, inputs)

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
            schedule = _unless_refused(lambda: Builder(survey, inputs).build())
            if len(schedules) >= _MOST_SCHEDULES:
                schedules.pop(next(iter(schedules.copy())), None)
        schedules[key] = schedule
        return schedule
