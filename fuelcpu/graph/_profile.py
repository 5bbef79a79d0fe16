"""Where a plan's time and memory go."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from fuelcpu import _text
from fuelcpu._errors import blaming
from fuelcpu._runtime import get_num_threads, isa
from fuelcpu._versioned import read_versioned
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph import _placement
from fuelcpu.graph._costs import cost_of
from fuelcpu.graph._ir import Step
from fuelcpu.graph._profile_page import KERNEL_COLUMNS, kernel_rows, profile_page

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Profile:
    """Print it for a table of time by kernel."""

    __module__ = "fuelcpu.graph"

    name: str
    isa: str
    threads: int
    arena_bytes: int
    peak_live_bytes: int
    steps: list[dict[str, Any]]
    """Each has `op`, `call`, `fused`, `seconds`, `flops` and `bytes`."""
    buffers: list[dict[str, Any]]
    """Each temporary has `name`, `offset`, `bytes`, `first_step` and `last_step`."""

    @property
    def seconds(self) -> float:
        """The total over the steps."""
        return float(sum(step["seconds"] for step in self.steps))

    def __str__(self) -> str:
        title = f"{self.name}: {_text.duration(self.seconds)} in {len(self.steps)} steps on {self.threads} threads"
        return f"{title}\n{_text.columns(KERNEL_COLUMNS, (row for row, _ in kernel_rows(self.steps)))}"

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
        with blaming("Profile.load"):
            return cls(**read_versioned(path, _FORMAT_VERSION, "Profile.save", "steps", "buffers"))


def _timed(step: Step, seconds: float, table: KernelTable) -> dict[str, Any]:
    cost = cost_of(table, step)
    moved = sum(view.span[1] for view in step._views())
    if step.op.startswith(("write_", "index_select", "rope")):
        # These touch only a part of their destination, source or tables.
        moved = 2 * (next(step._reads()) if step.op.startswith("write_") else step._results[0]).span[1]
    # With a run-time length, the shapes no longer say how much work there was.
    unknown = bool(step._positions) and step.op == "attention" or step.op == "paged_attention"  # noqa: RUF021
    work = {"flops": cost.flops if cost and not unknown else 0, "bytes": 0 if unknown else moved}
    return {"op": step.op, "call": repr(step), "fused": list(step.fused), "seconds": float(seconds), **work}


def profile_of(
    name: str, steps: Sequence[Step], seconds: Iterable[float], blocks: Sequence[_placement.Block], table: KernelTable
) -> Profile:
    buffers = [
        {"name": b.buffer.name, "offset": b.offset, "bytes": b.size, "first_step": b.first, "last_step": b.last}
        for b in blocks
    ]
    timed = [_timed(step, time, table) for step, time in zip(steps, seconds, strict=True)]
    return Profile(
        name, isa(), get_num_threads(), _placement.extent(blocks), _placement.peak_live_bytes(blocks), timed, buffers
    )
