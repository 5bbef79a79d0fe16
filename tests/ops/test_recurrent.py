import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, guarded

CELLS = [("lstm", {}), ("gru", {}), ("gru", {"reset_first": True})]
each_cell = pytest.mark.parametrize(("name", "options"), CELLS, ids=["lstm", "gru", "gru-reset-first"])


def operands(name, dtype, length, batch, hidden, directions):
    new, columns = Inputs(dtype, hidden), hidden * (4 if name == "lstm" else 3)
    weights = [new(directions, columns, width, scale=width**-0.5) for width in (5, hidden)]
    states = [new(directions, batch, hidden) for _ in range(2 if name == "lstm" else 1)]
    biases = new(directions, columns), new(directions, columns)
    return [new(length, batch, 5), *weights, *biases, *states, new.indices(length + 1, batch)]


@pytest.mark.emulated
@each_cell
@pytest.mark.parametrize("dtype", FLOATS)
def test_ragged_rows_with_states_in_both_directions(name, options, dtype, isa):
    for length, batch, hidden, directions, reverse in [(4, 3, 1, 2, False), (3, 2, 21, 1, True), (2, 50, 33, 2, False)]:
        given = operands(name, dtype, length, batch, hidden, directions)
        results = getattr(ops, name)(*map(guarded, given), reverse, **options)
        packed = getattr(ops, name)(*given[:2], ops.pack(given[2]), *given[3:], reverse, **options)
        expected = getattr(reference, name)(*given, reverse, **options)
        for ours, same, exact in zip(results, packed, expected, strict=True):
            assert_close(ours, exact, slack=32)
            assert_same_bits(same, ours)


@each_cell
@pytest.mark.parametrize("directions", [1, 2])
def test_a_row_has_the_same_bits_alone_and_on_any_threads(name, options, directions, isa):
    given = operands(name, "f32", 6, 20, 150, directions)
    given[1], given[3] = None, None
    given[0] = Inputs("f32")(6, 20, given[2].shape[0] * given[2].shape[1])
    fuelcpu.set_num_threads(1)
    whole = getattr(ops, name)(*given, **options)
    for threads in (2, 3, 6):
        fuelcpu.set_num_threads(threads)
        for rows in (slice(None), slice(7, 8)):
            part = [given[0][:, rows], *given[1:5], *(state[:, rows] for state in given[5:-1]), given[-1][rows]]
            for ours, theirs in zip(getattr(ops, name)(*part, **options), whole, strict=True):
                assert_same_bits(ours, np.ascontiguousarray(theirs[:, rows]))


def test_no_steps_leave_the_states_as_they_were():
    given = operands("lstm", "f32", 0, 2, 9, 1)
    y, h, c = ops.lstm(*given)
    assert (y.shape, h.tolist(), c.tolist()) == ((0, 2, 9), given[5].tolist(), given[6].tolist())


@pytest.mark.parametrize(
    ("at", "wrong", "message"),
    [
        (7, np.array([4, 0]), "lengths"),
        (7, np.array([-1, 0]), "lengths"),
        (5, np.zeros((2, 3, 9), np.float32), "h0 has shape"),
        (2, np.zeros((2, 27, 9), np.float32), "w_hh has shape"),
        (1, np.zeros((2, 36, 5)), "w_ih has dtype"),
    ],
)
def test_refusals(at, wrong, message):
    given = operands("lstm", "f32", 3, 2, 9, 2)
    given[at] = wrong
    with pytest.raises(FuelError, match=message):
        ops.lstm(*given)
