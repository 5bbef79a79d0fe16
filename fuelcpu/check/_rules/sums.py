"""Allowances for reductions, scatters and scans."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuelcpu import ops, reference
from fuelcpu.check._arguments import Arguments, finite, rule, wide
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile, Sum

_MOST_WIDENED = 1 << 15


def working_type(given: Arguments) -> Any:
    return Budget(Profile(), given.dtype).working


@rule(ops.sum, ops.mean, ops.sum_to)
def _reduction(given: Arguments) -> Expectation:
    x, shape = np.asarray(given["x"]), given.run().shape
    if given.op == "sum_to":
        axes = tuple(axis for axis, size in enumerate((1,) * (x.ndim - len(shape)) + shape) if size == 1)
    else:
        axes = normalize_axis_tuple(range(x.ndim) if given["axis"] is None else given["axis"], x.ndim)
    count = math.prod(x.shape[axis] for axis in axes)
    terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, count)
    total, factor = Sum.replayed(terms, working_type(given)), np.float64(1) / count if given.op == "mean" else 1
    parts = [reference.sum(wide(part), -1) for part in np.array_split(terms, 1 + terms.size // _MOST_WIDENED, -1)]
    value = np.asarray(reference.sum(parts, 0) * factor)
    return Expectation(
        value,
        lambda b: factor * b.error(total)[..., 0] + 3 * b.u * np.abs(value) * (factor != 1),
        terms=lambda at: [finite(terms[at]) * factor],
    )


@rule(ops.var, ops.std)
def _variance(given: Arguments) -> Expectation:
    """A running mean in the working type, as in Welford's method, shifts each deviation by a roundoff of the mean."""
    value, x = given.run_reference(), finite(given["x"])
    axes = normalize_axis_tuple(range(x.ndim) if given["axis"] is None else given["axis"], x.ndim)
    count = math.prod(x.shape[axis] for axis in axes)
    terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*value.shape, count)
    mean = terms.mean(-1, keepdims=True)
    squares = (terms - mean) ** 2
    total, variance, mean = Sum.replayed(squares, working_type(given)), squares.mean(-1), np.abs(mean[..., 0])

    def allowance(b: Budget) -> Any:
        error = b.error(total)[..., 0] / count + 8 * b.u * (variance + mean * np.sqrt(variance))
        error = (error + (8 * b.u * mean) ** 2) * count / np.float64(max(count - given["correction"], 0))
        return error if given.op == "var" else np.fmin(error / value, np.sqrt(error))

    return Expectation(value, allowance)


@rule(ops.cumsum)
def _cumsum(given: Arguments) -> Expectation:
    value, x, axis = given.run_reference(), finite(given["x"]), given["axis"]
    exact, rounded = reference.cumsum(x, axis), x.astype(working_type(given)).cumsum(axis)
    drift, prefix = (np.maximum.accumulate(np.abs(z), axis) for z in (rounded - exact, exact))
    total = Sum(np.ones_like(x).cumsum(axis), np.abs(x).cumsum(axis), prefix + np.sqrt((x * x).cumsum(axis)), 2 * drift)
    return Expectation(value, lambda b: b.error(total), value.size // max(value.shape[axis], 1))


@rule(ops.index_add, ops.scatter_add, ops.pad_backward, ops.embedding_backward, ops.max_pool2d_backward)
def _scatter(given: Arguments) -> Expectation:
    """A GPU adds the terms of these ops in no fixed order, so the bound must hold for any order."""

    def of(function: Any) -> Any:
        summed = (name for name in ("base", "src", "grad") if name in given)
        return given.changed(**{name: function(finite(given[name])) for name in summed}).run_reference()

    magnitude, count = of(np.abs), of(np.ones_like)
    # Equal terms round the same way each time.
    return Expectation(
        given.run_reference(), lambda b: b.error(Sum(count, magnitude, magnitude, b.u * count * magnitude / 2))
    )


@rule(ops.embedding_bag, ops.embedding_bag_backward, ops.scatter_reduce)
def _gathered_sums(given: Arguments) -> Expectation:
    """Maxima are exact, though their gradients add up. A mean errs as its sum does, and by a division."""
    way, value = "mode" if "mode" in given else "reduce", given.run_reference()
    if given[way] not in ("sum", "mean") and "grad" not in given:
        return Expectation(value)
    summed = [name for name in ("base", "src", "grad" if "grad" in given else "table") if name in given]
    summed += ["per_sample_weights"] * (given.get("per_sample_weights") is not None)
    magnitude = given.changed(**{name: np.abs(finite(given[name])) for name in summed}).run_reference()
    ones = {name: np.ones_like(finite(given[name])) for name in summed}
    count = given.changed(**ones, **{way: "sum"}).run_reference()
    return Expectation(value, lambda b: b.error(Sum(count + 2, magnitude, magnitude, b.u * count * magnitude / 2)))


@rule(ops.selective_scan, ops.ssd_chunk_scan)
def _scan(given: Arguments) -> list[Expectation]:
    """A device may keep its state in the working type, where each step's rounding lasts as long as the state does."""
    step_name, in_f64 = "delta" if "delta" in given else "dt", given.mapped(wide)
    steps, rates = finite(given[step_name]), finite(given["a"])
    steps = np.logaddexp(steps, 0) if given.get("delta_softplus") else steps
    signed = {name: finite(x) for name, x in given.items() if name in ("a", step_name)}
    magnitudes = [np.abs(x) for x in given.mapped(lambda x: np.abs(finite(x))).changed(**signed).run()]
    rates = np.abs(rates if rates.ndim > 1 else rates[:, None])
    typical = np.abs(steps).sum(1) / max(steps.shape[1], 1)
    memory = np.minimum(1 + 1 / (typical * rates.min(1, initial=np.inf)), steps.shape[1])
    # A chunked form takes its decays from differences of running sums.
    exponent = typical * rates.max(1, initial=0) * min(steps.shape[1], 256 if step_name == "dt" else 1)

    def expectation(value: Any, magnitude: Any, first_axis: int) -> Expectation:
        def allowance(b: Budget) -> Any:
            factor = (
                24
                + 2 * np.sqrt(np.shape(given["b"])[-1])
                + (4 * memory if b.lenient else 8 * np.sqrt(memory))
                + 4 * exponent
            )
            factor = factor.reshape(
                len(value), *[1] * (first_axis - 1), len(rates), *[1] * (value.ndim - first_axis - 1)
            )
            return magnitude * (b.u * factor + 3 * b.h + b.operand_error) + b.tiny

        return Expectation(value, allowance, len(value) * len(rates))

    return [expectation(*parts) for parts in zip(in_f64.run(), magnitudes, (2, 1), strict=True)]
