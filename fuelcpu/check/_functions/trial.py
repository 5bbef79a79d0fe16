"""`function` and `assert_function`, which check a fused kernel against the spread of simulated runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.check._arguments import finite, has_floats, is_float
from fuelcpu.check._functions.blame import blame, last_op
from fuelcpu.check._functions.machine import results_of
from fuelcpu.check._functions.reading import Function, arrays_in, read
from fuelcpu.check._functions.simulation import Simulation
from fuelcpu.check._judge.compare import demand_pass
from fuelcpu.check._judge.diagnosis import Evidence, other_profiles
from fuelcpu.check._judge.findings import Findings, as_result, severity
from fuelcpu.check._judge.scoring import UNLUCKY, VAGUE, Judgement, score, score_exactly
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile, as_profile, limits, ulp
from fuelcpu.check._rules.products import LONG_CHAIN

_FEW_RUNS, _RUNS = 6, 16
_DEVIATIONS, _MAX_RMS, _OUTLIER_GAIN = 10, 0.2, 8
_DISCONTINUOUS_OPS = {"step", "sign", "floor", "ceil", "round", "floor_div", "rem", "relu_backward", "max_to_backward"}
_NEAR_A_DISCONTINUITY = (
    "rounding may overflow or tip a choice, which moves much of the result; use inputs further from that"
)


class _Spread:
    """How far the simulated runs move one result, which gives the allowances that the device's result is held to."""

    def __init__(self, got: Array, value: Array, declared: Dtype, flushes: bool) -> None:
        self.got, self.value, self._declared, self._flushes = got, value, declared, flushes
        self._squares, self._farthest = np.zeros((2, *value.shape))
        self._seen = np.zeros(value.shape, bool)
        """For an integer result: the elements where some run gave the device's value."""
        self._squared_errors, self._biases = list[float](), list[float]()
        self._unit = float(np.abs(finite(value)).max(initial=0)) or 1.0

    def _moved(self, other: Array) -> Any:
        """Returns a run's errors. They are infinite where the run lost a finite value."""
        if not is_float(self.value):
            self._seen |= other == self.got
            return np.zeros(self.value.shape)
        return np.where(
            np.isfinite(self.value), np.nan_to_num(other - self.value, nan=np.inf, posinf=np.inf, neginf=-np.inf), 0
        )

    def add(self, other: Array) -> None:
        """Adds an ordinary run, which counts toward each element's standard deviation."""
        moved = self._moved(other)
        self._squares += (squares := (moved / self._unit) ** 2)
        self._squared_errors.append(float(finite(squares).sum()))
        if is_float(self.got) and self.got.itemsize < 4 and moved.size:
            self._biases.append(
                float((np.sign(finite(self.value)) * moved / ulp(self.value, self.got.dtype)).clip(-2, 2).mean())
            )

    def add_outlier(self, other: Array, may_overflow: bool) -> None:
        """Adds a run with larger errors or plain rounding, which can only excuse single elements."""
        moved = np.abs(self._moved(other))
        self._farthest = np.maximum(self._farthest, 1.5 * moved if may_overflow else finite(moved))

    def judged(self) -> Judgement:
        if not is_float(self.value):
            scores = score_exactly(self.got, np.where(self._seen, self.got, self.value), False, False)
            return Judgement("pass" if scores.holds else "fail", scores)
        deviation = np.sqrt(self._squares / len(self._squared_errors)) * self._unit
        if limits(self.got.dtype).eps < limits(self._declared).eps:  # It may have been widened since it was rounded.
            deviation = np.hypot(deviation, ulp(self.value, self._declared) / np.sqrt(12))
        # Errors that the elements share make the runs differ in their total.
        variation = np.std(self._squared_errors) / (np.mean(self._squared_errors) or 1)
        independent = int(min(self.value.size, 2 / (variation**2 + 1e-12)))
        extra_bias = 4 * float(np.sqrt(np.mean(np.square(self._biases or [0]))))
        expected = Expectation(self.value, independent=max(independent, 1), max_rms=_MAX_RMS, extra_bias=extra_bias)
        allowance = _DEVIATIONS * deviation
        scores, excused = score(self.got, expected, allowance, self._flushes), np.zeros((), bool)
        if self._farthest.any() and not scores.holds:
            excused = (scores.ratios > 1) & (self._farthest > allowance)
            allowance = np.where(excused, 2 * self._farthest, allowance)
            scores = score(self.got, expected, allowance, self._flushes)
        advice = (
            VAGUE if scores.vague else _NEAR_A_DISCONTINUITY if excused.size > 64 and excused.mean() > 0.1 else None
        )
        verdict = "fail" if not scores.holds else "inconclusive" if advice else "pass"
        return Judgement(verdict, scores, allowance, advice if scores.holds else None)


class _Trial:
    """One simulation of a function, and in `found` the judgement of each result after the runs so far."""

    def __init__(
        self, function: Function, gots: list[Array], profile: Profile, lenient: bool = False, chain: int | None = None
    ) -> None:
        self.simulation, declared = Simulation(function, profile, lenient, chain), function.results + function.written
        self.spreads = [
            _Spread(got, value, like.form.dtype, profile.flush_subnormals)
            for got, value, like in zip(gots, self.simulation.values, declared, strict=False)
        ]
        self.found = self.add_runs(range(_FEW_RUNS))

    def add_runs(self, seeds: range, gain: float = 1) -> list[Judgement]:
        """Adds a run for each seed, and judges the results again."""
        for seed in seeds:
            for spread, other in zip(self.spreads, self.simulation.run(seed, gain), strict=False):
                spread.add(other) if gain == 1 else spread.add_outlier(other, may_overflow=not gain)
        self.found = [spread.judged() for spread in self.spreads]
        return self.found

    @property
    def holds(self) -> bool:
        return all(found.scores.holds for found in self.found)

    @property
    def excess(self) -> float:
        """How many times too large the bulk of the errors are, going by the upper quartile of the ratios."""
        clipped = (np.minimum(x.scores.ratios, 1e4) for x in self.found if x.scores.ratios.size)
        return max((float(np.quantile(ratios, 0.75)) for ratios in clipped), default=0) / _MAX_RMS

    def is_close(self) -> bool:
        """Whether the results nearly pass. A few runs give each element only a rough allowance, but a sound RMS."""
        return all(x.scores.rms <= x.scores.rms_limit and x.scores.largest < 5 for x in self.found)


def _is_discontinuous(function: Function) -> bool:
    """Whether a tiny error can make a result jump, as through a comparison or a floor."""
    made = (x.form.dtype for node in function.nodes for x in results_of(node) if not node.call.op.moves)
    return not all(map(has_floats, made)) or any(node.name in _DISCONTINUOUS_OPS for node in function.nodes)


def _as_long_chains(function: Function, gots: list[Array], profile: Profile, promoted: _Trial) -> _Trial | None:
    """Returns a trial that explains the result by fp8 sums that are never promoted to f32, if one does."""
    units = Budget(profile, as_dtype("f8e4m3")).units if function.has_fp8 else []
    for chain in (at for at, unit in enumerate(units) if unit.has_short_accumulator):
        if (trial := _Trial(function, gots, profile, chain=chain)).simulation.losses and trial.is_close():
            trial.add_runs(range(_FEW_RUNS, _RUNS))
            if trial.holds and any(found.scores.rough for found in promoted.found):
                trial.found = [found._replace(verdict="inconclusive", advice=LONG_CHAIN) for found in trial.found]
            return trial
    return None


def _run_trials(function: Function, gots: list[Array], profile: Profile) -> _Trial:
    """Simulates the function in ever more costly stages, until one explains the device's results or none is left."""
    trial = _Trial(function, gots, profile)
    if not trial.holds and (chained := _as_long_chains(function, gots, profile, trial)):
        return chained
    if not trial.holds:
        trial.add_runs(range(1), gain=0)
    if not trial.holds and (trial.excess < 3 or _is_discontinuous(function)):
        trial.add_runs(range(_FEW_RUNS, _RUNS))
        # A rare error may cross a kink or tip a choice that no run did, so these runs have larger ones.
        if not trial.holds and (_is_discontinuous(function) or max(x.scores.largest for x in trial.found) > 1):
            trial.add_runs(range(_RUNS, 2 * _RUNS), gain=_OUTLIER_GAIN)
    sums_in_f32 = any(x.form.dtype.itemsize >= 4 for x in function.results + function.written)
    if not trial.holds and sums_in_f32 and trial.excess < 100 and _Trial(function, gots, profile, True).is_close():
        for at, (found, spread) in enumerate(zip(trial.found, trial.spreads, strict=True)):
            if is_float(spread.value) and not found.scores.within:
                trial.found[at] = found._replace(verdict="inconclusive", advice=_lenient_advice(function))
    return trial


def _lenient_advice(function: Function) -> str:
    has_convolution = any("winograd" in node.call.op.roles for node in function.nodes)
    return UNLUCKY + has_convolution * '; or if the device uses Winograd\'s F(4x4), pass profile="winograd"'


def _cause(function: Function, trial: _Trial, index: int, profile: Profile) -> tuple[str | None, str | None]:
    """Returns a failure's cause and advice. The cause is a fault that reproduces it. Without one, there is advice."""
    spread, found = trial.spreads[index], trial.found[index]
    seen = Evidence(spread.got, (...,), spread.value, found.scores.ratios > 1)
    if (cause := seen.cause_in_storing()) or not is_float(spread.got):
        return f"{last_op(function, index)}: {cause or 'its choices differ'}", None
    cause, is_convincing = blame(function, index, seen, np.broadcast_to(found.allowance, spread.got.shape))
    if is_convincing:
        return cause, None
    if narrower := seen.narrower_type():
        return f"{last_op(function, index)}: {narrower}", None
    for liberty, other in other_profiles(profile).items() if trial.excess < 1e4 else ():
        if _Trial(function, [x.got for x in trial.spreads], other).is_close():
            return None, f"{liberty}. Most at fault is {cause}"
    return None, f"look at {cause}"


def judge_function(function: Function, got: Any, profile: Profile, explains: bool = True) -> Report:
    """Judges a function that is already traced. Without `explains`, it skips the search for a failure's cause."""
    declared = [x.form for x in function.results + function.written]
    gots = [as_result(x) for x in arrays_in(got) or [got]]
    if not len(function.results) <= len(gots) <= len(declared):
        more = f", and then any of the {len(function.written)} arguments that fn writes" * bool(function.written)
        raise FuelValueError(f"got has {len(gots)} arrays, expected fn's {len(function.results)} results{more}")
    results = [
        Findings(function.name, profile, index, array, form.shape, has_floats(form.dtype))
        for index, (array, form) in enumerate(zip(gots, declared, strict=False))
    ]
    if misshapen := [result.report for result in results if result.report.findings]:
        return misshapen[0]
    function = function._replace(
        choices=[x for x in gots if x.dtype.kind in "iu" or (function.ranks_in_any_order and is_float(x))]
    )
    with np.errstate(all="ignore"):
        trial = _run_trials(function, gots, profile)
        for result, found, spread in zip(results, trial.found, trial.spreads, strict=True):
            result.add(found, spread.value)
        report = max((x.finished() for x in results), key=severity)
        if report.verdict == "fail" and explains:
            report.cause, report.advice = _cause(function, trial, report.output, profile)
    if unjudged := len(declared) - len(gots):
        report.findings.append(f"fn writes {unjudged} more of its arguments: put them after the results to judge them")
    return report


def function(fn: Callable[..., Any], args: Sequence[Any], got: Any, profile: str | Profile = "ieee") -> Report:
    """Checks `got` as a fused kernel's result for `fn(*args)`, and returns a `Report`.

    The device may round each intermediate to its dtype or keep it wider. `profile` is a `Profile` or the name of one,
    and says what other arithmetic the device may use.

    `fn` is written with `fuelcpu.ops`, or with PyTorch and given tensors. It is traced, so `args` are not changed.
    `got` has the results of `fn`, and may go on with the new values of any arguments that `fn` writes.
    """
    with error_prefix("function"):
        return judge_function(read(fn, args), got, as_profile(profile))


def assert_function(fn: Callable[..., Any], args: Sequence[Any], got: Any, profile: str | Profile = "ieee") -> Report:
    """Checks a result as `function` does, and raises `Mismatch` unless the verdict is "pass". Returns the report."""
    __tracebackhide__ = True
    return demand_pass(function(fn, args, got, profile))
