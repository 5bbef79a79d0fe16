"""Compares a product with those that a GPU would give."""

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

_MOST_SPLITS, _LEAST_LIKENESS = 8, 0.2


def _ways(factors: Factors, gpu: str) -> Iterator[tuple[str, Callable[..., Array]]]:
    tiles = -(-factors.left.shape[-1] // PROMOTED_TERMS)
    is_short = EMULATED[gpu][short_name(factors.left.dtype)].is_short
    for splits in range(1, min(_MOST_SPLITS, tiles) + 1):
        for every in (PROMOTED_TERMS, None) if is_short and tiles > splits else (None,):
            words = f", promoted every {every} terms" * bool(every) + f", with k split {splits} ways" * (splits > 1)
            way = partial(emulate_matmul, gpu=gpu, promote_every=every, split_k=splits)
            yield words, way
            if factors.addend.any():
                yield f"{words}, with the bias added last", lambda a, b, c, way=way: way(a, b) + c.astype(np.float32)  # type: ignore[misc]


def _gives(way: Callable[..., Array], factors: Factors, got: Array) -> bool:
    """In ever larger bands of columns, since most ways soon differ."""
    addend, start = np.broadcast_to(factors.addend, got.shape), 0
    while start < got.shape[-1]:
        band = slice(start, start := 2 * start + 8)
        ours = way(factors.left, factors.right[..., band], addend[..., band]).astype(got.dtype)
        if not np.array_equal(ours.astype(np.float32), got[..., band].astype(np.float32), equal_nan=True):
            return False
    return True


def same_bits(given: Arguments, got: Array, profile: Profile) -> str | None:
    """Says how the profile's GPU gets exactly this result, if it does."""
    if profile.gpu not in EMULATED or given.op == "conv2d" or not (factors := factors_of(given)):
        return None
    if short_name(factors.left.dtype) not in EMULATED[profile.gpu] or got.size != np.prod(factors.shape):
        return None
    try:
        ways = _ways(factors, profile.gpu)
        how = next((words for words, way in ways if _gives(way, factors, got.reshape(factors.shape))), None)
    except FuelTypeError:  # The unit does not mix these types.
        return None
    return None if how is None else f"it has exactly the bits of the {profile.gpu}'s matrix unit{how}"


def as_long_chain(given: Arguments, got: Array, expected: Expectation, budget: Budget, found: Judgement) -> Judgement:
    """A second look at a result that errs more than sums of fp8 do when they are promoted."""
    ours, likenesses = finite(got.astype(np.float64) - expected.value), list[float]()
    for errors in chain_errors(given, budget, found.advice == LONG_CHAIN):
        errors = errors.reshape(got.shape)
        as_chain = judge(got, expected._replace(value=expected.value + errors), budget, False)
        if as_chain.verdict == "pass":
            return as_chain._replace(verdict="inconclusive", advice=LONG_CHAIN) if found.scores.rough else as_chain
        likenesses.append(float(np.vdot(ours, errors) / (np.linalg.norm(ours) * np.linalg.norm(errors) or 1)))
    # Chains of other lengths lose some of the same bits, as a fault would not.
    if likenesses and found.advice == LONG_CHAIN and max(likenesses) < _LEAST_LIKENESS:
        return found._replace(verdict="fail", advice=None)
    return found
