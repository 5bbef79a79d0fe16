"""From a call to what each of its results should be, by the op's rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, short_name
from fuelcpu.check._arguments import RULES, Arguments, is_float, several
from fuelcpu.check._rules import attention, attention_gradients, choice, elementwise, layers, products, rows, sums  # noqa: F401  # for their rules
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile


def values_of(given: Arguments) -> list[Array]:
    """The references alone."""
    return several(given.widened().run() if given.definition.costly else given.exactly())


def _allow_flushed_inputs(given: Arguments, expected: list[Expectation], profile: Profile) -> list[Expectation]:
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
            under=lambda b: (found := one.under(b)) | {"typical": max(found.get("typical", 0), one.typical)},
        )

    return list(map(widened, expected, values_of(given.mapped(lambda x: np.where(subnormal(x), x.dtype.type(0), x)))))


def expectations(given: Arguments, profile: Profile) -> list[Expectation]:
    arrays = [x for x in given.values() if hasattr(x, "shape")]
    if arrays and all(isinstance(x, np.ndarray) and x.dtype.kind in "iub" for x in arrays):
        return [elementwise.exact(given)]
    usual: Callable[[Arguments], Any] = elementwise.exact if given.definition.exact else elementwise.single
    found = RULES.get(given.op, usual)(given)
    expected = found if isinstance(found, list) else [found]
    return _allow_flushed_inputs(given, expected, profile) if profile.flush_subnormals else expected
