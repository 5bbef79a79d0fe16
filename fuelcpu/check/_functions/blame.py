"""Finds the op of a function that best explains a wrong result, by injecting common bugs into each op in turn."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Node
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelError
from fuelcpu.check._arguments import Arguments, finite, is_float, wide
from fuelcpu.check._functions.machine import Machine, is_conversion, results_of
from fuelcpu.check._functions.reading import Function
from fuelcpu.check._judge.diagnosis import Evidence
from fuelcpu.check._judge.variants import rescaled, tf32_variants, variants
from fuelcpu.check._rules.arithmetic import ulp

_SCALE_STEP = 0.02
# Thresholds for the fraction of the errors that a fault explains. A fault with `any_size` never counts as certain.
_WEAK, _CONVINCING, _CERTAIN = 0.25, 0.8, 0.985
_SUMMED_AXIS = {"linear": ("x", -1), "matmul": ("a", -1), "conv2d": ("x", 1)}
_TAILS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class _Fault(NamedTuple):
    """A bug to inject into one op. `results` computes what the op would give with it."""

    cause: str
    results: Callable[[], list[Array]]
    any_size: bool = False
    """Whether the fault's size is unknown, so that only the direction in which it moves the result counts."""
    stronger: Iterable["_Fault"] = ()
    """Larger versions of the fault, to try in turn for as long as the fit improves."""


def _label(function: Function, at: int) -> str:
    node, steps = function.nodes[at], [x for x in function.nodes if not x.call.op.moves]
    return f"{node.name}, op {steps.index(node) + 1} of {len(steps)}" if node in steps else node.name


def last_op(function: Function, index: int) -> str:
    """Returns the label of the op that does the last arithmetic on the result at `index`."""
    buffers = {(function.results + function.written)[index].buffer}
    for at, node in reversed([*enumerate(function.nodes)]):
        if any(x.buffer in buffers for x in results_of(node)):
            if not (node.op.moves or node.name == "cast") or not at:
                return _label(function, at)
            buffers |= {x.buffer for x in node.reads}
    return function.name


class _Errors:
    """The device's errors in the failing rows and columns, in units of their allowances."""

    def __init__(self, seen: Evidence, allowance: Array) -> None:
        self._columns = seen.value.shape[-1] if seen.value.ndim else 1
        failing, self._value = (x.reshape(-1, self._columns) for x in (seen.failing, finite(seen.value)))
        # Where few elements fail outright, all the others may still be off.
        rows, columns = (x if x.any() and x.mean() < 0.5 else x | True for x in (failing.any(1), failing.any(0)))
        self._where = np.ix_(rows, columns if failing.sum() > 2 * columns.sum() else columns | True)
        scale = (allowance + ulp(wide(seen.value), seen.got.dtype)).reshape(failing.shape)[self._where]
        self._scale = np.maximum(scale, np.median(scale) / 4)
        self._errors = self._moved(seen.got)
        self._total = float((self._errors**2).sum()) or 1.0

    def _moved(self, other: Array) -> Array:
        return finite((finite(other).reshape(-1, self._columns) - self._value)[self._where] / self._scale)

    def fit(self, other: Array, any_size: bool) -> tuple[float, float]:
        """Returns the fraction of the squared errors that a faulty result explains, and the fault's best scale."""
        moved = self._moved(other)
        along, lengths = (moved * self._errors).sum(1), (moved * moved).sum(1)
        size = float(along.sum() / (lengths.sum() or 1))
        if not any_size:
            return float(2 * along.sum() - lengths.sum()) / self._total, size
        by_rows = float(finite(along**2 / lengths).sum()) / self._total - 2 / moved.shape[1]
        return 0.98 * max(size * float(along.sum()) / self._total, 0.95 * by_rows), size


def _without_tail(given: Arguments, count: int) -> Arguments:
    """Returns the call with the last `count` terms of each sum set to zero."""
    name, axis = _SUMMED_AXIS.get(given.op) or ("x", np.ravel(given["axis"] if given["axis"] is not None else -1)[-1])
    np.moveaxis(x := np.array(given[name]), axis, -1)[..., -count:] = 0
    return given.changed(**{name: x})


def _faults(machine: Machine, node: Node, given: Arguments, right: list[Array]) -> Iterator[_Fault]:
    """Yields the faults to try on one op, whose correct results are `right`."""

    def instead(cause: str, other: Arguments, **traits: Any) -> _Fault:
        return _Fault(cause, partial(machine.computed, node, other), **traits)

    def altered(cause: str, change: Callable[[Array], Any], any_size: bool = False) -> _Fault:
        return _Fault(cause, lambda: [np.array(change(right[0]), np.float64), *right[1:]], any_size)

    yield from (instead(*variant) for variant in variants(given))
    if not (is_float(right[0]) and right[0].size) or is_conversion(given):
        return
    for name, x in given.items() if not given.definition.costly else ():
        if is_float(x) and x.shape == right[0].shape:
            yield altered(f"it is left out: its {name} goes on unchanged", lambda _, x=x: x)  # type: ignore[misc]
    if given.op == "attention":
        yield instead("a wrong scale of the scores", rescaled(given, 1 + _SCALE_STEP), any_size=True)
    if given.op in _SUMMED_AXIS or given.op in ("sum", "mean"):
        longer = (instead(f"a dropped tail, of about {count} terms", _without_tail(given, count)) for count in _TAILS)
        yield instead("a dropped tail", _without_tail(given, 1), stronger=longer)
    if not given.definition.exact:
        yield altered("a wrong scale", lambda y: y * (1 + _SCALE_STEP), True)
    if given.dtype.itemsize > 2 and not given.definition.exact:
        yield from (altered(f"its result is rounded to {x}", partial(ops.cast, dtype=x)) for x in ("bf16", "f16"))
        yield from (instead(*variant) for variant in tf32_variants(given))


def blame(function: Function, index: int, seen: Evidence, allowance: Array) -> tuple[str, bool]:
    """Returns the best explanation of the wrong result, and whether it accounts for most of the errors."""
    errors, machine = _Errors(seen, allowance), Machine(function)
    best = (_WEAK, f"{last_op(function, index)}, or one before it: no known fault of one op fits")

    shares: dict[int, float] = {}

    def tried(at: int, fault: _Fault) -> tuple[float, float]:
        nonlocal best
        try:
            (rest := machine.fork()).store(fault.results())
            share, size = errors.fit(rest.finish()[index], fault.any_size)
        except FuelError:  # The fault made a later op refuse its operands.
            return 0, 0
        shares[at] = max(shares.get(at, 0), share)
        if share > best[0] + 0.005:
            hedge = f", which explains {share:.0%} of the errors" * (share < _CONVINCING)
            best = share, f"{_label(function, at)}: {fault.cause}{hedge}"
        return share, size

    for at, node in enumerate(function.nodes):
        right = machine.computed(node, given := machine.call(node))
        for fault in _faults(machine, node, given, right) if isinstance(given, Arguments) else ():
            share, size = tried(at, fault)
            for stronger in fault.stronger if share > 0 and 0.5 < size < 1.5 else ():
                before, (share, _) = share, tried(at, stronger)
                if share <= before:
                    break
            if best[0] > _CERTAIN:
                return best[1], True
        machine.store(right)
    share, cause = best
    rivals = [_label(function, at) for at, other in shares.items() if other > max(share - 0.005, _WEAK)]
    if rivals := [label for label in rivals if not cause.startswith(label)]:
        cause += f". As good a fit: {'; '.join(rivals[-3:])}"
    return cause, share > _CONVINCING
