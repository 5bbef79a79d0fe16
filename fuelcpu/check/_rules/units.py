"""Measures a product's allowance on one GPU, by summing a sample of its elements as that GPU's matrix unit would."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import finite
from fuelcpu.check._matrix_units import PLAIN_LOOP, PROMOTED_TERMS, as_tf32, product_on
from fuelcpu.check._rules.arithmetic import Budget
from fuelcpu.check._rules.factors import Factors

_STRIDE, _MANY = 32, 256
_MEAN_FACTOR, _STD_FACTOR, _RMS_FACTOR = 2, 7, 1.5


class Measured(NamedTuple):
    """What the sample showed about the errors of correct kernels."""

    share: float
    """The allowance, as a fraction of a sum's `Sum.reach`."""
    max_rms: float
    """The limit on the RMS of the ratios of error to allowance."""
    bias: float
    """The size of the mean error toward zero, as a fraction of the reach."""


def _errors_of_correct_kernels(factors: Factors, budget: Budget) -> Iterator[Array]:
    """Yields the product's errors, as positive toward zero, for each way that a correct kernel may sum it.

    Those are the matrix units, and plain f32 loops that run forward, backward and with a stride.
    """
    left, right, addend = finite(factors.left), finite(factors.right), finite(factors.addend)
    has_short_accumulator = budget.units[0].has_short_accumulator
    exact, across = ops.matmul(left, right) + addend, np.argsort(np.arange(left.shape[-1]) % _STRIDE, kind="stable")
    pair = (as_tf32(left), as_tf32(right)) if budget.operand_error else (left, right)
    chain = PROMOTED_TERMS if has_short_accumulator and not budget.lenient else None
    sums = [product_on(unit, *pair, addend, chain) for unit in budget.units]
    if addend.any():  # It may also be added last.
        sums += [product_on(unit, *pair, 0, chain) + addend.astype(np.float32) for unit in budget.units]
    if not has_short_accumulator:
        orders = slice(None), slice(None, None, -1), across
        sums += [product_on(PLAIN_LOOP, left[..., order], right[..., order, :], addend) for order in orders]
    return (finite((exact - x) * np.where(exact < 0, -1, 1)) for x in sums)


def measured(factors: Factors, budget: Budget) -> Measured:
    sample = factors.sample()
    left, right = finite(sample.left), finite(sample.right)
    reach = np.sqrt(ops.matmul(left**2, right**2)) + np.abs(ops.matmul(left, right)) + np.abs(finite(sample.addend))
    shares = [errors[reach > 0] / reach[reach > 0] for errors in _errors_of_correct_kernels(sample, budget)]
    if not (count := shares[0].size):
        return Measured(budget.u, 1, 0)
    margin = 1 + 4 / math.sqrt(count)  # A small sample may happen to err little.
    share = margin * max(_MEAN_FACTOR * abs(x.mean()) + _STD_FACTOR * x.std() for x in shares) + budget.u
    rms = max(np.sqrt(np.mean(x * x)) for x in shares)
    # Where most sums are exact, the sample may have missed the few that are not.
    max_rms = max(_RMS_FACTOR * margin * rms / share, 2 / math.sqrt(max(count, _MANY)))
    return Measured(share, min(max_rms, 1), max(abs(x.mean()) for x in shares))


def replayed(factors: Factors, budget: Budget, flat_index: int) -> float:
    """Measures the allowance of one element, which may be unlike the elements of the sample."""
    return _MEAN_FACTOR * max(
        abs(float(errors.item())) for errors in _errors_of_correct_kernels(factors.element(flat_index), budget)
    )
