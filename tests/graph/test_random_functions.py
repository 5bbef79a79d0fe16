"""Seeded random functions with views, aliases, writes, state and containers, called compiled and eager in step."""

import collections
import dataclasses

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops
from tests.graph.test_soundness import described


@dataclasses.dataclass
class Box:
    first: object
    rest: object


class Model:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.state, self.h = np.zeros((2, 6, 4), np.float32), np.zeros(4, np.float32)
        self.w, self.bias = np.eye(4, dtype=np.float32)[rng.permutation(4)], rng.integers(-2, 3, 4).astype(np.float32)
        self.settings = {"gain": 2.0}


def scratch(m, a, b, n):
    total = np.ones(a.shape, np.float32)
    total += a
    return total


def assign(m, a, b, n):
    a[:, 1:] = b[:, :-1]
    return a


def add_in_place(m, a, b, n):
    a -= b
    return a


def remember(m, a, b, n):
    m.h = ops.maximum(m.h, a[0])
    return a + m.h


# Every value is [rows, 4] and holds small integers, so that any order of arithmetic gives the same bits.
PURE = [
    lambda m, a, b, n: a + b,
    lambda m, a, b, n: ops.clamp(a * b, -9, 9),
    lambda m, a, b, n: ops.relu(a) - 1,
    lambda m, a, b, n: ops.linear(a, m.w),
    lambda m, a, b, n: ops.relu(ops.linear(a, m.w) + m.bias),
    lambda m, a, b, n: a @ m.w + b[0],
    lambda m, a, b, n: a * m.settings["gain"],
    lambda m, a, b, n: a[::-1],
    lambda m, a, b, n: a[:, ::-1],
    lambda m, a, b, n: a.T.reshape(-1, 4),
    lambda m, a, b, n: a.reshape(-1)[::-1].reshape(-1, 4),
    lambda m, a, b, n: ops.concat([a, b])[1 : len(a) + 1],
    lambda m, a, b, n: a - b.max(),
    lambda m, a, b, n: a + b[0, 1],
    lambda m, a, b, n: ops.where((a > 0) & (b != 1), a, b),
    lambda m, a, b, n: ops.neg(a, out=b),
    lambda m, a, b, n: a.copy(),
    lambda m, a, b, n: ops.linear(a, m.w, out=b),
    lambda m, a, b, n: ops.maximum(ops.abs(a), b, out=a),
    lambda m, a, b, n: ops.write_slice(a, b[-1:, :2], (0, n)),
    lambda m, a, b, n: m.state[0, : len(a)],
    lambda m, a, b, n: ops.sub(a, m.state[1, : len(a)], out=m.state[0, : len(a)]),
    lambda m, a, b, n: a + ops.neg(m.bias),
    lambda m, a, b, n: ops.write_slice_rotating(m.state[1], a, n + 1)[: len(a)],
    lambda m, a, b, n: a if len(a) > 2 else b,
    lambda m, a, b, n: ops.write_rows(a, b[:1], np.array([len(a) - 1])),
    lambda m, a, b, n: a.astype("i4").astype("f4"),
    lambda m, a, b, n: a + ops.index_select(m.w, n),
    scratch,
]
# These keep a function from being replayed, or from having one plan for every n.
AWKWARD = [lambda m, a, b, n: a * n, lambda m, a, b, n: a + np.sign(m.state[0, 0]), assign, add_in_place, remember]


def random_function(seed, model):
    rng = np.random.default_rng(seed)
    choices = PURE + AWKWARD * (seed % 4 == 0)
    program = [(choices[rng.integers(len(choices))], rng.geometric(0.6), rng.integers(99)) for _ in range(12)]
    returned = rng.integers(99, size=2)

    def function(x, rest, n):
        values = [x, rest["y"], rest["box"].first]
        for step, back, pick in program:
            values.append(step(model, values[-min(back, len(values))], values[pick % len(values)], n))
        first, second = (values[at % len(values)] for at in returned)
        return Box(values[-1], collections.OrderedDict(pair=(first, [second[0]])))

    return function


def calls(seed, prepare):
    model, rng = Model(seed), np.random.default_rng(seed)
    function = prepare(random_function(seed, model))
    for _ in range(8):
        rows = rng.choice([2, 2, 3])
        base = rng.integers(-3, 4, (3, 6, 4)).astype(np.float32)
        x, y, z = base[:, :rows]
        y = [y, y, y, x, base[0, 1 : rows + 1], base[1, ::2][:rows], model.state[0, :rows]][rng.integers(7)]
        model.settings["gain"] = -1.0 if rng.random() < 0.1 else model.settings["gain"]
        result = function(x, {"y": y, "box": Box(z, None)}, int(rng.integers(3)))
        yield described([result, base, model.state, model.h])
        result.first[...] = 5
        yield described([result, base, model.state])


@pytest.mark.filterwarnings("ignore:fuelcpu.compile")
@pytest.mark.parametrize("seed", [*range(200), 283])
def test_compiled_is_eager(seed):
    try:
        for got, expected in zip(calls(seed, fuelcpu.compile), calls(seed, lambda f: f), strict=True):
            assert str(got).replace("-0.0", "0.0") == str(expected).replace("-0.0", "0.0")
    except fuelcpu.graph.TracingError:
        assert seed % 4 == 0
