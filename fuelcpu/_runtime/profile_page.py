"""Renders a profile as rows of tables and as an HTML page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fuelcpu._core.pages import Markup, bar, colour, page, svg, table, tag
from fuelcpu._core.terminal import duration, size

KERNEL_COLUMNS = ("kernel", "calls", "time", "share", "GFLOP/s", "GB/s")
FUSION_COLUMNS = ("ops", "became", "times")

_LEFT, _WIDTH, _LANE, _ARENA_HEIGHT = 150, 1000, 22, 220


def _rates(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    """The cells for GFLOP/s and GB/s over some steps."""
    nanoseconds = max(sum(step["seconds"] for step in steps) * 1e9, 1)
    totals = (sum(step[work] for step in steps) for work in ("flops", "bytes"))
    return [f"{total / nanoseconds:.1f}" if total else "" for total in totals]


def kernel_rows(steps: Sequence[Mapping[str, Any]]) -> Iterator[tuple[list[Any], float]]:
    """Yields a table row for each kernel, slowest first, with the kernel's share of the total time."""
    times: Counter[str] = Counter()
    for step in steps:
        times[step["op"]] += step["seconds"]
    for op, seconds in times.most_common():
        calls, share = [step for step in steps if step["op"] == op], seconds / (times.total() or 1)
        yield [op, len(calls), duration(seconds), f"{share:.1%}", *_rates(calls)], share


def fusion_rows(steps: Sequence[Mapping[str, Any]]) -> list[tuple[str, str, int]]:
    fusions = Counter((" + ".join(step["fused"]), step["op"]) for step in steps if step["fused"])
    return [(*pair, count) for pair, count in fusions.items()]


def kernel_table(steps: Sequence[Mapping[str, Any]]) -> Markup:
    rows = [[*row, bar(share, colour(at))] for at, (row, share) in enumerate(kernel_rows(steps))]
    return table([*KERNEL_COLUMNS, ""], rows, (0, len(KERNEL_COLUMNS)))


def step_list(steps: Sequence[Mapping[str, Any]]) -> Markup:
    rows = [(at, step["call"], duration(step["seconds"]), *_rates([step])) for at, step in enumerate(steps)]
    return tag("details", tag("summary", "Every step"), table(["", "call", "time", *KERNEL_COLUMNS[-2:]], rows, (1,)))


def _ticks(labels: Sequence[str], bottom: int) -> Iterator[Markup]:
    for at, label in enumerate(labels):
        x = _LEFT + (_WIDTH - _LEFT) * at / (len(labels) - 1)
        yield tag("line", x1=x, x2=x, y1=0, y2=bottom + 4, class_="axis")
        yield tag("text", label, x=x, y=bottom + 18, text_anchor="end" if at == len(labels) - 1 else "middle")


def _timeline(profile: Any, lanes: dict[str, int]) -> Iterator[Markup]:
    yield from _ticks([duration(profile.seconds * at / 4) for at in range(5)], _LANE * len(lanes))
    for op, lane in lanes.items():
        yield tag("text", op[:22], x=_LEFT - 8, y=_LANE * lane + 15, text_anchor="end")
    x = float(_LEFT)
    for at, step in enumerate(profile.steps):
        width, lane = step["seconds"] / (profile.seconds or 1) * (_WIDTH - _LEFT), lanes[step["op"]]
        hint = tag("title", f"step {at}, {duration(step['seconds'])}: {step['call']}")
        yield tag(
            "rect", hint, x=x, y=_LANE * lane + 2, width=max(width - 0.5, 0.6), height=_LANE - 4, fill=colour(lane)
        )
        x += width


def _arena(profile: Any, lanes: dict[str, int]) -> Iterator[Markup]:
    count = len(profile.steps)
    across, up = (_WIDTH - _LEFT) / count, _ARENA_HEIGHT / profile.arena_bytes
    yield from _ticks(["first step", f"step {count - 1}"], _ARENA_HEIGHT)
    yield tag("text", size(profile.arena_bytes), x=_LEFT - 8, y=12, text_anchor="end")
    yield tag("text", "0", x=_LEFT - 8, y=_ARENA_HEIGHT, text_anchor="end")
    for b in profile.buffers:
        first, last, op = b["first_step"], b["last_step"], profile.steps[b["first_step"]]["op"]
        yield tag(
            "rect", tag("title", f"{b['name']}, {size(b['bytes'])}, from {op}: steps {first} to {last}"),
            x=_LEFT + first * across, y=_ARENA_HEIGHT - (b["offset"] + b["bytes"]) * up, fill=colour(lanes[op]),
            width=max((last - first + 1) * across - 1, 0.6), height=max(b["bytes"] * up - 1, 0.6),
        )  # fmt: skip


def profile_page(profile: Any) -> str:
    steps, fusions = profile.steps, fusion_rows(profile.steps)
    lanes = {row[0]: lane for lane, (row, _) in enumerate(kernel_rows(steps))}
    occupancy = svg(_WIDTH, _ARENA_HEIGHT + 24, "arena", _arena(profile, lanes)) if profile.arena_bytes else ""
    return page(
        f"Profile of {profile.name}",
        tag(
            "p", f"{duration(profile.seconds)} in {len(steps)} steps, on {profile.threads} threads with {profile.isa}."
        ),
        tag("h2", "Timeline"),
        svg(_WIDTH, _LANE * len(lanes) + 24, "timeline", _timeline(profile, lanes)),
        tag("h2", "Time by kernel"),
        kernel_table(steps),
        tag("h2", "Fusions"),
        table(FUSION_COLUMNS, fusions, (0, 1)) if fusions else tag("p", "None."),
        tag("h2", "Arena"),
        tag(
            "p",
            f"{size(profile.arena_bytes)}, for a peak of {size(profile.peak_live_bytes)} live.",
            " Each block is an intermediate, in the colour of the kernel that makes it.",
        ),
        occupancy,
        step_list(steps),
    )
