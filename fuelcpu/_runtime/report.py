"""The report of a front end's `explain`: what a call ran, and where the time went."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Protocol

from fuelcpu._core import pages, terminal
from fuelcpu._core.runtime import isa
from fuelcpu._runtime.profile import profile_of
from fuelcpu._runtime.profile_page import (
    FUSION_COLUMNS,
    KERNEL_COLUMNS,
    fusion_rows,
    kernel_rows,
    kernel_table,
    step_list,
)
from fuelcpu._runtime.program import BoundProgram, Timing
from fuelcpu._runtime.steps import Segment

Table = tuple[str, tuple[str, ...], list[Any], tuple[int, ...]]
"""A title, the column names, the rows, and the indices of the columns that hold text."""


class GraphRun(Protocol):
    """What a report needs to know about one run of one graph."""

    @property
    def role(self) -> str: ...
    @property
    def graph_break(self) -> str: ...
    @property
    def steps(self) -> list[Mapping[str, Any]]: ...


@dataclass(frozen=True)
class Report:
    """The steps that a call ran, and their times. Print it for tables, or `save` it as an HTML page.

    Each front end has a subclass, whose `_HOST` names the framework that runs the steps that fuelcpu does not.
    """

    _HOST: ClassVar[str]

    name: str
    threads: int
    graphs: Sequence[GraphRun]

    @property
    def steps(self) -> list[Mapping[str, Any]]:
        """The steps of all the graphs, in order."""
        return [step for graph in self.graphs for step in graph.steps]

    def _left_to_host(self) -> dict[tuple[str, str], int]:
        return dict(Counter((step["op"], step["why"]) for step in self.steps if "why" in step))

    def _summary(self) -> str:
        seconds, left = sum(step["seconds"] for step in self.steps), sum(self._left_to_host().values())
        counts = f"{len(self.steps)} steps, {left or 'none'} of them left to {self._HOST}"
        return f"{terminal.duration(seconds)} in {counts}, on {self.threads} threads with {isa()}."

    def _tables(self) -> Iterator[Table]:
        def took(steps: Any) -> str:
            return terminal.duration(sum(step["seconds"] for step in steps))

        alike: dict[tuple[str, int, str], list[GraphRun]] = {}
        for graph in self.graphs:
            alike.setdefault((graph.role, len(graph.steps), graph.graph_break), []).append(graph)
        graphs = [
            (role, len(calls), steps, took(step for call in calls for step in call.steps), why)
            for (role, steps, why), calls in alike.items()
        ]
        yield "Graphs", ("role", "calls", "steps", "time", "break"), graphs, (0, 4)
        left = [
            (op, count, took(step for step in self.steps if (step["op"], step.get("why")) == (op, why)), why)
            for (op, why), count in self._left_to_host().items()
        ]
        yield f"Left to {self._HOST}", ("op", "calls", "time", "because"), left, (0, 3)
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


def host_step_entry(host: str, op: str, why: str, seconds: float) -> Mapping[str, Any]:
    """A report's entry for an op that the host framework ran."""
    return {"op": op, "call": f"{op} in {host}", "fused": [], "seconds": seconds, "flops": 0, "bytes": 0, "why": why}


def timed_steps(host: str, bound: BoundProgram, timing: Timing) -> Iterator[Mapping[str, Any]]:
    """Yields a report's entries for one timed run. External steps that are only views or allocations are left out."""
    ours = profile_of(bound, timing.ours)
    for at, stage in enumerate(bound.program.stages):
        if isinstance(stage, Segment):
            yield from ours.steps[stage.steps]
        elif stage.why:
            yield host_step_entry(host, stage.name, stage.why, timing.external.get(at, 0))
