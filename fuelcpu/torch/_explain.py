"""`explain`: what the backend makes of a model, and where the time goes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from fuelcpu._core import pages, terminal
from fuelcpu._core.runtime import isa
from fuelcpu._runtime import (
    FUSION_COLUMNS,
    KERNEL_COLUMNS,
    BoundProgram,
    Segment,
    Timing,
    fusion_rows,
    kernel_rows,
    kernel_table,
    profile_of,
    step_list,
)
from fuelcpu.torch._backend import backend
from fuelcpu.torch._graph import CompiledGraph, Found, observer
from fuelcpu.torch._options import parse

_Table = tuple[str, tuple[str, ...], list[Any], tuple[int, ...]]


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


@dataclass(frozen=True)
class Explanation:
    """Print it, or save it as a page."""

    __module__ = "fuelcpu.torch"

    name: str
    threads: int
    graphs: list[GraphReport]

    @property
    def steps(self) -> list[dict[str, Any]]:
        """Those of all the graphs."""
        return [step for graph in self.graphs for step in graph.steps]

    @property
    def left_to_pytorch(self) -> dict[tuple[str, str], int]:
        """How often PyTorch ran each op, by the op and the reason."""
        return dict(Counter((step["op"], step["why"]) for step in self.steps if "why" in step))

    def _summary(self) -> str:
        if not self.graphs:
            return "Dynamo captured no graph, so all of it ran in PyTorch."
        seconds, left = sum(step["seconds"] for step in self.steps), sum(self.left_to_pytorch.values())
        counts = f"{len(self.steps)} steps, {left or 'none'} of them left to PyTorch"
        return f"{terminal.duration(seconds)} in {counts}, on {self.threads} threads with {isa()}."

    def _tables(self) -> Iterator[_Table]:
        def took(steps: Any) -> str:
            return terminal.duration(sum(step["seconds"] for step in steps))

        graphs = [(at, x.role, len(x.steps), took(x.steps), x.graph_break) for at, x in enumerate(self.graphs, 1)]
        yield "Graphs", ("graph", "role", "steps", "time", "break"), graphs, (1, 4)
        left = [
            (op, count, took(step for step in self.steps if (step["op"], step.get("why")) == (op, why)), why)
            for (op, why), count in self.left_to_pytorch.items()
        ]
        yield "Left to PyTorch", ("op", "calls", "time", "because"), left, (0, 3)
        yield "Fusions", FUSION_COLUMNS, fusion_rows(self.steps), (0, 1)
        yield "Time by kernel", KERNEL_COLUMNS, [row for row, _ in kernel_rows(self.steps)], (0,)

    def __str__(self) -> str:
        tables = (f"{title}\n{terminal.columns(*table)}" for title, *table in self._tables() if table[1])  # type: ignore[arg-type]
        return "\n\n".join([f"{self.name}: {self._summary()}", *tables])

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a self-contained HTML page, which also lists every step."""
        body = [pages.tag("p", self._summary())]
        for title, columns, rows, text in self._tables():
            table = kernel_table(self.steps) if columns is KERNEL_COLUMNS else pages.table(columns, rows, text)
            body += pages.tag("h2", title), table if rows else pages.tag("p", "None.")
        body.append(step_list(self.steps))
        Path(path).write_text(pages.page(f"{self.name} on fuelcpu", *body), encoding="utf-8")


def _theirs(op: str, why: str, seconds: float) -> dict[str, Any]:
    return {"op": op, "call": f"{op} in PyTorch", "fused": [], "seconds": seconds, "flops": 0, "bytes": 0, "why": why}


def _steps(bound: BoundProgram, timing: Timing) -> Iterator[dict[str, Any]]:
    ours = profile_of(bound, timing.ours)
    for at, stage in enumerate(bound.program.stages):
        if isinstance(stage, Segment):
            yield from ours.steps[stage.steps]
        elif stage.why:
            yield _theirs(stage.name, stage.why, timing.external.get(at, 0))


def observed(call: Callable[[], Any]) -> tuple[Any, list[GraphReport]]:
    """The result of a function, and the graphs that it ran."""
    reports = []

    def observe(graph: CompiledGraph, found: Found, inputs: list[Any]) -> Any:
        if isinstance(found, str):
            start, results = perf_counter(), graph.run(found, inputs)
            steps = [_theirs("the whole graph", found, perf_counter() - start)]
        else:
            (plan, bound), timing = found, found[1].new_timing()
            # A first run pays for fresh memory. One that has effects cannot be repeated.
            if not plan.written and all(isinstance(stage, Segment) or not stage.why for stage in plan.program.stages):
                graph.run(found, inputs)
            results, steps = graph.run(found, inputs, timing), [*_steps(bound, timing)]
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
