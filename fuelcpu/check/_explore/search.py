"""`explore`: stresses a kernel with seeded inputs, and shrinks a failure."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu import to_torch
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import is_torch_dtype, short_name
from fuelcpu._core.errors import FuelError, FuelValueError, error_prefix
from fuelcpu.check._arguments import Arguments, on_host
from fuelcpu.check._cases import load_case
from fuelcpu.check._explore.recipes import STYLES, styles
from fuelcpu.check._explore.trials import Case, from_recipe, from_sample, given_cases, needs_sample
from fuelcpu.check._functions.reading import arrays_in, name_of, read
from fuelcpu.check._functions.trial import judge_function
from fuelcpu.check._judge.compare import compare_given
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import Profile, as_profile
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._samples import Draw, parse_recipe

Kernel = Callable[..., Any]


def _accepted_options(kernel: Kernel, options: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(kernel).parameters
    except (TypeError, ValueError):
        return options
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _accepts_operands(kernel: Kernel, count: int, keywords: dict[str, Any]) -> bool:
    """Whether the kernel can take `count` positional operands. A norm's kernel, for example, may take no weight."""
    try:
        inspect.signature(kernel).bind_partial(*[None] * count, **_accepted_options(kernel, keywords))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


class _Subject:
    """An op or a function, and the kernel that should match it."""

    def __init__(self, op: str | Kernel, kernel: Kernel, profile: Profile, keywords: dict[str, Any]) -> None:
        self.op, self.kernel, self.profile, self.keywords = op, kernel, profile, keywords
        self.as_tensors = False
        self.refusal: Exception | None = None

    def _operands(self, case: Case) -> list[Any]:
        inputs = copy.deepcopy([*case.inputs])
        return [*map(to_torch, inputs)] if self.as_tensors else inputs

    def _judge_of(self, case: Case, options: dict[str, Any], explains: bool) -> Callable[[Any], Report]:
        """Returns a function that judges the kernel's result for this case. Raises if the case is not a valid call."""
        if isinstance(self.op, str):
            (given := Arguments(self.op, tuple(case.inputs), options)).in_one_type().run()
            return partial(compare_given, given, profile=self.profile)
        fn = partial(self.op, **options) if options else self.op
        try:
            function = read(fn, self._operands(case))
        except (TypeError, AttributeError) as error:
            if self.as_tensors or "torch" not in sys.modules:
                raise
            try:
                function = read(fn, [to_torch(x.copy()) for x in case.inputs])
            except (TypeError, AttributeError):
                raise error from None
            self.as_tensors = True
        return partial(judge_function, function, profile=self.profile, explains=explains)

    def attempt(self, case: Case, explains: bool = True) -> Report | None:
        """Runs the kernel on one case, and returns the report, or None if the case is not a valid call."""
        options = case.options | self.keywords
        refusals = (FuelError,) if isinstance(self.op, str) else (FuelError, ValueError, RuntimeError)
        try:
            judge = self._judge_of(case, options, explains)
        except refusals as refusal:
            self.refusal = refusal if case.inputs else self.refusal
            return None
        try:
            with np.errstate(all="ignore"):
                got = self.kernel(*self._operands(case), **_accepted_options(self.kernel, options))
        except Exception as error:
            name = self.op if isinstance(self.op, str) else name_of(self.op)
            first = (arrays_in(case.inputs) or [np.empty(0)])[0]
            dtype = short_name(first.dtype) if isinstance(first, np.ndarray) else first.format
            report = Report(name, "fail", str(self.profile), list(first.shape), dtype)
            report.findings = [f"the kernel raised {type(error).__name__}: {error}"]
        else:
            report = judge(got)
        report.inputs, report.options = tuple(case.inputs), options | {"profile": self.profile}
        return report

    def shrunk(self, case: Case, report: Report) -> Report:
        """Shrinks a failing case while it fails in the same way (by its values, or by raising). Returns its report."""
        while True:
            for simpler in case.simpler():
                tried = self.attempt(simpler, explains=False)
                if tried is not None and tried.verdict == "fail" and bool(tried.error_map) == bool(report.error_map):
                    tried.cause = report.cause or tried.cause  # A larger case shows its cause more clearly.
                    case, report = simpler, tried
                    break
            else:
                return report


def _case_maker(subject: _Subject, shapes: Any, multiple_of: int) -> tuple[Callable[..., Case], Sequence[Any]]:
    """Returns a function that makes a case, and the lists of fixed shapes to call it with.

    The function takes a `Draw`, a way to fill the first operand, and one of those lists.
    """
    if not isinstance(subject.op, str):
        if shapes is None:
            raise FuelValueError('a function needs shapes, such as "mk nk" for named axes or [(4, 8), (3, 8)]')
        recipe = parse_recipe(shapes if isinstance(shapes, str) else "")
        return partial(from_recipe, "", recipe, multiple_of), [[]] if recipe else given_cases(shapes, ())
    op, keywords = OPS[subject.op], subject.keywords
    if needs_sample(op, keywords):
        recipe, make = parse_recipe(op.samples[0].axes), partial(from_sample, op, multiple_of)
    else:
        recipe = parse_recipe(op.recipe)
        while len(recipe) > 1 and (
            list(op.parameters)[len(recipe) - 1] in keywords
            or not _accepts_operands(subject.kernel, len(recipe), keywords)
        ):
            recipe = recipe[:-1]
        make = partial(from_recipe, op.name, recipe, multiple_of)
    return make, [[]] if shapes is None else given_cases(shapes, recipe)


def explore(
    op: str | Kernel, kernel: Kernel, /, dtype: Any = "f32", seed: int = 0, *, shapes: Any = None, multiple_of: int = 1,
    trials: int = 48, profile: str | Profile = "ieee", **keywords: Any,
) -> Report:  # fmt: skip
    """Searches for inputs on which `kernel` computes `op` wrongly, and returns a `Report`.

    Each of the `trials` calls `kernel(*arrays)` on seeded inputs, with awkward lengths and hard values. Other keywords
    go to the op, and to the kernel too if it accepts them. The first failure is shrunk to a small case, which the
    report's `inputs` hold. If no trial fails, the report is that of the worst pass, unless most were inconclusive.

    `shapes` lists the only cases to try: for each, the first operand's shape or all the operands' shapes. `multiple_of`
    rounds the lengths up, for a kernel that only takes whole tiles.

    `op` is a name in `fuelcpu.ops`, or a function as for `check.function`. For a function, `shapes` is required. It has
    all the operands' shapes, or names their axes, as in "mk nk".
    """
    with error_prefix("explore"):
        op = op if callable(op) else scalars.one_of("op", op, sorted(OPS))
        multiple_of, trials = scalars.integer("multiple_of", multiple_of, 1), scalars.integer("trials", trials, 1)
        subject = _Subject(op, kernel, as_profile(profile), {name: on_host(name, x) for name, x in keywords.items()})
        subject.as_tensors = callable(op) and is_torch_dtype(dtype)
        (make, cases), new = _case_maker(subject, shapes, multiple_of), Draw(dtype, seed)
        fills, reports = list((STYLES if callable(op) else styles(op)).items()), list[Report]()
        for trial in range(trials):
            name, fill = fills[trial // len(cases) % len(fills)]
            if (report := subject.attempt(case := make(new, fill, cases[trial % len(cases)]))) is None:
                continue
            if report.verdict == "fail":
                report = subject.shrunk(case, report)
                sizes = [x.shape for x in arrays_in(report.inputs)]
                report.source = f"trial {trial} of seed {seed}, on {name} values, shrunk to {sizes}"
                return report
            reports.append(report)
        if not reports:
            raise subject.refusal or FuelValueError("no trial had valid inputs, expected you to pass shapes")
    passed = [report for report in reports if report]
    report = max(
        passed if 2 * len(passed) >= len(reports) else [r for r in reports if not r], key=lambda r: r.max_ratio
    )
    report.source = (
        f"the worst of {len(reports)} trials of seed {seed}, of which {len(reports) - len(passed)} were inconclusive"
    )
    return report


def replay(path: str | PathLike[str], kernel: Kernel, fn: Kernel | None = None) -> Report:
    """Runs `kernel` on the case that `report.save("case.npz")` wrote, and returns a new `Report`.

    If `explore` was given a function in place of an op's name, pass that function as `fn`.
    """
    op, inputs, options = load_case(Path(path))
    with error_prefix(str(path)):
        if fn is None and op not in OPS:
            raise FuelValueError(f"op is {op!r}, expected a name in fuelcpu.ops, or else the function as fn")
        subject = _Subject(fn or op, kernel, options.pop("profile"), options)
        if (report := subject.attempt(Case(inputs, {}))) is None:
            raise subject.refusal or FuelValueError("it holds no inputs")
        return report
