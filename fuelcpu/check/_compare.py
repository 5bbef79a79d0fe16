"""`compare` and `assert_matches`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelError, FuelTypeError, FuelValueError, blaming
from fuelcpu._core.interop import as_array
from fuelcpu.check import _attention, _choice, _elementwise, _layers, _products, _rows, _sums  # noqa: F401  # for their rules
from fuelcpu.check._arguments import RULES, Arguments, is_float, on_host, wide
from fuelcpu.check._arithmetic import Budget, Expectation, Profile, as_profile
from fuelcpu.check._diagnosis import clusters, likely_cause
from fuelcpu.check._judge import Judgement, judge, worst_places
from fuelcpu.check._report import VERDICTS, Report, error_map


class Mismatch(FuelError, AssertionError):
    """What `assert_matches` raises. `report` has the details."""

    __module__ = "fuelcpu.check"
    report: Report


def _expectations(given: Arguments) -> list[Expectation]:
    arrays = [x for x in given.values() if hasattr(x, "shape")]
    if arrays and all(isinstance(x, np.ndarray) and x.dtype.kind in "iub" for x in arrays):
        return [_elementwise.exact(given)]
    usual: Callable[[Arguments], Any] = _elementwise.exact if given.definition.exact else _elementwise.single
    found = RULES.get(given.op, usual)(given)
    return found if isinstance(found, list) else [found]


def _values(given: Arguments) -> list[Array]:
    """The references alone."""
    plain = all(isinstance(x, np.ndarray) or not hasattr(x, "shape") for x in given.values())
    found = given.mapped(wide).run() if plain and given.definition.costly else given.exactly()
    return list(found) if isinstance(found, tuple) else [found]


def _allow_flushed_inputs(given: Arguments, expected: list[Expectation]) -> list[Expectation]:
    def subnormal(x: Array) -> Any:
        return (np.abs(x) < np.float32(2.0**-126)) & (x != 0) & (short_name(x.dtype) in ("f32", "bf16"))

    if given.definition.moves or not any(is_float(x) and subnormal(x).any() for x in given.values()):
        return expected

    def widened(one: Expectation, flushed: Array) -> Expectation:
        change, inner = np.nan_to_num(np.abs(flushed - one.value), nan=np.inf), one.allowance
        return one._replace(allowance=lambda b: inner(b) + 3 * change * np.isfinite(one.value)) if inner else one

    return list(map(widened, expected, _values(given.mapped(lambda x: np.where(subnormal(x), x.dtype.type(0), x)))))


def _results(got: Any, count: int) -> list[Array]:
    parts = list(got) if isinstance(got, tuple) or (count > 1 and isinstance(got, list)) else [got]
    if not 1 <= len(parts) <= count:
        raise FuelValueError(f"got has {len(parts)} results, expected {count}")
    parts = [part.unpack() if hasattr(part, "unpack") else part for part in parts]
    return [as_array("got", wide(part) if hasattr(part, "absmax") else on_host("got", part)) for part in parts]


def _findings(found: Judgement, exact: bool) -> list[str]:
    scores, size = found.scores, found.scores.ratios.size
    wrong = int((scores.ratios > 1).sum())
    if exact:
        return [f"{wrong} of {size} elements differ, and must be exact" if wrong else f"all {size} elements are exact"]
    lines = [f"{scores.misplaced} NaNs or infinities are missing or out of place"] * bool(scores.misplaced)
    if not scores.misplaced:
        lines.append(
            f"{wrong} of {size} elements exceed their allowance; the worst uses {scores.largest:.3g} times its own"
        )
        lines.append(
            f"the errors' RMS is {scores.rms:.3g} of their allowances, against a limit of {scores.rms_limit:.2f}"
        )
    if abs(scores.bias) > scores.bias_limit:
        lines.append(
            f"the errors average {scores.bias:+.2f} ulp away from zero, against a limit of {scores.bias_limit:.2f}"
        )
    return lines


def _report(given: Arguments, budget: Budget, got: Array, expected: Expectation, index: int) -> Report:
    report = Report(given.op, "fail", str(budget.profile), list(got.shape), short_name(got.dtype), output=index)
    if got.shape != expected.value.shape:
        report.findings = [f"the shape is {got.shape}, expected {expected.value.shape}"]
        report.cause = (
            "a transposed result" if got.shape == expected.value.shape[:-2] + expected.value.shape[:-3:-1] else None
        )
        return report
    if is_float(expected.value) and not is_float(got):
        raise FuelTypeError(
            f"got has dtype {short_name(got.dtype)}, expected a float. View raw bits as their type first"
        )
    if is_float(got) and got.itemsize > 8:
        raise FuelTypeError(f"got has dtype {got.dtype}, expected a float of at most 64 bits")
    found = judge(got, expected, budget, given.definition.moves)
    scores, allowance = found.scores, np.broadcast_to(found.allowance, got.shape)
    report.verdict, report.advice, report.findings = (
        found.verdict,
        found.advice,
        _findings(found, not expected.allowance),
    )
    report.max_ratio, report.rms_ratio, report.error_map = scores.largest, scores.rms, error_map(scores.ratios)
    if found.verdict != "pass":
        report.worst = [
            {
                "index": list(at),
                "got": float(got[at]),
                "expected": float(expected.value[at]),
                "allowance": float(allowance[at]),
                "ratio": float(scores.ratios[at]),
            }
            for at in worst_places(scores.ratios, 5)
            if scores.ratios[at] > 0
        ]
    if not scores.holds:
        report.clusters = clusters(given.op if given.get("layout") is None else "", scores.ratios > 1)
        report.cause = likely_cause(given, got, expected, budget, found, lambda variant: _values(variant)[index])
    return report


def compare_given(given: Arguments, got: Any, profile: str | Profile) -> Report:
    budget = Budget(as_profile(profile), given.dtype)
    with np.errstate(all="ignore"):
        # Our own op names any fault in the arguments. The costly models run it anyway.
        if not given.definition.costly or given.op == "paged_attention":
            given.run()
        try:
            expected = _expectations(given)
        except (ValueError, TypeError, IndexError):
            given.run()
            raise
        if budget.profile.flush_subnormals:
            expected = _allow_flushed_inputs(given, expected)
        pairs = enumerate(zip(_results(got, len(expected)), expected, strict=False))
        reports = [_report(given, budget, result, wanted, index) for index, (result, wanted) in pairs]
    return max(reports, key=lambda report: (VERDICTS.index(report.verdict), report.max_ratio))


def compare(op: str, got: Any, /, *args: Any, profile: str | Profile = "ieee", **keywords: Any) -> Report:
    """Judges `got` as the result of `fuelcpu.ops.<op>(*args, **keywords)`.

    Arrays may be tensors on any device. With several results, `got` is a tuple, and the report is that of the worst.
    """
    with blaming("compare"):
        return compare_given(Arguments(op, args, keywords), got, profile)


def assert_matches(op: str, got: Any, /, *args: Any, profile: str | Profile = "ieee", **keywords: Any) -> Report:
    """`compare`, which raises `Mismatch` unless the verdict is "pass"."""
    __tracebackhide__ = True
    if (report := compare(op, got, *args, profile=profile, **keywords)).verdict != "pass":
        error = Mismatch(str(report))
        error.report = report
        raise error
    return report
