"""Seeded random functions with views, aliases, writes, state and containers, called compiled and eager in step."""

import collections
import dataclasses

import numpy as np
import pytest

from fuelcpu import ops
from tests.graph.test_soundness import described
from tests.harness import replayed

W, BIAS = np.eye(4, dtype=np.float32)[[2, 0, 3, 1]], np.float32([1, -2, 0, 2])


@dataclasses.dataclass
class Box:
    first: object
    rest: object


class Model:
    def __init__(self):
        self.state = np.zeros((2, 6, 4), np.float32)
        self.settings = {"gain": 2.0}


def scratch(m, a, b, n):
    total = ops.contiguize(np.ones(a.shape, np.float32))
    total += a
    return total


def assign(m, a, b, n):
    a[:, 1:] = b[:, :-1]
    return a


def add_in_place(m, a, b, n):
    a -= b
    return a


# Every value is [rows, 4] and holds small integers, so that any order of arithmetic gives the same bits.
STEPS = [
    lambda m, a, b, n: a + b,
    lambda m, a, b, n: ops.clamp(a * b, -9, 9),
    lambda m, a, b, n: ops.relu(a) - 1,
    lambda m, a, b, n: ops.linear(a, W),
    lambda m, a, b, n: ops.relu(ops.linear(a, W) + BIAS),
    lambda m, a, b, n: a @ W + b[0],
    lambda m, a, b, n: a * m.settings["gain"],
    lambda m, a, b, n: a[::-1],
    lambda m, a, b, n: a[:, ::-1],
    lambda m, a, b, n: a.T.reshape(-1, 4),
    lambda m, a, b, n: a.reshape(-1)[::-1].reshape(-1, 4),
    lambda m, a, b, n: ops.concat([a, b])[1 : a.shape[0] + 1],
    lambda m, a, b, n: a - b.max(),
    lambda m, a, b, n: a + b[0, 1],
    lambda m, a, b, n: ops.where((a > 0) & (b != 1), a, b),
    lambda m, a, b, n: ops.neg(a, out=b),
    lambda m, a, b, n: a.copy(),
    lambda m, a, b, n: ops.linear(a, W, out=b),
    lambda m, a, b, n: ops.maximum(ops.abs(a), b, out=a),
    lambda m, a, b, n: ops.write_slice(a, b[-1:, :2], (0, n)),
    lambda m, a, b, n: m.state[0, : a.shape[0]],
    lambda m, a, b, n: ops.sub(a, m.state[1, : a.shape[0]], out=m.state[0, : a.shape[0]]),
    lambda m, a, b, n: a + ops.neg(BIAS),
    lambda m, a, b, n: ops.write_slice_rotating(m.state[1], a, n + 1)[: a.shape[0]],
    lambda m, a, b, n: a if a.shape[0] > 2 else b,
    lambda m, a, b, n: ops.write_rows(a, b[:1], ops.arange(1, start=a.shape[0] - 1)),
    lambda m, a, b, n: a.astype("i4").astype("f4"),
    lambda m, a, b, n: a + ops.index_select(W, n),
    lambda m, a, b, n: a * a.shape[0] - b[-1],
    lambda m, a, b, n: ops.concat([a[1:], b[:1]]),
    scratch,
    assign,
    add_in_place,
]


def random_function(seed):
    rng = np.random.default_rng(seed)
    program = [(STEPS[rng.integers(len(STEPS))], rng.geometric(0.6), rng.integers(99)) for _ in range(12)]
    returned = rng.integers(99, size=2)

    def function(model, x, rest, n):
        values = [x, rest["y"], rest["box"].first]
        for step, back, pick in program:
            values.append(step(model, values[-min(back, len(values))], values[pick % len(values)], n))
        first, second = (values[at % len(values)] for at in returned)
        return Box(values[-1], collections.OrderedDict(pair=(first, [second[0]])))

    return function


def calls(seed, prepare):
    model, rng = Model(), np.random.default_rng(seed)
    function = prepare(random_function(seed))
    for _ in range(8):
        rows = rng.choice([2, 2, 3, 1, 3])
        base = rng.integers(-3, 4, (3, 6, 4)).astype(np.float32)
        x, y, z = base[:, :rows]
        y = [y, y, y, x, base[0, 1 : rows + 1], base[1, ::2][:rows], model.state[0, :rows]][rng.integers(7)]
        model.settings["gain"] = -1.0 if rng.random() < 0.1 else model.settings["gain"]
        result = function(model, x, {"y": y, "box": Box(z, None)}, np.array(rng.integers(3)))
        yield described([result, base, model.state])
        result.first[...] = 5
        yield described([result, base, model.state])


@pytest.mark.parametrize("seed", [*range(200), 283])
def test_compiled_is_eager(seed):
    for got, expected in zip(calls(seed, replayed), calls(seed, lambda f: f), strict=True):
        assert str(got).replace("-0.0", "0.0") == str(expected).replace("-0.0", "0.0")
