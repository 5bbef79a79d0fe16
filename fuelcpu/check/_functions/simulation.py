"""Propagates each op's allowance through the ops that follow, by running the function with errors of that size.

A formula for each op would have to treat errors as independent, which they are not after one product or norm.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Buffer, Node
from fuelcpu._core.dtypes import Array
from fuelcpu.check._arguments import Arguments, finite, has_floats, is_float
from fuelcpu.check._functions.machine import Machine, assembled, is_conversion, results_of
from fuelcpu.check._functions.noise import Noise, compact, round_randomly
from fuelcpu.check._functions.reading import Function
from fuelcpu.check._judge.scoring import serial_extra
from fuelcpu.check._rules.arithmetic import Budget, Expectation, Profile
from fuelcpu.check._rules.expectations import expectations
from fuelcpu.check._rules.pieces import Piece
from fuelcpu.check._rules.products import chain_errors

_DEVIATION, _SHARED = 0.3, 0.15  # An element's own noise and the shared noise, as fractions of the op's allowance.
_SAMPLE, _TYPICAL_OF_A_BOUND = 1024, 0.4


def _only_moves(node: Node) -> bool:
    op, floats = node.op, {x.form.dtype for x in node.reads + results_of(node) if has_floats(x.form.dtype)}
    return op.moves and len(floats) < 2


def _is_exact(node: Node) -> bool:
    """Whether the node's result needs no rounding, once its operands have been rounded."""
    if node.name in ("cast", "numpy.astype"):
        return bool(np.can_cast(node.reads[0].form.dtype, node.results[0].form.dtype))
    return node.op.exact and (node.name != "index_select" or len(node.reads) == 2)


def _arithmetic_inputs(nodes: list[Node]) -> set[Buffer]:
    """Returns the buffers that some op does arithmetic on.

    The others get only a final rounding, which is allowed for.
    """
    used = set[Buffer]()
    for node in reversed(nodes):
        if not _only_moves(node) or any(x.buffer in used for x in results_of(node)):
            used.update(x.buffer for x in node.reads)
    return used


def _with_drift(expected: Expectation, budget: Budget) -> Array:
    """Returns the allowances. Sums of equal terms drift one way, so all are widened if two sampled elements drift."""
    assert expected.allowance
    allowance = np.broadcast_to(expected.allowance(budget), expected.value.shape)
    if not (expected.replays and allowance.size):
        return allowance
    places = [
        tuple(map(int, np.unravel_index(at, allowance.shape))) for at in (allowance.size // 2, allowance.size - 1)
    ]
    growth = min(serial_extra(expected, budget, at, allowance[at]) / allowance[at] for at in places)
    return allowance * (1 + growth) if 0.5 < growth < np.inf else allowance


def _shared_error(expected: Expectation, budget: Budget, allowance: Array) -> float:
    """Returns the relative error that all of a result's elements may share.

    Rounding to nearest has no bias, so narrow intermediates do not count.
    """
    assert expected.allowance
    if budget.h and budget.dtype.itemsize > 1:
        unbiased = budget._replace(profile=replace(budget.profile, narrow_intermediates=False))
        allowance = np.broadcast_to(expected.allowance(unbiased), allowance.shape)
    some = slice(None, None, allowance.size // _SAMPLE | 1)
    ratios = allowance.flat[some] / np.abs(expected.value.flat[some])
    median = np.median(ratios[np.isfinite(ratios)]) if np.isfinite(ratios).any() else 0
    return min(_SHARED * float(median), 0.01) + 2 * budget.u


class Simulation:
    """Runs a function with random errors of the size that each op is allowed.

    The constructor runs the function once with nothing rounded, and measures each op's allowance. `values` has that
    run's results, and then the arguments that the function writes. Each call of `run` is one run with errors.
    """

    def __init__(self, function: Function, profile: Profile, lenient: bool = False, chain: int | None = None) -> None:
        """`chain` is an index in `Budget.units`. With it, fp8 products err as on that unit without promotion to f32."""
        self._chain, self.losses = chain, dict[int, Array]()
        self.function, self._profile, self._lenient = function, profile, lenient
        self._used, self._noises = _arithmetic_inputs(function.nodes), dict[tuple[int, int], Noise]()
        machine = Machine(function)
        for at, node in enumerate(function.nodes):
            given = machine.call(node)
            if isinstance(given, Arguments) and not (_is_exact(node) or is_conversion(given)):
                machine.store(assembled(node, self._measured(at, machine.in_pieces(node, given))))
            else:
                machine.store(machine.computed(node, given))
        self.values = machine.finish()

    def _measured(self, at: int, parts: Iterator[Piece]) -> Iterator[tuple[Piece, list[Array]]]:
        """Yields each piece of the node at `at` with its expected values, and records the node's noise."""
        forms = [x.form for x in results_of(self.function.nodes[at])]
        for piece in parts:
            budget = Budget(
                self._profile, piece.given.dtype, self._lenient, forms[0].dtype if has_floats(forms[0].dtype) else None
            )
            found = expectations(piece.given.widened(), self._profile)
            for index, (expected, form) in enumerate(zip(found, forms, strict=True)):
                if expected.allowance:
                    expected = expected._replace(**expected.overrides(budget))
                    # An allowance that was measured lies further out among the errors than a bound does.
                    sharpness = min(expected.max_rms / _TYPICAL_OF_A_BOUND, 1) if expected.replay else 1
                    allowance = sharpness * _with_drift(expected, budget)
                    if (at, index) not in self._noises:
                        shared = _shared_error(expected, budget, allowance)
                        self._noises[at, index] = Noise(np.zeros(form.shape, np.uint16), shared)
                    own = np.where(np.isfinite(expected.value), _DEVIATION * allowance, 0)
                    if form.dtype.itemsize == 8:  # Its rounding is too fine to be shown on a grid.
                        own = own + budget.u * np.abs(finite(expected.value))
                    self._noises[at, index].deviations[piece.place(form.shape)] = compact(own)
            values = [expected.value for expected in found]
            for errors in (
                () if self._chain is None else islice(chain_errors(piece.given, budget), self._chain, self._chain + 1)
            ):
                losses = self.losses.setdefault(at, np.zeros(forms[0].shape, np.float32))
                losses[piece.place(losses.shape)] = errors = errors.reshape(values[0].shape)
                values[0] = values[0] + errors
            yield piece, values

    def _with_rounded_numbers(self, given: Any, share: float) -> Any:
        """Moves each scalar operand by `share` times the error of rounding it to the arrays' dtype.

        A library may round a scalar in that way, or keep it in the working type.
        """
        if not isinstance(given, Arguments) or not given.definition.elementwise or given.definition.exact:
            return given
        numbers = {name: x for name, x in given.items() if isinstance(x, float) and given.definition.roles[name]}
        errors = {name: float(finite(ops.cast(np.array(x), given.dtype)) or x) - x for name, x in numbers.items()}
        return given.changed(**{name: numbers[name] + share * np.nan_to_num(x).item() for name, x in errors.items()})

    def run(self, seed: int, gain: float = 1) -> list[Array]:
        """Runs the function with errors of `gain` times their likely size. With 0, intermediates are only rounded."""
        machine, last = Machine(self.function, rng := np.random.default_rng(seed)), dict[int, Array]()
        changed = {node.written.buffer for node in self.function.nodes if node.written}
        for at, node in enumerate(self.function.nodes):
            given = self._with_rounded_numbers(machine.call(node), rng.choice([-1, 1]) if gain else 1)
            arrays = machine.computed(node, given)
            if at in self.losses:
                arrays[0] += self.losses[at]
            for index, (array, value) in enumerate(zip(arrays, results_of(node), strict=True)):
                if gain and (noise := self._noises.get((at, index))):
                    noise.disturb(array, gain, rng)
                dtype = value.form.dtype
                if not is_float(array) or dtype.itemsize == 8 or _is_exact(node) or value.buffer not in self._used:
                    continue
                if value.buffer not in changed:
                    last |= {place: array.copy() for place, x in enumerate(self.function.results) if x == value}
                if gain:
                    round_randomly(array, dtype, gain, rng)
                else:
                    array[...] = ops.cast(array, dtype)
            machine.store(arrays)
        return [last.get(place, array) for place, array in enumerate(machine.finish())]
