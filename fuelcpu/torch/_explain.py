"""`explain`: what the backend makes of a model, and where the time goes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from fuelcpu._runtime import Report, Segment, Table, host_step_entry, timed_steps
from fuelcpu.torch._entry_points import CompiledForward, compile_isolated, entry_points
from fuelcpu.torch._graph import CompiledGraph, PlanOrReason
from fuelcpu.torch._observers import graph_observer, layer_observer
from fuelcpu.torch._options import parse
from fuelcpu.torch._packed_tensor import PackedTensor
from fuelcpu.torch._uncaptured import UncapturedOps


@dataclass(frozen=True)
class GraphReport:
    """The steps that ran in one call of one graph, with their times."""

    __module__ = "fuelcpu.torch"

    role: str
    """One of "inference", "forward" and "backward", or "layer" for a packed layer that ran outside any graph."""
    graph_break: str
    """The reason for the graph break that ended the graph, or "" if there was none."""
    steps: list[Mapping[str, Any]]
    """The steps in order. Each has `op`, `call`, `fused`, `seconds`, `flops`, `bytes`, and `why` if PyTorch ran it."""


@dataclass(frozen=True)
class Explanation(Report):
    """The report from `explain`: which graphs ran, what was fused or left to PyTorch, and where the time went.

    Print it, or `save` it as an HTML page.
    """

    __module__ = "fuelcpu.torch"
    _HOST = "PyTorch"

    not_captured: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    """How often each op ran outside all graphs, by the part of the model that called it and the reason."""

    @property
    def left_to_pytorch(self) -> dict[tuple[str, str], int]:
        """How often PyTorch ran each op of the graphs, by the op and the reason."""
        return self._left_to_host()

    def _summary(self) -> str:
        if not self.graphs:
            return "Dynamo captured no graph, so all of it ran in PyTorch."
        outside = sum(ops.total() for ops in self.not_captured.values())
        return super()._summary() + f" PyTorch ran {outside} more ops outside the graphs." * bool(outside)

    def _tables(self) -> Iterator[Table]:
        rows = [
            (part, ops.total(), ", ".join(op.removeprefix("aten.") for op, _ in ops.most_common(4)), why)
            for (part, why), ops in self.not_captured.items()
        ]
        yield "Not captured", ("part", "ops", "such as", "because"), rows, (0, 2, 3)
        yield from super()._tables()


def run_and_report(call: Callable[[], Any], outside: UncapturedOps | None = None) -> tuple[Any, list[GraphReport]]:
    """Calls a function, and returns its result with a report of each graph and packed layer that ran."""
    reports = []

    @_disable_current_modes()  # type: ignore[untyped-decorator]
    def observe_graph(graph: CompiledGraph, find: Callable[[], PlanOrReason], inputs: list[Any]) -> Any:
        if isinstance(found := find(), str):
            start, results = perf_counter(), graph.run(found, inputs)
            steps = [host_step_entry("PyTorch", "the whole graph", found, perf_counter() - start)]
        else:
            (plan, bound), timing = found, found[1].new_timing()
            # Warm up, since a first run pays for fresh memory. A run that may have side effects cannot be repeated.
            if not plan.written and all(isinstance(stage, Segment) or not stage.why for stage in plan.program.stages):
                graph.run(found, inputs)
            results, steps = graph.run(found, inputs, timing), [*timed_steps("PyTorch", bound, timing)]
        reports.append(GraphReport(graph.role, graph.graph_break, steps))
        return results

    def observe_layer(op: str, seconds: float) -> None:
        step = {"op": op, "call": op, "fused": [], "seconds": seconds, "flops": 0, "bytes": 0}
        reports.append(GraphReport("layer", "", [step]))
        if outside:
            outside.layers_run += 1

    tokens = graph_observer.set(observe_graph), layer_observer.set(observe_layer)
    try:
        return call(), reports
    finally:
        graph_observer.reset(tokens[0])
        layer_observer.reset(tokens[1])


def _is_already_compiled(model: Module) -> bool:
    """Whether the user has compiled or optimised any part of the model."""
    return any(isinstance(x, PackedTensor) for x in model.parameters()) or any(
        isinstance(part, OptimizedModule)
        or part._compiled_call_impl
        or type(vars(part).get("forward")) is CompiledForward
        for part in model.modules()
    )


@contextmanager
def _temporarily_compiled(model: Module, options: Mapping[str, Any]) -> Iterator[None]:
    parts = [*entry_points(model)]
    try:
        for part in parts:
            CompiledForward.install(part, options)
        yield
    finally:
        for part in parts:
            CompiledForward.remove(part)


def explain(
    model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Calls a model, one of its methods or a function once through the backend, and reports what ran.

    A model that has been compiled or optimised is called as it is. Anything else is compiled just for this call.
    """
    parse(options)
    owner = model if isinstance(model, Module) else getattr(model, "__self__", None)
    owner, outside = owner if isinstance(owner, Module) else None, UncapturedOps()

    def run(function: Callable[..., Any]) -> list[GraphReport]:
        with outside:
            return run_and_report(partial(function, *args, **kwargs), outside)[1]

    if owner is not None and _is_already_compiled(owner):
        graphs = run(model)
    elif owner is not None and owner is not model and getattr(model, "__name__", "") != "forward":
        with _temporarily_compiled(owner, options or {}):  # A method such as `generate` calls the model many times.
            graphs = run(model)
    else:
        graphs = run(compile_isolated(model, options or {}))
    parts = outside.parts(owner, [graph.graph_break for graph in graphs if graph.graph_break])
    return Explanation(getattr(model, "__name__", type(model).__name__), torch.get_num_threads(), graphs, parts)
