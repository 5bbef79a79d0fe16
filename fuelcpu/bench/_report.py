"""Formats a run's results as text, and compares them with an earlier run's.

A report is the dict that `--json` prints.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from fuelcpu._core import terminal
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.versioned import read_versioned

FORMAT_VERSION = 1
COLUMNS = ("case", "dtype", "sizes", "time", "rate", "of limit", "error")
_WIDTHS = (-26, -6, -17, 9, 13, 11, 6)
_LEAST_CHANGE = 0.05

Report = dict[str, Any]
Result = dict[str, Any]


class _EarlierResult(TypedDict):
    op: str
    variant: NotRequired[str]
    dtype: str
    shapes: list[list[int]]
    seconds: float
    spread: NotRequired[float]


class _Peaks(TypedDict):
    f32: float


class _Limits(TypedDict):
    arithmetic: _Peaks


class EarlierReport(TypedDict):
    """What a comparison reads of a stored report."""

    results: list[_EarlierResult]
    limits: NotRequired[_Limits]
    cpu: NotRequired[Any]
    isa: NotRequired[Any]
    threads: NotRequired[Any]


def title(result: Mapping[str, Any]) -> str:
    return f"{result['op']} {result.get('variant', '')}".strip()


def speed_up(result: Result, peer: str) -> float | None:
    return float(result["peers"][peer]["seconds"] / result["seconds"]) if peer in result["peers"] else None


def heading(report: Report) -> list[str]:
    limits = report["limits"]
    peers = "".join(f", {name} {version}" for name, version in report["peers"].items())
    return [
        f"fuelcpu {report['fuelcpu']}{peers}, on {report['cpu']}, {report['isa']}, {report['threads']} threads",
        "peak GFLOP/s: " + ", ".join(f"{rate:.0f} in {name}" for name, rate in limits["arithmetic"].items()),
        "reading GB/s: " + ", ".join(f"{rate:.0f} from {terminal.size(size)}" for size, rate in limits["bandwidth"]),
    ]


def cells(result: Result) -> list[str]:
    return [
        title(result),
        result["dtype"],
        "x".join(map(str, result["sizes"].values())),
        terminal.duration(result["seconds"]),
        f"{result['rate']:.1f} {result['rate_unit']}",
        f"{result['share_of_limit']:.0%} {result['limit']}",
        f"{result['error']:.0e}" + " WRONG" * (not result["correct"]),
    ]


def line(own: Sequence[str], others: Iterable[str]) -> str:
    """Lays out one row of the table.

    The widths are fixed, so that each row can be printed as soon as it is measured.
    """
    padded = (cell.ljust(-width) if width < 0 else cell.rjust(width) for cell, width in zip(own, _WIDTHS, strict=True))
    return "  ".join([*padded, *(cell.rjust(8) for cell in others)]).rstrip()


def _key(result: Mapping[str, Any]) -> str:
    return json.dumps([title(result), result["dtype"], result["shapes"]])


def load(path: Path) -> EarlierReport:
    with error_prefix(str(path)):
        report = read_versioned(path, FORMAT_VERSION, "fuelcpu-bench --json", EarlierReport)
        divisors = {f"results[{at}].seconds": x["seconds"] for at, x in enumerate(report["results"])}
        if "limits" in report:
            divisors["limits.arithmetic.f32"] = report["limits"]["arithmetic"]["f32"]
        for name, value in divisors.items():
            if not 1e-100 < value < 1e100:
                raise FuelValueError(f"{name} is {value}, expected a positive finite number")
        return report


def change(result: Result, old: EarlierReport, new: Report) -> dict[str, Any] | None:
    """Returns a result's speed-up since the `old` report and a verdict, or None if that report lacks the case.

    A change is noise unless it exceeds the spread of both runs, and the drift of the machine's own peak between them.
    """
    if not (before := next((x for x in old["results"] if _key(x) == _key(result)), None)):
        return None
    drift = 1.0
    if "limits" in old and all(old.get(name) == new[name] for name in ("cpu", "isa", "threads")):
        drift = old["limits"]["arithmetic"]["f32"] / new["limits"]["arithmetic"]["f32"]
    noise = (1 + max(before.get("spread", 0) + result["spread"], _LEAST_CHANGE)) * max(drift, 1 / drift)
    ratio = before["seconds"] / result["seconds"]
    return {"speed_up": ratio, "verdict": "faster" if ratio > noise else "slower" if ratio < 1 / noise else "noise"}
