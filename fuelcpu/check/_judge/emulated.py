"""Compares a device's product with the results that a GPU's matrix unit would give."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelTypeError
from fuelcpu.check._arguments import Arguments, finite
from fuelcpu.check._judge.scoring import Judgement, judge
from fuelcpu.check._matrix_units import EMULATED, PROMOTED_TERMS, emulate_matmul
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile
from fuelcpu.check._rules.factors import Factors, factors_of
from fuelcpu.check._rules.products import LONG_CHAIN, chain_errors

_MOST_SPLITS, _LEAST_CORRELATION = 8, 0.2


def _summation_orders(factors: Factors, gpu: str) -> Iterator[tuple[str, Callable[..., Array]]]:
    """Yields each way that a kernel may use the GPU's unit: words for the report, and a function to emulate it."""
    tiles = -(-factors.left.shape[-1] // PROMOTED_TERMS)
    has_short_accumulator = EMULATED[gpu][short_name(factors.left.dtype)].has_short_accumulator
    for splits in range(1, min(_MOST_SPLITS, tiles) + 1):
        for every in (PROMOTED_TERMS, None) if has_short_accumulator and tiles > splits else (None,):
            words = f", promoted every {every} terms" * bool(every) + f", with k split {splits} ways" * (splits > 1)
            way = partial(emulate_matmul, gpu=gpu, promote_every=every, split_k=splits)
            yield words, way
            if factors.addend.any():
                yield f"{words}, with the bias added last", lambda a, b, c, way=way: way(a, b) + c.astype(np.float32)  # type: ignore[misc]


def _reproduces(way: Callable[..., Array], factors: Factors, got: Array) -> bool:
    """Whether `way` gives exactly `got`. It compares ever wider bands of columns, since most ways soon differ."""
    addend, start = np.broadcast_to(factors.addend, got.shape), 0
    while start < got.shape[-1]:
        band = slice(start, start := 2 * start + 8)
        ours = way(factors.left, factors.right[..., band], addend[..., band]).astype(got.dtype)
        if not np.array_equal(ours.astype(np.float32), got[..., band].astype(np.float32), equal_nan=True):
            return False
    return True


def same_bits(given: Arguments, got: Array, profile: Profile) -> str | None:
    """Returns a finding that says how the profile's GPU gets exactly this result, or None if no known way does."""
    if profile.gpu not in EMULATED or given.op == "conv2d" or not (factors := factors_of(given)):
        return None
    if short_name(factors.left.dtype) not in EMULATED[profile.gpu] or got.size != np.prod(factors.shape):
        return None
    try:
        ways = _summation_orders(factors, profile.gpu)
        how = next((words for words, way in ways if _reproduces(way, factors, got.reshape(factors.shape))), None)
    except FuelTypeError:  # The unit does not mix these types.
        return None
    return None if how is None else f"it has exactly the bits of the {profile.gpu}'s matrix unit{how}"


def as_long_chain(given: Arguments, got: Array, expected: Expectation, budget: Budget, found: Judgement) -> Judgement:
    """Judges a result again, supposing that its fp8 sums were promoted to f32 rarely or never.

    `found` is the first judgement, whose allowances suppose that the sums are promoted every 128 terms.
    """
    ours, correlations = finite(got.astype(np.float64) - expected.value), list[float]()
    for errors in chain_errors(given, budget, found.advice == LONG_CHAIN):
        errors = errors.reshape(got.shape)
        as_chain = judge(got, expected._replace(value=expected.value + errors), budget, False)
        if as_chain.verdict == "pass":
            return as_chain._replace(verdict="inconclusive", advice=LONG_CHAIN) if found.scores.rough else as_chain
        correlations.append(float(np.vdot(ours, errors) / (np.linalg.norm(ours) * np.linalg.norm(errors) or 1)))
    # Chains of other lengths lose some of the same bits, as a fault would not.
    if correlations and found.advice == LONG_CHAIN and max(correlations) < _LEAST_CORRELATION:
        return found._replace(verdict="fail", advice=None)
    return found
