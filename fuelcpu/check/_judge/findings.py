"""Combines the judgements of a result's pieces into its report."""

from typing import Any

import numpy as np

from fuelcpu import QuantizedWeight
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelTypeError
from fuelcpu._core.interop import as_array
from fuelcpu.check._arguments import is_float, on_host, wide
from fuelcpu.check._judge.diagnosis import clusters
from fuelcpu.check._judge.scoring import Judgement, worst_places
from fuelcpu.check._report import VERDICTS, Report, WorstElement, error_map
from fuelcpu.check._rules.arithmetic import Profile

_WORST = 5


def as_result(got: Any) -> Array:
    """Returns a device's result as a NumPy array, with a packed or quantised weight decoded."""
    got = got.unpack() if hasattr(got, "unpack") else got
    return as_array("got", wide(got) if isinstance(got, QuantizedWeight) else on_host("got", got))


def severity(report: Report) -> tuple[int, float]:
    """The sort key that puts the worst report last."""
    return VERDICTS.index(report.verdict), report.max_ratio


def _severity(found: Judgement) -> tuple[int, float]:
    return VERDICTS.index(found.verdict), max(found.scores.largest, found.scores.rms / found.scores.rms_limit)


class Findings:
    """Collects the judgements of one result's pieces. `decisive` is the worst of them.

    A result of the wrong shape cannot be judged, and then `report.findings` says so from the start.
    """

    def __init__(self, op: str, profile: Profile, index: int, got: Array, shape: tuple[int, ...], floats: bool) -> None:
        self.got, self.report = got, Report(op, "fail", str(profile), list(got.shape), short_name(got.dtype), index)
        self.decisive: Judgement | None = None
        self._ratios, self._misplaced = np.zeros(got.shape, np.float32), 0
        if got.shape != shape:
            self.report.findings = [f"the shape is {got.shape}, expected {shape}"]
            self.report.cause = "a transposed result" if got.shape == shape[:-2] + shape[:-3:-1] else None
        elif floats and not is_float(got):
            raise FuelTypeError(
                f"got has dtype {short_name(got.dtype)}, expected a float. View raw bits as their type first"
            )
        elif is_float(got) and got.itemsize > 8:
            raise FuelTypeError(f"got has dtype {got.dtype}, expected a float of at most 64 bits")

    def add(self, found: Judgement, value: Array, place: tuple[Any, ...] = (...,)) -> bool:
        """Records the judgement of the piece at index `place`, and returns whether it is the worst so far."""
        ratios, got = found.scores.ratios, self.got[place]
        self._ratios[place], self._misplaced = ratios, self._misplaced + found.scores.misplaced
        origin, allowance = [part.start for part in place[:-1]] or 0, np.broadcast_to(found.allowance, got.shape)
        for at in worst_places(ratios, _WORST) if found.verdict != "pass" else ():
            entry = WorstElement(
                index=np.add(at, origin).tolist(), got=float(got[at]), expected=float(value[at]),
                allowance=float(allowance[at]), ratio=float(ratios[at]),
            )  # fmt: skip
            self.report.worst += [entry] * bool(ratios[at] > 0)
        if is_worst := not self.decisive or _severity(found) > _severity(self.decisive):
            self.decisive = found
        return is_worst

    def _lines(self, found: Judgement) -> list[str]:
        scores, size, wrong = found.scores, self._ratios.size, int((self._ratios > 1).sum())
        if scores.exact:
            return [
                f"{wrong} of {size} elements differ, and must be exact" if wrong else f"all {size} elements are exact"
            ]
        lines = [f"{self._misplaced} NaNs or infinities are missing or out of place"]
        if not self._misplaced:
            lines = [
                f"{wrong} of {size} elements exceed their allowance; "
                f"the worst uses {self.report.max_ratio:.3g} times its own",
                f"the errors' RMS is {scores.rms:.3g} of their allowances, against a limit of {scores.rms_limit:.2f}",
            ]
        if abs(scores.bias) > scores.bias_limit:
            lines.append(
                f"the errors average {scores.bias:+.2f} ulp away from zero, against a limit of {scores.bias_limit:.2f}"
            )
        return lines

    def finished(self, axes_of: str = "") -> Report:
        """Completes the report and returns it. `axes_of` is the op whose names for the axes the report uses."""
        report, found = self.report, self.decisive
        assert found
        report.verdict, report.advice, report.error_map = found.verdict, found.advice, error_map(self._ratios)
        report.max_ratio, report.rms_ratio = float(self._ratios.max(initial=0)), found.scores.rms
        report.findings = self._lines(found)
        if found.verdict == "fail" and found.scores.holds:
            report.findings.append("but it is five times as close to another call's result as to this one's")
        report.worst = sorted(report.worst, key=lambda entry: -entry["ratio"])[:_WORST]
        report.clusters = [] if found.scores.holds else clusters(axes_of, self._ratios > 1)
        return report
