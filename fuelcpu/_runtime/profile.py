"""Where a plan's time and memory go."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import TypedDict

from fuelcpu._core import scalars, terminal
from fuelcpu._core.errors import error_prefix
from fuelcpu._core.layout import Layout
from fuelcpu._core.runtime import get_num_threads, isa
from fuelcpu._core.versioned import read_versioned
from fuelcpu._runtime.profile_page import KERNEL_COLUMNS, kernel_rows, profile_page
from fuelcpu._runtime.program import BoundProgram
from fuelcpu._runtime.steps import Step
from fuelcpu.ops._formulas import FORMULAS

_FORMAT_VERSION = 1


class TimedStep(TypedDict):
    op: str
    call: str
    fused: list[str]
    seconds: float
    flops: int
    bytes: int


class PlacedBuffer(TypedDict):
    name: str
    offset: int
    bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Profile:
    """The time of each step of a plan, and the layout of its arena. `Plan.profile` returns one.

    Print it for a table of time by kernel, or `save` it as HTML or JSON. Each of the `steps` is a dict with `op`,
    `call`, `fused`, `seconds`, `flops` and `bytes`. Each of the `buffers` is a dict with `name`, `offset`, `bytes`,
    `first_step` and `last_step`.
    """

    __module__ = "fuelcpu.graph"

    name: str
    isa: str
    threads: int
    arena_bytes: int
    peak_live_bytes: int
    steps: list[TimedStep]
    buffers: list[PlacedBuffer]

    @property
    def seconds(self) -> float:
        """The total time of all the steps."""
        return float(sum(step["seconds"] for step in self.steps))

    def __str__(self) -> str:
        title = f"{self.name}: {terminal.duration(self.seconds)} in {len(self.steps)} steps on {self.threads} threads"
        return f"{title}\n{terminal.columns(KERNEL_COLUMNS, (row for row, _ in kernel_rows(self.steps)))}"

    def save(self, path: str | PathLike[str]) -> None:
        """Writes JSON if the name ends in .json, and otherwise a self-contained HTML page."""
        is_json = Path(path).suffix.lower() == ".json"
        text = (
            json.dumps({"format_version": _FORMAT_VERSION, **asdict(self)}, indent=1) if is_json else profile_page(self)
        )
        Path(path).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Profile":
        """Reads the JSON that `save` wrote."""
        with error_prefix(f"Profile.load: {path}"):
            profile = read_versioned(path, _FORMAT_VERSION, "Profile.save", cls)
            for at, buffer in enumerate(profile.buffers):
                scalars.integer(f"buffers[{at}].first_step", buffer["first_step"], 0, len(profile.steps) - 1)
            return profile


def _flops(step: Step) -> int:
    call, shapes = step._call, [form.shape for _, form in (*step._operands, *step._results)]
    if not call.routine:
        return call.entry.cost([*map(Layout, shapes)], step._fields).flops if call.entry else 0
    formulas = [link["call"]["formula"] for link in step._fields.get("links", [step._fields]) if "call" in link]
    each = sum(FORMULAS[name.removeprefix("formula_")].flops for name in formulas)
    return int(each * step._results[0][1].size if formulas else call.routine.count_flops(step._fields, shapes))


def _timed(step: Step, seconds: float) -> TimedStep:
    """A step's entry in a profile, with estimates of its arithmetic and of the bytes that it moves."""
    routine, flops = step._call.routine, _flops(step)
    moved = sum(form.nbytes for _, form in (*step._operands, *step._results))
    if routine and (routine.writes == "dest" or routine.reads.endswith(("indices", "positions?"))):
        # These touch only a part of their destination, source or tables.
        moved = 2 * (step._operands if routine.writes == "dest" else step._results)[0][1].nbytes
    if routine and (experts := step._fields.get("experts")):
        unchosen = max(experts - step._fields["tokens"] * step._fields["slots"], 0)
        moved -= step._operands[1][1].nbytes * unchosen // experts
    # With a run-time length, the shapes no longer say how much work there was.
    moved = 0 if routine and callable(routine.flops) and not flops else moved
    return TimedStep(op=step.op, call=repr(step), fused=[*step.fused], seconds=float(seconds), flops=flops, bytes=moved)


def profile_of(bound: BoundProgram, seconds: Iterable[float]) -> Profile:
    """Builds a profile from the measured seconds of each step."""
    buffers = [
        PlacedBuffer(name=f"t{at}", offset=offset, bytes=size, first_step=first, last_step=last)
        for at, (first, last, size, offset) in enumerate(bound.placement.blocks.tolist())
    ]
    timed = [_timed(step, time) for step, time in zip(bound.steps, seconds, strict=True)]
    memory = bound.placement.arena_bytes, bound.placement.peak_live_bytes
    return Profile(bound.program.name, isa(), get_num_threads(), *memory, timed, buffers)
