"""Symbolic sizes and views, against Python's integers and NumPy's views."""

import itertools
import operator
import random

import numpy as np
import pytest

from fuelcpu._core import views
from fuelcpu._core.sizes import Symbols, always_at_least, always_equal, sample_of

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
GRID = [*itertools.product([2, 3, 4, 7, 12, 33], repeat=2)]


def random_formula(seed):
    def formula(*sizes):
        rng, values = random.Random(seed), [*sizes, 1, 2, 3, -2, 8]
        for _ in range(5):
            values.append(rng.choice(ARITHMETIC)(rng.choice(values[:2] + values[7:]), rng.choice(values)))
        return (*values[7:],)

    return formula


@pytest.mark.parametrize("seed", range(300))
def test_a_formula_is_right_wherever_its_guards_hold(seed):
    formula, symbols = random_formula(seed), Symbols((7, 12))
    try:
        traced = formula(*symbols.sizes)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            formula(7, 12)
        return
    evaluate = symbols.evaluator(traced)
    assert evaluate(7, 12) == sample_of(traced) == formula(7, 12)
    for sizes in GRID:
        if values := evaluate(*sizes):
            assert values == formula(*sizes) == symbols.reader(sizes)(traced)
            assert values[0] >= values[1] or not always_at_least(*traced[:2])


def test_only_what_may_differ_is_guarded():
    symbols = Symbols((6, 6, 1, 9))
    a, same, one, b = symbols.sizes
    assert (a is same, one, a * b > 3, always_equal(a * b * 4 // (2 * b), a + a)) == (True, 1, True, True)
    assert a < b
    evaluate = symbols.evaluator([a * b])
    assert evaluate(2, 2, 1, 50) == (100,)
    assert [evaluate(*sizes) for sizes in [(2, 3, 1, 50), (2, 2, 2, 50), (1, 1, 1, 50), (9, 9, 1, 6)]] == [None] * 4


def test_taking_the_number_pins_it():
    symbols = Symbols((6, 9))
    assert len(range(symbols.sizes[0])) == 6
    assert [symbols.evaluator([0])(*sizes) for sizes in [(6, 20), (7, 9)]] == [(0,), None]


def geometry(array, base):
    """Without the strides of axes of size 1, and in bytes from the base."""
    steps = tuple(step * (size > 1) for size, step in zip(array.shape, array.strides, strict=True))
    return views.View(array.shape, steps, array.ctypes.data - base.ctypes.data)


def elements(view, base):
    return np.lib.stride_tricks.as_strided(base.ravel()[view.offset // base.itemsize :], view.shape, view.strides)


@pytest.mark.parametrize("seed", range(200))
def test_views_are_numpys(seed):
    rng, base = random.Random(seed), np.arange(360).reshape(3, 4, 5, 6)
    bounds = [None, None, None, -9, -2, 0, 1, 3, 9]
    index = [
        rng.choice([-1, None, *[slice(*rng.choices(bounds, k=2), rng.choice([None, 2, -1]))] * 5]) for _ in range(3)
    ]
    array = base.transpose(rng.sample(range(4), 4) if seed % 2 else range(4))
    view, array = views.indexed(geometry(array, base), index), array[(*index,)]
    assert np.array_equal(elements(view, base), array)
    for shape in [(-1,), (-1, array.shape[-1]), (*array.shape[:-1], 1, -1)] if array.size else []:
        strides = views.reshaped_strides(view, shape := views.resolved_shape(view.shape, shape))
        assert (strides is not None) == np.shares_memory(array.reshape(shape), base)
        if strides is not None:
            assert np.array_equal(elements(views.View(shape, strides, view.offset), base), array.reshape(shape))
