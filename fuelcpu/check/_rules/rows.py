"""Allowances for softmax, cross-entropy and norms: the errors of a row's sums, propagated to first order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu import ops, reference
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Sum
from fuelcpu.check._rules.sums import working_type

_MOST_LOGITS = 1 << 15


def _total(x: Array) -> Any:
    return x.sum(-1, keepdims=True)


def _by_rows(given: Arguments, allowance: Callable[[Budget], Any], **rest: Any) -> Expectation:
    """Builds an expectation in which the elements of a row share their errors, so only the rows are independent."""
    value = given.run_reference()
    return Expectation(value, allowance, math.prod(value.shape[:-1]), **rest)


class _Exponentials:
    """The terms exp(x - max x) of each row's softmax, and their error bounds."""

    def __init__(self, given: Arguments, x: Any) -> None:
        x = wide(x)
        below = x - x.max(-1, keepdims=True, initial=-np.inf)
        self.p, self.distance = finite(reference.softmax(x)), np.abs(finite(below))
        self.sum = Sum.replayed(np.exp(below), working_type(given))

    def term_error(self, b: Budget) -> Any:
        """Returns the relative error of each exponential."""
        return b.u * (8 + 3 * self.distance)

    def sum_error(self, b: Budget) -> Any:
        """Returns the relative error of the row's sum of exponentials."""
        return b.error(self.sum) / self.sum.magnitude + _total(self.p * self.term_error(b))

    def probability_error(self, b: Budget) -> Any:
        """Returns the absolute error of each probability."""
        return self.p * (self.term_error(b) + self.sum_error(b) + b.h) + b.tiny


@rule(ops.softmax, ops.log_softmax)
def _softmax(given: Arguments) -> Expectation:
    if (axis := given["axis"]) != -1:
        rows = _softmax(given.changed(x=np.swapaxes(given["x"], axis, -1), axis=-1))
        allowance: Any = rows.allowance
        return rows._replace(value=given.run_reference(), allowance=lambda b: allowance(b).swapaxes(axis, -1))
    e = _Exponentials(given, given["x"])
    if given.op == "softmax":
        return _by_rows(given, e.probability_error)
    log_sum = np.log(e.sum.magnitude)
    return _by_rows(
        given, lambda b: e.sum_error(b) + 4 * b.u * (e.distance + log_sum) + 2 * b.h * (1 + log_sum), extra_bias=1.0
    )


def _counted(given: Arguments) -> Any:
    return np.asarray(given["targets"]).astype(np.int64) != given["ignore_index"]


def _row_weight(given: Arguments) -> float:
    """Returns the weight of each counted row in the loss."""
    return 1 / max(int(_counted(given.whole or given).sum()), 1) if given["reduction"] == "mean" else 1


@rule(ops.cross_entropy_backward)
def _cross_entropy_backward(given: Arguments) -> Expectation:
    e, share = _Exponentials(given, given["logits"]), _row_weight(given)
    value, rows = given.changed(reduction="sum").run_reference() * share, share * _counted(given)[..., None]
    logs = e.distance + np.log(e.sum.magnitude)  # A device may go by way of a rounded log-softmax.

    def allowance(b: Budget) -> Any:
        return rows * e.probability_error(b) + (4 * b.u + 2 * b.h) * (rows * e.p * logs + np.abs(value))

    return Expectation(value, allowance, rows.size)


@rule(ops.cross_entropy)
def _cross_entropy(given: Arguments) -> Expectation:
    """Works through a few rows at a time and keeps only their sums, to save memory."""
    counted, share, classes = _counted(given), _row_weight(given), np.shape(given["logits"])[-1]
    logits, targets = np.reshape(given["logits"], (counted.size, classes)), np.ravel(given["targets"])
    losses, distances, sizes, *sums = np.zeros((6, counted.size))
    step = max(_MOST_LOGITS // max(classes, 1), 1)
    for some in (slice(at, at + step) for at in range(0, counted.size, step)):
        e = _Exponentials(given, logits[some])
        losses[some] = reference.cross_entropy(logits[some], targets[some], "none", given["ignore_index"])
        distances[some], sizes[some] = ((e.p * x).sum(-1) for x in (e.distance, np.abs(finite(logits[some]))))
        for kept, part in zip(sums, e.sum[1:], strict=True):
            kept[some] = part[:, 0]
    exponentials, total, apart = Sum(classes, *sums), Sum.replayed(losses, np.float32), given["reduction"] == "none"
    value, losses = np.asarray(losses.reshape(counted.shape) if apart else losses.sum() * share), finite(losses)

    def allowance(b: Budget) -> Any:
        # The loss may be taken as the log-sum-exp minus a logit, both of which can be large.
        rows = b.error(exponentials) / exponentials.magnitude + b.u * (8 + 3 * distances + 4 * (losses + sizes))
        rows = np.where(counted, (rows + 2 * b.h * (losses + 1)).reshape(counted.shape), 0)
        return rows if apart else share * (rows.sum() + b.error(total)[0]) + 2 * b.u * np.abs(value)

    return Expectation(value, allowance)


@rule(ops.softmax_backward, ops.log_softmax_backward)
def _softmax_backward(given: Arguments) -> Expectation:
    y, grad, log = finite(given["y"]), finite(given["grad"]), given.op.startswith("log")
    terms, factor = (grad, np.exp(y)) if log else (y * grad, np.abs(y))
    total, size = Sum.replayed(terms, working_type(given)), np.abs(_total(terms))
    own = np.abs(grad if log else terms)
    return _by_rows(
        given,
        lambda b: (
            factor * (b.error(total) + 12 * b.u * size + 2 * b.h * total.reach) + (4 * b.u + 2 * b.h) * own + b.tiny
        ),
    )


class _Moments:
    """Each row's normalised values, and their error bounds. `n` is a row's length, and `r` is 1 / sqrt(var + eps)."""

    def __init__(self, given: Arguments) -> None:
        self.x = finite(given["x"]) + (finite(given["residual"]) if "residual" in given else 0)
        self.n, self.centred, working = max(self.x.shape[-1], 1), "rms" not in given.op, working_type(given)
        deviations = self.x - _total(self.x) / self.n * self.centred
        self.r = 1 / np.sqrt(_total(deviations**2) / self.n + given["eps"])
        self.normed, self.squares = deviations * self.r, Sum.replayed(deviations**2, working)
        self.sum, self.added = Sum.replayed(self.x, working) if self.centred else None, "residual" in given

    def mean_error(self, b: Budget) -> Any:
        """Returns the error of the row's mean, in standard deviations."""
        return self.r * b.error(self.sum) / self.n if self.sum else 0.0

    def scale_error(self, b: Budget) -> Any:
        """Returns the relative error of `r`."""
        m = self.mean_error(b)
        return self.r**2 * b.error(self.squares) / (2 * self.n) + m * m / 2 + 2 * m / math.sqrt(self.n) + 8 * b.u

    def error(self, b: Budget) -> Any:
        """Returns the absolute error of each normalised value."""
        error = self.mean_error(b) + np.abs(self.normed) * (self.scale_error(b) + b.h * (1 + self.centred)) + b.tiny
        scaled = self.r * np.abs(self.x)
        if self.added:  # The sum's rounding reaches the mean and the scale too.
            error = error + (2 * b.u + b.h) * (scaled + (1 + np.abs(self.normed)) * _total(scaled) / self.n)
        return error + 2 * b.u * scaled * self.centred


@rule(ops.rms_norm, ops.layer_norm, ops.add_layer_norm)
def _norm(given: Arguments) -> Expectation:
    row = _Moments(given)
    weight, bias = (
        np.abs(finite(default if given.get(name) is None else given[name]))
        for name, default in (("weight", 1), ("bias", 0))
    )
    return _by_rows(given, lambda b: weight * row.error(b) + 2 * b.u * bias)


@rule(ops.rms_norm_backward, ops.layer_norm_backward)
def _norm_backward(given: Arguments) -> Expectation:
    """dx = r * (grad - mean(grad) - normed * mean(grad * normed))"""
    row, grad, working = _Moments(given), finite(given["grad"]), working_type(given)
    plain, weighted = (Sum.replayed(terms, working) for terms in (grad * row.centred, grad * row.normed))
    # A kernel may expand the formula, and multiply by x and by its mean separately.
    uncentred = Sum.replayed(grad * row.x * row.r, working)
    slope, normed = np.abs(_total(grad * row.normed)) / row.n, np.abs(row.normed)

    def allowance(b: Budget) -> Any:
        errors, size = row.error(b), np.abs(grad) + plain.reach / row.n + normed * slope
        slope_error = (b.error(weighted) + b.error(uncentred) + _total(np.abs(grad) * errors)) / row.n
        return row.r * (
            b.error(plain) / row.n + normed * slope_error + errors * slope + (row.scale_error(b) + 2 * b.h) * size
        )

    return _by_rows(given, allowance)
