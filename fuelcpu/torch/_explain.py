"""`explain`: what the backend makes of a model, and where the time goes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from fuelcpu._runtime import Report, Segment, hosts_step, timed_steps
from fuelcpu.torch._backend import backend
from fuelcpu.torch._graph import CompiledGraph, Found, observer
from fuelcpu.torch._options import parse


@dataclass(frozen=True)
class GraphReport:
    """One call of one graph."""

    __module__ = "fuelcpu.torch"

    role: str
    """ "inference", "forward" or "backward"."""
    graph_break: str
    """Why Dynamo ended it early, if it did."""
    steps: list[dict[str, Any]]
    """In order. Each has `op`, `call`, `fused`, `seconds`, `flops`, `bytes`, and `why` if PyTorch ran it."""


class Explanation(Report):
    """Print it, or save it as a page."""

    __module__ = "fuelcpu.torch"
    _HOST = "PyTorch"

    @property
    def left_to_pytorch(self) -> dict[tuple[str, str], int]:
        """How often PyTorch ran each op, by the op and the reason."""
        return self._left_to_host()

    def _summary(self) -> str:
        return super()._summary() if self.graphs else "Dynamo captured no graph, so all of it ran in PyTorch."


def observed(call: Callable[[], Any]) -> tuple[Any, list[GraphReport]]:
    """The result of a function, and the graphs that it ran."""
    reports = []

    def observe(graph: CompiledGraph, found: Found, inputs: list[Any]) -> Any:
        if isinstance(found, str):
            start, results = perf_counter(), graph.run(found, inputs)
            steps = [hosts_step("PyTorch", "the whole graph", found, perf_counter() - start)]
        else:
            (plan, bound), timing = found, found[1].new_timing()
            # A first run pays for fresh memory. One that has effects cannot be repeated.
            if not plan.written and all(isinstance(stage, Segment) or not stage.why for stage in plan.program.stages):
                graph.run(found, inputs)
            results, steps = graph.run(found, inputs, timing), [*timed_steps("PyTorch", bound, timing)]
        reports.append(GraphReport(graph.role, graph.ending, steps))
        return results

    token = observer.set(observe)
    try:
        return call(), reports
    finally:
        observer.reset(token)


def explain(
    model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Calls a model or a function once through the backend, and reports what ran."""
    parse(options)
    compiled = torch.compile(model, backend=backend, options=options and dict(options))
    _, graphs = observed(lambda: compiled(*args, **kwargs))
    return Explanation(getattr(model, "__name__", type(model).__name__), torch.get_num_threads(), graphs)
