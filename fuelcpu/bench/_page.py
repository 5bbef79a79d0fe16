"""Renders a report as one HTML page, with a roofline plot and bars that compare each case with the peers."""

import math
from collections.abc import Iterator
from typing import Any

from fuelcpu._core.pages import Markup, bar, colour, page, svg, table, tag
from fuelcpu.bench._report import COLUMNS, Report, Result, cells, heading, speed_up, title

_WIDTH, _HEIGHT, _MARGIN = 960, 440, 56


def _roofline(report: Report) -> Iterator[Markup]:
    peaks, reading = report["limits"]["arithmetic"], report["limits"]["bandwidth"]
    points = [(x["flops"] / x["bytes"], x["flops"] / x["seconds"] / 1e9, x) for x in report["results"] if x["flops"]]
    highest = max(peaks.values())
    spans = [
        (math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))))
        for values in ([0.1, 100, *(p[0] for p in points)], [1, 2 * highest, *(p[1] for p in points)])
    ]

    def across(intensity: float) -> float:
        return _MARGIN + (math.log10(intensity) - spans[0][0]) / (spans[0][1] - spans[0][0]) * (_WIDTH - 2 * _MARGIN)

    def up(rate: float) -> float:
        return 24 + (spans[1][1] - math.log10(rate)) / (spans[1][1] - spans[1][0]) * (_HEIGHT - 24 - _MARGIN)

    def line(start: tuple[float, float], end: tuple[float, float], **style: Any) -> Markup:
        return tag("line", x1=across(start[0]), y1=up(start[1]), x2=across(end[0]), y2=up(end[1]), **style)

    (left, right), (bottom, top) = ([10.0**power for power in span] for span in spans)
    for at in (10.0**power for power in range(spans[0][0], spans[0][1] + 1)):
        yield line((at, bottom), (at, top), class_="axis")
        yield tag("text", f"{at:g}", x=across(at), y=up(bottom) + 18, text_anchor="middle")
    for at in (10.0**power for power in range(spans[1][0], spans[1][1] + 1)):
        yield line((left, at), (right, at), class_="axis")
        yield tag("text", f"{at:g}", x=_MARGIN - 6, y=up(at) + 4, text_anchor="end")
    yield tag("text", "FLOP per byte", x=_WIDTH // 2, y=_HEIGHT - 14, text_anchor="middle")
    yield tag("text", "GFLOP/s", x=0, y=12)
    fastest = max(rate for _, rate in reading)
    for name, rate in ("cache", fastest), ("memory", reading[-1][1]):
        first = max(left, bottom / rate)
        yield line((first, first * rate), (highest / rate, highest), stroke="currentColor")
        yield tag("text", name, x=across(highest / rate), y=up(highest) - 6, text_anchor="middle")
    for name, peak in peaks.items():
        yield line((max(peak / fastest, left), peak), (right, peak), stroke="currentColor")
        yield tag("text", name, x=across(right) + 6, y=up(peak) + 4)
    for intensity, rate, result in points:
        label = tag("title", f"{title(result)} {result['dtype']}: {rate:.1f} GFLOP/s")
        yield tag("circle", label, cx=across(intensity), cy=up(rate), r=5, fill=colour(0), fill_opacity="0.7")


def _bars(result: Result, peers: list[str]) -> Markup:
    """Draws a bar for each library's speed on one case, relative to ours. Longer is faster."""
    speeds = {"fuelcpu": 1.0} | {name: 1 / ratio for name in peers if (ratio := speed_up(result, name))}
    rows = (
        tag(
            "div",
            bar(0.4 * speed / max(speeds.values()), colour(["fuelcpu", *peers].index(name))),
            f" {name} {speed:.2f}",
        )
        for name, speed in speeds.items()
    )
    return tag("div", *rows, style="font-size:.8em;white-space:nowrap")


def report_page(report: Report) -> str:
    rows = ([*cells(result), _bars(result, [*report["peers"]])] for result in report["results"])
    return page(
        "fuelcpu-bench",
        *(tag("p", line) for line in heading(report)),
        tag("h2", "Roofline"),
        tag("p", "Each dot is a product, a convolution, an attention or a scan. Point at one for its name."),
        svg(_WIDTH, _HEIGHT, "roofline", _roofline(report)),
        tag("h2", "Cases"),
        table([*COLUMNS, "relative speed"], rows, text=(0, 1, 2, len(COLUMNS))),
    )
