"""What AOTAutograd calls in place of a graph."""

from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from fuelcpu._core.errors import FuelError, FuelValueError
from fuelcpu._runtime import BoundProgram, ExternalStep, ProgramCache, Timing
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._frozen import ByWeights
from fuelcpu.torch._observers import graph_observer
from fuelcpu.torch._options import Options
from fuelcpu.torch._plan import Plan
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._threads import on_pytorchs_threads
from fuelcpu.torch._translation import Unsuitable

_MOST_REFUSALS = 256
_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter])
_Made = TypeVar("_Made")
_dtype = attrgetter("dtype")

Found = tuple[Plan, BoundProgram] | str
"""A plan for a call, or the reason why there is none."""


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
        self._is_strict = options.strict
        self._survey = _unless_refused(partial(Survey, module, fixed, options.freeze))
        self._plans = ProgramCache[Plan]()
        self._by_weights: ByWeights | None = None
        """It takes the place of those plans, once some plan has used the values of frozen weights."""
        self._refusals: dict[Any, str] = {}

    def __call__(self, boxed: list[Any]) -> Any:
        inputs = boxed.copy()
        boxed.clear()
        with on_pytorchs_threads():
            if observe := graph_observer.get():
                return observe(self, partial(self._plan_for, inputs), inputs)
            return self.run(self._plan_for(inputs), inputs)

    def _refuse_if_strict(self, what: str) -> None:
        if self._is_strict:
            raise FuelValueError(f"fuelcpu: strict is set, and PyTorch would run {what}")

    def run(self, found: Found, inputs: list[Any], timing: Timing | None = None) -> Any:
        if isinstance(found, str):
            self._refuse_if_strict(f"the whole graph, because {found}")
            return self.module.forward(*inputs)
        if self._is_strict and (left := [x for x in found[0].program.stages if type(x) is ExternalStep and x.why]):
            self._refuse_if_strict("; ".join(dict.fromkeys(f"{step.name}, because {step.why}" for step in left)))
        try:
            return found[0].run(found[1], inputs, timing)
        except Unsuitable as stop:
            why, after_write = str(stop), stop.after_write
        results = self.module.forward(*inputs)
        if after_write:
            raise RuntimeError(f"{why}, after an input had been changed")
        self._refuse_if_strict(f"the whole graph, because {why}")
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
