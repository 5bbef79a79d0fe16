"""Self-contained report pages: no scripts, and nothing to fetch. Text is escaped unless it is already `Markup`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

_STYLE = """
:root { color-scheme: light dark; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
.text { text-align: left; white-space: normal } pre { white-space: pre-wrap }
.bar { display: inline-block; height: .8em; border-radius: 2px }
svg { width: 100%; height: auto } svg text { fill: currentColor; font-size: 13px } svg .axis { stroke: var(--line) }
"""
_COLOURS = "4e79a7 f28e2b 59a14f e15759 b07aa1 76b7b2 edc948 ff9da7 9c755f 8cd17d a0cbe8 bab0ac"


class Markup(str):
    __slots__ = ()


def _joined(children: Iterable[Any]) -> str:
    return "".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children)


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    """Builds an HTML element. The keywords `class_` and `text_anchor` give the attributes class and text-anchor."""
    shown = {
        key.strip("_").replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else x for key, x in attributes.items()
    }
    listed = "".join(f' {key}="{html.escape(str(value))}"' for key, value in shown.items())
    return Markup(f"<{name}{listed}>{_joined(children)}</{name}>")


def colour(index: int) -> str:
    return "#" + _COLOURS.split()[index % 12]


def bar(share: float, fill: str) -> Markup:
    return tag("span", class_="bar", style=f"width:{12 * share:.2f}em;background:{fill}")


def svg(width: int, height: int, label: str, shapes: Iterable[Markup]) -> Markup:
    return tag("svg", *shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], text: Sequence[int] = (0,)) -> Markup:
    """Builds an HTML table. The columns whose indices are in `text` are left-aligned."""

    def line(kind: str, cells: Sequence[Any]) -> Markup:
        return tag("tr", *(tag(kind, cell, class_="text" * (at in text)) for at, cell in enumerate(cells)))

    return tag("div", tag("table", line("th", columns), *(line("td", row) for row in rows)), class_="scroll")


def page(title: str, *body: Any) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += tag("title", title) + tag("style", Markup(_STYLE))
    return f'<!doctype html>\n<html lang="en">{head}{tag("body", tag("h1", title), *body)}</html>\n'
