"""`explore`: stresses a kernel with seeded inputs, and shrinks a failure."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelError, FuelValueError, blaming
from fuelcpu._core.geometry import Shape
from fuelcpu.check._arguments import Arguments, is_float, on_host
from fuelcpu.check._arithmetic import Profile, as_profile
from fuelcpu.check._cases import load_case
from fuelcpu.check._compare import compare_given
from fuelcpu.check._recipes import SIZES, TILED, Rng, axes_of, styles
from fuelcpu.check._report import Report
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._samples import Draw, Recipe, shapes_of

Kernel = Callable[..., Any]


def _accepted(kernel: Kernel, options: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(kernel).parameters
    except (TypeError, ValueError):
        return options
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _attempt(op: str, kernel: Kernel, inputs: Sequence[Array], options: dict[str, Any]) -> Report:
    """`options` holds the profile too."""
    keywords = {name: value for name, value in options.items() if name != "profile"}
    given, profile = Arguments(op, tuple(inputs), keywords), as_profile(options["profile"])
    try:
        with np.errstate(all="ignore"):
            got = kernel(*(x.copy() for x in inputs), **_accepted(kernel, keywords))
    except Exception as error:
        findings = [f"the kernel raised {type(error).__name__}: {error}"]
        report = Report(op, "fail", str(profile), list(inputs[0].shape), short_name(inputs[0].dtype), findings=findings)
    else:
        report = compare_given(given, got, profile)
    report.inputs, report.options = tuple(inputs), options
    return report


def _is_valid(op: str, inputs: Sequence[Array], options: dict[str, Any]) -> bool:
    try:
        Arguments(op, tuple(inputs), {name: value for name, value in options.items() if name != "profile"}).run()
    except FuelError:
        return False
    return True


def _shapes(rng: Rng, recipe: Recipe, fixed: Sequence[Shape], multiple_of: int, op: str) -> list[Shape]:
    sizes: dict[str, Shape] = {name: (int(rng.choice(choices)),) for name, choices in SIZES.items()}
    sizes |= {name: (-(-sizes[name][0] // multiple_of) * multiple_of,) for name in TILED}
    sizes["*"] = () if op in ("matmul", "fused_linear") else sizes["m" if multiple_of > 1 or op == "linear" else "*"]
    for (axes, _), shape in zip(recipe, fixed, strict=False):
        named = axes.lstrip("*")
        sizes |= {"*": shape[: -len(named)]} | {
            name: (size,) for name, size in zip(named[::-1], shape[::-1], strict=False)
        }
    sizes["g"] = sizes.get("g", sizes["h"])
    return [*fixed, *shapes_of(recipe[len(fixed) :], sizes)]


def _operands(new: Draw, recipe: Recipe, shapes: Sequence[Shape], fill: Any) -> list[Array]:
    operands: list[Array] = []
    for shape, (_, kind) in zip(shapes, itertools.chain(recipe, itertools.repeat(("", ""))), strict=False):
        limit = shapes[0][recipe[0][0].index(kind)] if kind.isalpha() else 0
        values = new.rng.standard_normal(shape) if operands else fill(new.rng, shape)
        operands.append(new.operand(shape, kind, limit, values))
    return operands


def _smaller(recipe: Recipe, inputs: Sequence[Array], multiple_of: int) -> Iterator[list[Array]]:
    """The case with one named axis cut short, most drastically first."""
    labels = [
        ["*"] * (x.ndim - len(axes.lstrip("*"))) + list(axes.lstrip("*").replace("g", "h"))
        for (axes, _), x in zip(recipe, inputs, strict=True)
    ]
    for name, size in {
        name: size for names, x in zip(labels, inputs, strict=True) for name, size in zip(names, x.shape, strict=True)
    }.items():
        unit = multiple_of if name in TILED + "*" else 1
        lengths = {unit, size // 2, size - unit, *(size - 2**power for power in range(1, 10))}
        for length in sorted(n for n in lengths if 0 < n < size and n % unit == 0):
            for part in (slice(length), slice(-length, None)):
                yield [
                    x[tuple(part if label == name else slice(None) for label in names)].copy()
                    for names, x in zip(labels, inputs, strict=True)
                ]


def _rounder(inputs: Sequence[Array]) -> Iterator[list[Array]]:
    for at, x in enumerate(inputs):
        if is_float(x) and (rounded := ops.round(x)).tobytes() != x.tobytes():
            yield [*inputs[:at], rounded, *inputs[at + 1 :]]


def _shrink(report: Report, kernel: Kernel, recipe: Recipe | None, multiple_of: int) -> Report:
    """A smaller case counts only if it fails in the same way: by its values, or by raising."""
    while True:
        smaller = _smaller(recipe, report.inputs, multiple_of) if recipe else ()
        for inputs in itertools.chain(smaller, _rounder(report.inputs)):
            if _is_valid(report.op, inputs, report.options):
                tried = _attempt(report.op, kernel, inputs, report.options)
                if tried.verdict == "fail" and bool(tried.error_map) == bool(report.error_map):
                    tried.cause = report.cause or tried.cause  # A larger case shows its cause more clearly.
                    report = tried
                    break
        else:
            return report


def _given_cases(shapes: Any, recipe: Recipe) -> list[list[Shape]]:
    entries: Any = scalars.sequence("shapes", shapes)
    entries = [entries] if not all(map(np.iterable, entries)) else entries
    cases = [list(scalars.nested_sizes("shapes", x if all(map(np.iterable, x)) else [x])) for x in entries]
    # For an op whose first operand does not settle the others, a plain list of shapes is one case.
    settled = set("".join(axes for axes, _ in recipe)) <= set(recipe[0][0])
    return (
        [[case[0] for case in cases]]
        if not settled and len(cases) == len(recipe) and all(len(case) == 1 for case in cases)
        else cases
    )


def explore(
    op: str, kernel: Kernel, /, dtype: Any = "f32", seed: int = 0, *, shapes: Any = None, multiple_of: int = 1,
    trials: int = 48, profile: str | Profile = "ieee", **keywords: Any,
) -> Report:  # fmt: skip
    """Calls `kernel(*arrays)`, with those of the op's keywords that it accepts, on inputs that bring faults out.

    A failure is shrunk, and the report's `inputs` hold it. `shapes` lists the only cases to try: for each, the first
    operand's shape or all the operands' shapes. `multiple_of` rounds the lengths up.
    """
    with blaming("explore"):
        recipe, new = axes_of(scalars.one_of("op", op, sorted(OPS))), Draw(dtype, seed)
        multiple_of, trials = scalars.integer("multiple_of", multiple_of, 1), scalars.integer("trials", trials, 1)
        options = {name: on_host(name, value) for name, value in keywords.items()} | {"profile": as_profile(profile)}
        while len(recipe) > 1 and (
            list(OPS[op].parameters)[len(recipe) - 1] in keywords or not _takes(kernel, len(recipe), keywords)
        ):
            recipe = recipe[:-1]
        cases, fills = _given_cases(shapes, recipe) if shapes is not None else [[]], list(styles(op).items())
        reports = []
        for trial in range(trials):
            name, fill = fills[trial // len(cases) % len(fills)]
            sizes = _shapes(new.rng, recipe, cases[trial % len(cases)], multiple_of, op)
            if not _is_valid(op, inputs := _operands(new, recipe, sizes, fill), options):
                continue
            reports.append(report := _attempt(op, kernel, inputs, options))
            if report.verdict == "fail":
                report = _shrink(report, kernel, recipe if shapes is None else None, multiple_of)
                report.source = (
                    f"trial {trial} of seed {seed}, on {name} values, shrunk to {[x.shape for x in report.inputs]}"
                )
                return report
        if not reports:
            Arguments(op, tuple(inputs), keywords).run()
            raise FuelValueError("no trial had valid inputs, expected you to pass shapes")
    passed = [report for report in reports if report]
    report = max(
        passed if 2 * len(passed) >= len(reports) else [r for r in reports if not r], key=lambda r: r.max_ratio
    )
    report.source = (
        f"the worst of {len(reports)} trials of seed {seed}, of which {len(reports) - len(passed)} were inconclusive"
    )
    return report


def _takes(kernel: Kernel, count: int, keywords: dict[str, Any]) -> bool:
    """A norm's kernel, for one, may take no weight."""
    try:
        inspect.signature(kernel).bind_partial(*[None] * count, **_accepted(kernel, keywords))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def replay(path: str | PathLike[str], kernel: Kernel) -> Report:
    """Runs a kernel on the case that `report.save("case.npz")` wrote."""
    op, inputs, options = load_case(Path(path))
    with blaming(str(path)):
        return _attempt(op, kernel, inputs, options | {"profile": Profile(**options["profile"])})
