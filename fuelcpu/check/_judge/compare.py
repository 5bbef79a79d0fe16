"""`compare` and `assert_matches`, which check the result of one op."""

from typing import Any

import numpy as np

from fuelcpu._core.errors import FuelError, FuelValueError, error_prefix
from fuelcpu.check._arguments import Arguments, as_list, is_float, is_weight
from fuelcpu.check._judge.diagnosis import Evidence, likely_cause, looser_profile, matching_variant
from fuelcpu.check._judge.emulated import as_long_chain, same_bits
from fuelcpu.check._judge.findings import Findings, as_result, severity
from fuelcpu.check._judge.scoring import judge
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import Budget, Profile, as_profile
from fuelcpu.check._rules.expectations import expectations
from fuelcpu.check._rules.pieces import Piece, data_bytes, pieces


class Mismatch(FuelError, AssertionError):
    """Raised by `assert_matches` and `assert_function` unless the verdict is "pass". `report` has the details."""

    report: Report


def demand_pass(report: Report) -> Report:
    __tracebackhide__ = True
    if report.verdict != "pass":
        error = Mismatch(str(report))
        error.report = report
        raise error
    return report


def _findings(given: Arguments, got: Any, profile: Profile) -> list[Findings]:
    """Makes an empty `Findings` for each result. Our own op is run, to get the shapes and to reject bad arguments."""
    ours = as_list(given.run())
    parts = list(got) if isinstance(got, tuple) or (len(ours) > 1 and isinstance(got, list)) else [got]
    if not 1 <= len(parts) <= len(ours):
        raise FuelValueError(f"got has {len(parts)} results, expected {len(ours)}")
    return [
        Findings(given.op, profile, index, as_result(part), like.shape, is_float(like) or is_weight(like))
        for index, (part, like) in enumerate(zip(parts, ours, strict=False))
    ]


def _judge_piece(piece: Piece, results: list[Findings], budget: Budget) -> dict[int, Any]:
    """Judges one piece of the call, and adds the outcome to `results`.

    Returns the piece and its expectation, by result index, wherever it breaks a limit and is the worst piece so far.
    """
    worst = {}
    for index, (result, expected) in enumerate(zip(results, expectations(piece.given, budget.profile), strict=False)):
        place = piece.place(result.got.shape)
        budget = budget._replace(result_dtype=result.got.dtype if is_float(result.got) else None)
        found = judge(result.got[place], expected, budget, piece.given.definition.moves)
        if found.verdict != "pass" and budget.unit and budget.unit.has_short_accumulator:
            found = as_long_chain(piece.given, result.got[place], expected, budget, found)
        if found.verdict != "fail" and found.scores.rough and piece.given.op == "attention":
            # Rounding large scores may err as much as a bug does, but it does not match a known bug's result.
            seen = Evidence(result.got, place, expected.value, found.scores.ratios > 1)
            if cause := matching_variant(piece.given, index, seen):
                found, result.report.cause = found._replace(verdict="fail", advice=None), cause
        if result.add(found, expected.value, place) and not found.scores.holds:
            worst[index] = piece, expected
    return worst


def compare_given(given: Arguments, got: Any, profile: str | Profile) -> Report:
    """Does the work of `compare`, on arguments that are already bound."""
    budget, as_given, given = Budget(as_profile(profile), given.dtype), given, given.in_one_type()
    with np.errstate(all="ignore"):
        results = _findings(given, got, budget.profile)
        if misshapen := [result.report for result in results if result.report.findings]:
            return misshapen[0]
        given, arrays = given.general(), [result.got for result in results]
        suspects: dict[int, Any] = {}
        for piece in pieces(given, sum(x.size for x in arrays), 2 * data_bytes([*given.values(), *arrays])):
            suspects |= _judge_piece(piece, results, budget)
        axes_of = given.op if given.get("layout") is None and not given.get("channels_last") else ""
        report = max((result.finished(axes_of) for result in results), key=severity)
        if report.output in suspects and (found := results[report.output].decisive) and not found.scores.holds:
            (piece, expected), whole = suspects[report.output], arrays[report.output]
            evidence = Evidence(whole, piece.place(whole.shape), expected.value, found.scores.ratios > 1)
            if report.verdict == "fail":
                budget = budget._replace(result_dtype=whole.dtype if is_float(whole) else None)
                report.cause = likely_cause(piece.given, report.output, evidence, expected, found.allowance)
                report.advice = looser_profile(evidence, expected, budget)
        if report.verdict != "fail" and (bits := same_bits(as_given, arrays[0], budget.profile)):
            report.findings.append(bits)
    return report


def compare(op: str, got: Any, /, *args: Any, profile: str | Profile = "ieee", **keywords: Any) -> Report:
    """Checks `got` as the result of `fuelcpu.ops.<op>(*args, **keywords)`, and returns a `Report`.

    `profile` is a `Profile` or the name of one, and says what arithmetic the device may use. Arrays may be tensors on
    any device. For an op with several results, `got` is a tuple, and the report is that of the worst result.
    """
    with error_prefix("compare"):
        return compare_given(Arguments(op, args, keywords), got, profile)


def assert_matches(op: str, got: Any, /, *args: Any, profile: str | Profile = "ieee", **keywords: Any) -> Report:
    """Checks a result as `compare` does, and raises `Mismatch` unless the verdict is "pass". Returns the report."""
    __tracebackhide__ = True
    return demand_pass(compare(op, got, *args, profile=profile, **keywords))
