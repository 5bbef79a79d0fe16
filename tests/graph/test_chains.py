"""A chain of formulas must give the very bits of its ops run one by one."""

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops
from fuelcpu._core import native, routines
from fuelcpu.ops._formulas import FORMULAS
from tests.harness import FLOATS, Inputs, assert_same_bits, guarded, poisoned, replayed, wide

SHAPES = [(0,), (1,), (7,), (33,), (511,), (513,), (5, 3), (200, 3), (3, 1100), (2, 3, 67), (70_001,)]


def random_chain(seed, length):
    rng, formulas = np.random.default_rng(seed), [x for x in FORMULAS.values() if not x.predicate]
    links = [(formulas[rng.integers(len(formulas))], rng.integers(1000), rng.random()) for _ in range(length)]

    def function(*inputs, out=None):
        values = [*inputs[::-1], ops.sub(inputs[0], 0.25)]
        for formula, pick, chance in links:
            options = {name: formula.op.samples[0].options[name] for name in formula.scalar_types} | formula.options
            operands = [values[-1], 0.3 if chance < 0.2 else values[pick % len(values)]][: formula.inputs]
            values.append(getattr(ops, formula.op.name)(*operands[:: 1 if pick % 2 else -1], **options))
        return (ops.lt if seed % 4 == 0 else ops.maximum)(values[-1], values[-2], out=out)

    return function


def assert_same_values(got, expected):
    """Which of two NaNs a sum keeps is up to the compiler."""
    numbers = ~np.isnan(wide(expected))
    assert np.array_equal(np.isnan(wide(got)), ~numbers)
    assert_same_bits(got[numbers], expected[numbers])


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seed", range(2 * len(SHAPES)))
def test_a_chain_has_the_eager_bits(seed, dtype, isa):
    new, shape, function = Inputs(dtype, seed), SHAPES[seed % len(SHAPES)], random_chain(seed, 2 + seed % 7)
    inputs = [guarded(x) for x in (new.special(*shape), new(*shape), new(*shape[-1:]), new(*shape[:-1], 1), new())]
    expected, compiled = function(*inputs), replayed(function)
    assert ("chain" in [step.op for step in compiled.plan(*inputs).steps]) == bool(expected.size)
    for threads in (1, 3):
        fuelcpu.set_num_threads(threads)
        assert_same_values(compiled(*inputs, out=guarded(poisoned(expected), writable=True)), expected)


def test_long_and_wide_chains_are_cut_and_may_work_in_place():
    def function(first, *rest):
        terms = [ops.sin(x) for x in rest]
        return ops.add(sum(terms[::-1]) * sum(terms), ops.cos(first), out=first)

    inputs = Inputs("f32")(21, 3000)
    expected, compiled = function(*inputs.copy()), replayed(function)
    assert len(compiled.plan(*inputs).steps) < 35
    assert_same_bits(compiled(*inputs), expected)
    assert_same_bits(inputs[0], expected)


def test_the_door_checks_a_chain():
    with pytest.raises(FuelError, match="min is 2 and max is 1"):
        replayed(lambda x: ops.clamp(-x, 2, 1))(np.ones(3))
    x, call = np.ones(4, np.float32), FORMULAS["neg"].fields("f32", ["f32"])
    valid = {"rank": 1, "shape": [4], "broadcast": [0], "input_dtypes": ["f32"], "length": 1}
    for fields, link in [
        ({}, {"sources": [1]}), ({}, {"sources": [6]}), ({}, {"sources": [12]}), ({}, {"sources": [-2]}),
        ({}, {"tile": 6}), ({"length": 25}, {}), ({"shape": [5]}, {}), ({"input_dtypes": ["f64"], "shape": [2]}, {}),
    ]:  # fmt: skip
        assert native.invoke(routines.CHAIN.packet(valid | fields | {"links": [{"call": call} | link]}), x, x)
    assert native.invoke(routines.CHAIN.packet(valid | {"links": [{"call": call}]}), x, x) is None
    assert x.tolist() == [-1] * 4
