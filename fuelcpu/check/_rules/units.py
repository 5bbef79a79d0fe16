"""What a product may err by on one GPU. That is measured, by summing a sample of it as the GPU would."""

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
_MEANS, _DEVIATIONS, _TYPICAL = 2, 7, 1.5


class Measured(NamedTuple):
    share: float
    """The allowance, over a sum's reach."""
    typical: float
    """The most that the RMS of many errors may be of their allowances."""
    bias: float
    """The errors' mean toward zero, over the reach."""


def _honest_errors(factors: Factors, budget: Budget) -> Iterator[Array]:
    """Those of the units, and of plain loops forward, backward and across the terms, which a kernel may use instead."""
    left, right, addend = finite(factors.left), finite(factors.right), finite(factors.addend)
    is_short = budget.units[0].is_short
    exact, across = ops.matmul(left, right) + addend, np.argsort(np.arange(left.shape[-1]) % _STRIDE, kind="stable")
    pair = (as_tf32(left), as_tf32(right)) if budget.cut else (left, right)
    chain = PROMOTED_TERMS if is_short and not budget.lenient else None
    sums = [product_on(unit, *pair, addend, chain) for unit in budget.units]
    if addend.any():  # It may also be added last.
        sums += [product_on(unit, *pair, 0, chain) + addend.astype(np.float32) for unit in budget.units]
    if not is_short:
        orders = slice(None), slice(None, None, -1), across
        sums += [product_on(PLAIN_LOOP, left[..., order], right[..., order, :], addend) for order in orders]
    return (finite((exact - x) * np.where(exact < 0, -1, 1)) for x in sums)


def measured(factors: Factors, budget: Budget) -> Measured:
    sample = factors.sample()
    left, right = finite(sample.left), finite(sample.right)
    reach = np.sqrt(ops.matmul(left**2, right**2)) + np.abs(ops.matmul(left, right)) + np.abs(finite(sample.addend))
    shares = [errors[reach > 0] / reach[reach > 0] for errors in _honest_errors(sample, budget)]
    if not (count := shares[0].size):
        return Measured(budget.u, 1, 0)
    doubt = 1 + 4 / math.sqrt(count)  # A small sample may happen to err little.
    share = doubt * max(_MEANS * abs(x.mean()) + _DEVIATIONS * x.std() for x in shares) + budget.u
    rms = max(np.sqrt(np.mean(x * x)) for x in shares)
    # Where most sums are exact, the sample may have missed the few that are not.
    typical = max(_TYPICAL * doubt * rms / share, 2 / math.sqrt(max(count, _MANY)))
    return Measured(share, min(typical, 1), max(abs(x.mean()) for x in shares))


def replayed(factors: Factors, budget: Budget, flat_index: int) -> float:
    """The allowance of one element, which may be unlike those of the sample."""
    return _MEANS * max(abs(float(errors.item())) for errors in _honest_errors(factors.element(flat_index), budget))
