"""Finds the rule for a call's op, and applies it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, short_name
from fuelcpu.check._arguments import RULES, Arguments, as_list, is_float
from fuelcpu.check._rules import attention, attention_gradients, choice, elementwise, layers, products, rows, sums  # noqa: F401  # for their rules
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile


def values_of(given: Arguments) -> list[Array]:
    """Returns the call's float64 results, without the cost of their allowances."""
    return as_list(given.widened().run() if given.definition.costly else given.run_reference())


def _allow_flushed_inputs(given: Arguments, expected: list[Expectation], profile: Profile) -> list[Expectation]:
    """Widens the allowances by how much the results change if subnormal inputs are flushed to zero."""
    f16_too = given.definition.costly and Budget(profile, given.dtype).flushes_f16

    def subnormal(x: Array) -> Any:
        may_flush = f16_too or short_name(x.dtype) in ("f32", "bf16")
        return (np.abs(x) < np.float32(2.0 ** (-14 if f16_too else -126))) & (x != 0) & may_flush

    if given.definition.moves or not any(is_float(x) and subnormal(x).any() for x in given.values()):
        return expected

    def widened(one: Expectation, flushed: Array) -> Expectation:
        change, inner = np.nan_to_num(np.abs(flushed - one.value), nan=np.inf), one.allowance
        if not inner:
            return one
        return one._replace(
            allowance=lambda b: inner(b) + 3 * change * np.isfinite(one.value),
            overrides=lambda b: (found := one.overrides(b)) | {"max_rms": max(found.get("max_rms", 0), one.max_rms)},
        )

    return list(map(widened, expected, values_of(given.mapped(lambda x: np.where(subnormal(x), x.dtype.type(0), x)))))


def expectations(given: Arguments, profile: Profile) -> list[Expectation]:
    """Returns the `Expectation` of each of the call's results."""
    arrays = [x for x in given.values() if hasattr(x, "shape")]
    if arrays and all(isinstance(x, np.ndarray) and x.dtype.kind in "iub" for x in arrays):
        return [elementwise.exact(given)]
    usual: Callable[[Arguments], Any] = elementwise.exact if given.definition.exact else elementwise.inexact
    found = RULES.get(given.op, usual)(given)
    expected = found if isinstance(found, list) else [found]
    return _allow_flushed_inputs(given, expected, profile) if profile.flush_subnormals else expected
