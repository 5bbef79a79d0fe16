"""The callable that AOTAutograd runs in place of an ATen graph."""

from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from fuelcpu._core.errors import FuelError, FuelValueError
from fuelcpu._runtime import BoundProgram, ExternalStep, ProgramCache, Timing
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._frozen import CachesByWeights
from fuelcpu.torch._observers import graph_observer
from fuelcpu.torch._options import Options
from fuelcpu.torch._plan import TorchPlan
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._threads import on_pytorchs_threads
from fuelcpu.torch._translation import FallBackToPyTorch

_MOST_REFUSALS = 256
_PLAIN_TENSOR_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])
_Made = TypeVar("_Made")
_dtype = attrgetter("dtype")

PlanOrReason = tuple[TorchPlan, BoundProgram] | str
"""A plan with its program bound to a call's sizes, or the reason why the call has no plan."""


def _result_or_refusal(make: Callable[[], _Made]) -> _Made | str:
    """Returns the result of `make()`, or the message of a deliberate refusal, which callers remember.

    Any other error may be temporary, so it is raised.
    """
    try:
        return make()
    except MemoryError:
        raise
    except (Unsupported, FuelError) as refusal:
        return str(refusal)


class CompiledGraph:
    """Runs one ATen graph: finds or compiles a plan whose guards the inputs pass, or else falls back to PyTorch."""

    def __init__(
        self, module: GraphModule, fixed: Collection[int], options: Options, role: str, graph_break: str
    ) -> None:
        self.module, self.role, self.graph_break, self._precision = module, role, graph_break, options.precision
        self._is_strict = options.strict
        self._survey = _result_or_refusal(partial(Survey, module, fixed, options.freeze))
        self._plans = ProgramCache[TorchPlan]()
        self._by_weights: CachesByWeights | None = None
        """Replaces `_plans` as the cache, once some plan has used the values of frozen weights."""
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

    def run(self, found: PlanOrReason, inputs: list[Any], timing: Timing | None = None) -> Any:
        if isinstance(found, str):
            self._refuse_if_strict(f"the whole graph, because {found}")
            return self.module.forward(*inputs)
        if self._is_strict and (left := [x for x in found[0].program.stages if type(x) is ExternalStep and x.why]):
            self._refuse_if_strict("; ".join(dict.fromkeys(f"{step.name}, because {step.why}" for step in left)))
        try:
            return found[0].run(found[1], inputs, timing)
        except FallBackToPyTorch as stop:
            why, after_write = str(stop), stop.after_write
        results = self.module.forward(*inputs)
        if after_write:
            raise RuntimeError(f"{why}, after an input had been changed")
        self._refuse_if_strict(f"the whole graph, because {why}")
        return results

    def _plan_for(self, inputs: list[Any]) -> PlanOrReason:
        if isinstance(survey := self._survey, str):
            return survey
        tensors = [*map(inputs.__getitem__, survey.varying.values())]
        if not _PLAIN_TENSOR_TYPES.issuperset(map(type, tensors)):
            return "an input is not an ordinary tensor"
        key, sizes = (*survey.symbols.floats(inputs), *map(_dtype, tensors)), survey.symbols.sizes(inputs)
        by_weights = self._by_weights
        plans = by_weights[inputs] if by_weights else self._plans
        if found := plans.find(key, sizes, lambda plan, bound: plan.fits(bound, tensors)):
            return found
        if why := self._refusals.get((key, sizes)):
            return why
        if isinstance(plan := _result_or_refusal(partial(TorchPlan, survey, inputs, self._precision)), str):
            self._refusals = dict([*self._refusals.items(), ((key, sizes), plan)][-_MOST_REFUSALS:])
            return plan
        if not plan.frozen <= (watched := by_weights.places if by_weights else frozenset()):
            self._by_weights = by_weights = CachesByWeights(watched | plan.frozen)
            plans = by_weights[inputs]
        return plans.add(key, plan, sizes)
