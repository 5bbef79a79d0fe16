"""A check's outcome, as text, JSON or a page."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from fuelcpu._core import pages, scalars, terminal
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.versioned import read_versioned
from fuelcpu.check._cases import save_case

VERDICTS = ("pass", "inconclusive", "fail")  # from best to worst

_FORMAT_VERSION = 1
_MAP_SIDE = 64
_WORST_COLUMNS = ("index", "got", "expected", "allowance", "ratio")
_SHADES = (
    (0.1, "#deebf7", "up to 0.1"),
    (1, "#6baed6", "up to 1"),
    (10, "#fdae6b", "up to 10"),
    (math.inf, "#cb181d", "more"),
)


class WorstElement(TypedDict):
    index: list[int]
    got: float
    expected: float
    allowance: float
    ratio: float


def error_map(ratios: Array) -> list[list[float]]:
    """Shrinks the ratios to a grid, with the largest one in each cell.

    The last axis runs across, and the others down.
    """
    grid = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1) if ratios.size else np.zeros((0, 0))
    for axis in (1, 0) if grid.size else ():
        cells = min(grid.shape[axis], _MAP_SIDE)
        grid = np.maximum.reduceat(grid, np.arange(cells) * grid.shape[axis] // cells, axis)
    return [[float(f"{x:.3g}") for x in row] for row in grid]


def _for_json(value: Any) -> Any:
    """Replaces each NaN and infinity with a string, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(repr=False)
class Report:
    """The outcome of a check. A report is true if its verdict is "pass", and prints as a summary.

    An element's ratio is its error, less half an ulp for the final rounding, divided by its allowance. So a ratio over
    1 is more than rounding explains.

    - verdict: One of "pass", "fail" and "inconclusive", which means that these inputs cannot tell right from wrong.
    - output: The index of the result that the report is about, if there are several.
    - findings: Each test that was made and its outcome, in words.
    - cause: A known fault that reproduces the device's wrong values, if one was found.
    - clusters: Where the failing elements gather, such as in the last rows or in one head.
    - advice: What to try next, or a looser profile under which the result passes.
    - worst: Up to five elements with the largest ratios, unless the result passed.
    - error_map: A grid over the result, with the largest ratio in each cell.
    - source: Where the call came from: the PyTorch op in an audit, or the trial of `explore`.
    - inputs: From `explore`: the inputs of the trial. Its keyword arguments are in `options`.
    """

    op: str
    verdict: str
    profile: str
    shape: list[int]
    dtype: str
    output: int = 0
    findings: list[str] = field(default_factory=list)
    cause: str | None = None
    clusters: list[str] = field(default_factory=list)
    advice: str | None = None
    max_ratio: float = math.inf
    rms_ratio: float = math.inf
    worst: list[WorstElement] = field(default_factory=list)
    error_map: list[list[float]] = field(default_factory=list)
    source: str | None = None
    inputs: tuple[Any, ...] = field(default=(), compare=False)
    options: dict[str, Any] = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def _title(self) -> str:
        result = f"{f'result {self.output}, ' * bool(self.output)}{self.dtype}{self.shape}"
        return f"{self.op}: {self.verdict} ({result}, profile {self.profile})"

    def _lines(self) -> Iterator[str]:
        labelled = {
            "from": self.source,
            "likely cause": self.cause,
            "where": "; ".join(self.clusters),
            "advice": self.advice,
        }
        yield from (f"{label}: {text}" for label, text in labelled.items() if text)
        yield from self.findings

    def _worst_rows(self) -> list[list[Any]]:
        return [
            [w["index"], f"{w['got']:.9g}", f"{w['expected']:.9g}", f"{w['allowance']:.2g}", f"{w['ratio']:.3g}"]
            for w in self.worst
        ]

    def __str__(self) -> str:
        table = terminal.columns(_WORST_COLUMNS, self._worst_rows()).splitlines() if self.worst else []
        return "\n  ".join([self._title(), *self._lines(), *table])

    __repr__ = __str__

    def to_json(self) -> str:
        """Returns the report as JSON, in the format that `load` reads."""
        data = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        return json.dumps({"format_version": _FORMAT_VERSION, **_for_json(data)})

    def to_html(self) -> str:
        """Returns the report as a self-contained HTML page, with a map of the errors."""
        tag, grid = pages.tag, self.error_map
        width, height = 960 / max([1, *map(len, grid)]), min(400 / max(len(grid), 1), 40.0)
        cells = [
            tag("rect", tag("title", ratio), x=x * width, y=y * height, width=width + 0.5, height=height + 0.5,
                fill=next((shade for limit, shade, _ in _SHADES if ratio <= limit), _SHADES[-1][1]))
            for y, row in enumerate(grid)
            for x, ratio in enumerate(row)
        ]  # fmt: skip
        legend = [part for _, shade, label in _SHADES for part in (" ", pages.bar(0.08, shade), f" {label}")]
        return pages.page(
            self._title(),
            tag("ul", *(tag("li", line) for line in self._lines())),
            tag("h2", "Error map"),
            tag(
                "p",
                "The last axis runs across, and the others down. Each cell's worst error, over its allowance:",
                *legend,
            ),
            pages.svg(960, round(height * len(grid)), "error map", cells),
            *([tag("h2", "Worst elements"), pages.table(_WORST_COLUMNS, self._worst_rows())] if self.worst else []),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the report as .json or .html, by the path's suffix.

        With .npz, writes the case that `explore` found.
        """
        with error_prefix("Report.save"):
            ending = scalars.one_of("the name's ending", Path(path).suffix.lower(), (".json", ".html", ".htm", ".npz"))
            if ending != ".npz":
                Path(path).write_text(self.to_json() if ending == ".json" else self.to_html(), encoding="utf-8")
            elif not self.inputs:
                raise FuelValueError("the report holds no inputs, expected one from explore")
            else:
                save_case(Path(path), self.op, self.inputs, self.options)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Report":
        """Reads the JSON that `save` wrote."""
        with error_prefix(f"Report.load: {path}"):
            report = read_versioned(path, _FORMAT_VERSION, "Report.save", cls)
            scalars.one_of("verdict", report.verdict, VERDICTS)
            return report
