"""What AOTAutograd calls in place of a graph."""

import ctypes
import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from fuelcpu._core.errors import FuelError
from fuelcpu._core.runtime import using_threads
from fuelcpu._runtime import BoundProgram, ProgramCache, Timing
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._frozen import ByWeights
from fuelcpu.torch._options import Options
from fuelcpu.torch._plan import Plan
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._translation import Unsuitable

_MOST_REFUSALS = 256
_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter])
_Made = TypeVar("_Made")
_dtype = attrgetter("dtype")

Found = tuple[Plan, BoundProgram] | str
"""A plan for a call, or the reason why there is none."""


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
"""If there is one, it gets the graph, what was `Found`, and the inputs. It runs them."""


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
        self.module, self.role, self.ending, self._precision = module, role, ending, options.precision
        self._boxed_call = True  # Dynamo's wrappers copy only an instance's attributes.
        self._survey = _unless_refused(partial(Survey, module, fixed, options.freeze))
        self._plans = ProgramCache[Plan]()
        self._by_weights: ByWeights | None = None
        """It takes the place of those plans, once some plan has used the values of frozen weights."""
        self._refusals: dict[Any, str] = {}

    def __call__(self, boxed: list[Any]) -> Any:
        inputs = boxed.copy()
        boxed.clear()
        with using_threads(torch.get_num_threads(), _OPENMP):
            found, observe = self._plan_for(inputs), observer.get()
            return observe(self, found, inputs) if observe else self.run(found, inputs)

    def run(self, found: Found, inputs: list[Any], timing: Timing | None = None) -> Any:
        if isinstance(found, str):
            return self.module.forward(*inputs)
        try:
            return found[0].run(found[1], inputs, timing)
        except Unsuitable as stop:
            why, after_write = str(stop), stop.after_write
        results = self.module.forward(*inputs)
        if after_write:
            raise RuntimeError(f"{why}, after an input had been changed")
        return results

    def _plan_for(self, inputs: list[Any]) -> Found:
        if isinstance(survey := self._survey, str):
            return survey
        tensors = [*map(inputs.__getitem__, survey.varying.values())]
        if not _ORDINARY.issuperset(map(type, tensors)):
            return "an input is not an ordinary tensor"
        key, sizes = (*survey.symbols.floats(inputs), *map(_dtype, tensors)), survey.symbols.sizes(inputs)
        by_weights = self._by_weights
        plans = by_weights[inputs] if by_weights else self._plans
        if found := plans.find(key, sizes, lambda plan, bound: plan.fits(bound, tensors)):
            return found
        if why := self._refusals.get((key, sizes)):
            return why
        if isinstance(plan := _unless_refused(partial(Plan, survey, inputs, self._precision)), str):
            self._refusals = dict([*self._refusals.items(), ((key, sizes), plan)][-_MOST_REFUSALS:])
            return plan
        if not plan.frozen <= (watched := by_weights.places if by_weights else frozenset()):
            self._by_weights = by_weights = ByWeights(watched | plan.frozen)
            plans = by_weights[inputs]
        return plans.add(key, plan, sizes)
