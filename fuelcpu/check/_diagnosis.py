"""Where a wrong result's failures cluster, and which known fault would explain them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fuelcpu import reference
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu.check._arguments import Arguments, finite, is_float, wide
from fuelcpu.check._arithmetic import PROFILES, Budget, Expectation, ulp
from fuelcpu.check._judge import Judgement, score
from fuelcpu.ops._registry import OPS

_OTHER_GELU = {"gelu_tanh": "gelu_erf", "gelu_erf": "gelu_tanh"}
_TILES = (128, 64, 32, 16, 8, 4)


def _axis_names(op: str, rank: int) -> Sequence[str]:
    if rank == 4 and op and OPS[op].family == "attention":
        return "example", "head", "position", "channel"
    if rank == 4 and op in ("conv_transpose2d", "conv2d_backward_input", "max_pool2d", "conv2d"):
        return "example", "channel", "row", "column"
    return (
        [*(f"axis {axis} index" for axis in range(rank - 2)), "row", "column"][-rank:]
        if rank > 1
        else ["element"] * rank
    )


def clusters(op: str, failing: Array) -> list[str]:
    found, total = [], int(failing.sum())
    for axis, name in enumerate(_axis_names(op, failing.ndim)) if total else ():
        size = failing.shape[axis]
        hit = np.flatnonzero(failing.any(tuple(other for other in range(failing.ndim) if other != axis)))
        first, last = hit[0], hit[-1]
        # A few scattered failures would seem confined along every axis.
        confined = total * np.log(size / (last - first + 1)) > 8 + np.log(size)
        if first < last and total > 7 and (tile := next((t for t in _TILES if len(set(hit % t)) == 1), None)):
            found.append(f"only {name} {first % tile} of every {tile}, as at a tile's edge")
        elif confined and first == last:
            found.append(f"only {name} {first} of {size}" + ", the last" * int(last == size - 1))
        elif confined:
            end = f", the last {size - first}" if last == size - 1 else f", the first {last + 1}" * int(first == 0)
            found.append(f"only {name}s {first} to {last} of {size}{end}")
    return found


def _variants(given: Arguments) -> Iterator[tuple[str, Arguments]]:
    """Calls that are easily taken for this one."""
    if given.op in _OTHER_GELU:
        yield f"the other GELU: it matches {_OTHER_GELU[given.op]}", given.changed(_OTHER_GELU[given.op])
    if other := _OTHER_GELU.get(given.get("activation") or ""):
        yield f"the other GELU: it matches {other}", given.changed(activation=other)
    if "approximate" in given:
        yield "the other GELU", given.changed(approximate="none" if given["approximate"] == "tanh" else "tanh")
    if "interleaved" in given:
        yield "the other RoPE convention", given.changed(interleaved=not given["interleaved"])
    if given.get("bias") is not None and given.op not in ("bias_gelu", "fused_linear"):
        yield "a missing bias", given.changed(bias=None)
    for eps in {0, 1e-5, 1e-6} - {given["eps"]} if "eps" in given else ():
        yield f"another eps: it matches {eps}", given.changed(eps=eps)
    if given.op != "attention":
        return
    if given["sinks"] is not None:
        yield "missing sinks", given.changed(sinks=None)
    (queries, keys), (left, right) = (np.shape(given[name])[2] for name in "qk"), given["window"] or (None, None)
    live = keys if given["k_len"] is None else given["k_len"]
    if np.ndim(live):
        yield "ignored lengths: the padding was attended to", given.changed(k_len=None)
        return
    if queries != live:
        other = "top_left" if given["align"] == "bottom_right" else "bottom_right"
        yield f"a shifted mask: it matches align={other!r}", given.changed(align=other)
    if given["causal"]:
        yield "a shifted mask: each query sees one future key", given.changed(causal=False, window=(left, 1))
        if given["mask"] is None:
            earlier = np.tri(queries, keys, (live - queries) * (given["align"] != "top_left") - 1, bool)
            yield "a shifted mask: no query sees its own key", given.changed(mask=earlier)
    for width in (left + 1, left - 1) if left else ():
        yield f"a shifted mask: it matches a left window of {width}", given.changed(window=(width, right))
    for tail in sorted({live % tile for tile in (16, 64)} - {0, live}) if not given["causal"] else ():
        yield f"a dropped tail: the last {tail} keys are missing", given.changed(k_len=live - tail)


def _dropped_tail(got: Array, expected: Expectation, failing: Array) -> str | None:
    """Looks for the one prefix of their terms that some failing elements all match."""
    assert expected.terms
    places, tails = np.flatnonzero(failing), Counter[int]()
    places = places[:: -(-len(places) // min(expected.replays or 32, 32))]
    for at in (tuple(map(int, np.unravel_index(place, got.shape))) for place in places):
        missing, ours = expected.terms(at)[0][::-1].cumsum(), wide(got[at]).reshape(1)
        error = expected.value[at] - ours
        tails.update(np.flatnonzero(np.abs(missing - error) < 0.01 * np.abs(error) + ulp(ours, got.dtype) / 2) + 1)
    tail, votes = min(tails.items(), key=lambda item: (-item[1], item[0]), default=(0, 0))
    return (
        f"a dropped tail: each sum lacks its last {f'{tail} terms' if tail > 1 else 'term'}"
        if votes >= 0.8 * len(places)
        else None
    )


def likely_cause(
    given: Arguments,
    got: Array,
    expected: Expectation,
    budget: Budget,
    found: Judgement,
    value_of: Callable[[Arguments], Array],
) -> str | None:
    value, failing = expected.value, found.scores.ratios > 1
    # A sample is enough to tell the explanations apart.
    some = slice(None, None, max(got.size >> 18, 1) | 1)
    ours, right = (finite(x.ravel()[some]) for x in (got, value))
    rounding = ulp(ours, got.dtype) if is_float(got) else 0

    def distance(candidate: Array) -> float:
        return float(np.maximum(np.abs(ours - finite(candidate.ravel()[some])) - rounding / 2, 0).sum())

    def explained_by(candidate: Array) -> bool:
        return distance(candidate) < 0.2 * distance(value)

    def allowed_by(other: Budget) -> bool:
        assert expected.allowance
        sampled = np.broadcast_to(expected.allowance(other), got.shape).ravel()[some]
        return score(
            got.ravel()[some], expected._replace(value=value.ravel()[some]), sampled, other.profile.flush_subnormals
        ).holds

    if got.ndim > 1 and explained_by(value.swapaxes(-1, -2)):
        return "a transposed result"
    if (
        failing.any()
        and len(stuck := np.unique(wide(got[failing][:4096]))) == 1
        and len(np.unique(value[failing][:4096])) > 3
    ):
        return f"elements that were never written: every wrong one is {stuck[0]}"
    if not is_float(got):
        return None
    unrounded = finite(np.ravel(given["x"])[some]) if given.op == "cast" else right
    shortfall = (np.sign(unrounded) * (unrounded - ours) / rounding)[right != 0]
    if len(shortfall) > 15 and 0.3 < np.median(shortfall) < 0.7 and np.mean(np.abs(shortfall - 0.5) < 1) > 0.75:
        return "truncation: the last rounding goes toward zero"
    for cause, variant in _variants(given):
        if explained_by(value_of(variant)):
            return cause
    if expected.terms and failing.any() and (tail := _dropped_tail(got, expected, failing)):
        return tail
    if abs((factor := ours @ right / (right @ right or 1)) - 1) > 1e-3 and explained_by(factor * value):
        return f"a wrong scale: it is {factor:.5g} times the expected result"
    for narrow in ("bf16", "f16") if got.itemsize > 2 and expected.allowance else ():
        if np.array_equal(ours, reference.cast(ours, narrow)):
            return f"a narrower type: every value is a {narrow}. If that is the result's type, pass it uncast"
    if not expected.allowance:
        return None
    if allowed_by(budget._replace(profile=PROFILES["tensor_core"])):
        return 'narrow intermediates or a truncating accumulator: it passes under profile="tensor_core"'
    if allowed_by(budget._replace(profile=replace(budget.profile, tf32=True))):
        return 'TF32: it passes under profile="tf32"'
    if any(allowed_by(budget._replace(accumulator=as_dtype(narrow))) for narrow in ("f16", "bf16")):
        return "perhaps a narrow accumulator: the errors are no larger than those of sums kept in 16 bits"
    return None
