"""A replayed function does what the eager one does, or raises `TracingError`."""

import collections
import copy
import dataclasses
import functools
import gc
import pickle
import sys
import types
import weakref

import numpy as np
import pytest

from fuelcpu import ops
from fuelcpu.dispatch import default_table
from tests.harness import DTYPES, Inputs, assert_same_bits, posix, replayed, run_python

new = Inputs("f32")
ONE = np.ones(2, np.float32)


def described(x):
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype, x.shape, repr(x.tolist())
    if isinstance(x, dict):
        return type(x), [(described(key), described(item)) for key, item in x.items()]
    if isinstance(x, list | tuple | collections.deque):
        return type(x), [*map(described, x)]
    return (type(x).__name__, described(vars(x))) if hasattr(x, "__dict__") else (type(x), repr(x))


def scenario(function):
    """`function(prepare)` uses `prepare(f)` for f, and yields what it sees. Both ways must see the same."""

    def test():
        assert [*map(described, function(replayed))] == [*map(described, function(lambda f: f))]

    return test


def thrice(f, *args):
    for at in range(5):
        yield f(ONE * (at + 3), *args)


@scenario
def test_arguments_that_alias(prepare):
    f = prepare(lambda a, b: ops.mul([ops.add(a, 10, out=a), b][1], 1))
    for pair in (lambda x: (x[::2], x[::2]), lambda x: (x[:3], x[1:4]), lambda x: (x, x), lambda x: (x[:3], x[3:])):
        base = np.arange(6, dtype=np.float32)
        yield f(*pair(base)), base
    yield prepare(lambda a, b: a if a is b else -a)(ONE, ONE)


@scenario
def test_fusion_allows_what_eager_does(prepare):
    w, h = np.eye(4, dtype=np.float32)[::-1] * 2, np.zeros((2, 4), np.float32)
    f = prepare(lambda x, out: ops.relu(ops.linear(x, w), out=out))
    yield f(np.ones((2, 4), np.float32), h).copy()
    yield f(h, h)


@scenario
def test_a_constant_changes_during_the_trace(prepare):
    for make in (lambda: np.empty(2, np.float32), lambda: np.empty((20_000, 2), np.float32)):

        def f(x, make=make):
            buffer = make()
            buffer[:] = 1
            x = ops.add(x, buffer)
            buffer[:] = 10
            return ops.add(x, buffer)[-2:]

        yield from thrice(prepare(f))


@scenario
def test_an_int_is_an_int(prepare):
    table, weights = np.arange(8.0), {"layer0": 2.0, "layer1": 3.0, "layer2": 4.0}

    def guarded(x, n):
        try:
            return x * [1, 2, 3][n]
        except TypeError:
            return x

    for f in [
        lambda x, n: x * weights.get(f"layer{n}", 0), lambda x, n: x * (2 if isinstance(n, int) else 3),
        lambda x, n: x * (2 if type(n) is int else 3), lambda x, n: x * len(str(10**n)), lambda x, n: (x[:n], n + 1),
        lambda x, n: x * (n in {1}), lambda x, n: ops.index_select(table, n + 1), lambda x, n: x * n, guarded,
        lambda x, n: ops.write_slice(x * 1, x[:1] * 5, (n % 2,)) if len(x) < 3 else x * n.bit_length(),
    ]:  # fmt: skip
        f = prepare(f)
        yield [f(x, n) for x in (ONE, np.ones(3, np.float32)) for n in (0, 1, 2, 1)]


@dataclasses.dataclass(frozen=True)
class Settings:
    value: object


@scenario
def test_keys_that_are_equal_but_not_the_same(prepare):
    f = prepare(lambda x, key: (x, repr(key)))
    for wrap in (lambda x: x, Settings, lambda x: {x: 1}, lambda x: frozenset([x]), lambda x: (x,), complex):
        yield [f(ONE, wrap(x)) for x in (1, 1.0, True, 0.0, -0.0, np.float64(0), False, 0)]
    f = prepare(lambda x, zero: 1 / ops.mul(x, zero))
    with np.errstate(divide="ignore"):
        yield f(ONE, 0.0), f(ONE, -0.0)


@scenario
def test_results_keep_their_containers(prepare):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        y: object

    def f(x):
        shared = [x + 1]
        boxes = Settings(-x), collections.OrderedDict(b=x, a=shared), collections.defaultdict(list, {3: shared})
        return *boxes, collections.deque([x * 2]), types.SimpleNamespace(y=Settings([x * 3]), note="a"), bytearray(1)

    f = prepare(f)
    for result in thrice(f):
        yield result
        result[-1][0] = 7
    yield prepare(lambda x: Slotted(-x))(ONE).y, prepare(lambda box: box.value * 2)(Settings(ONE))


@scenario
def test_results_share_memory_as_eager_ones_do(prepare):
    f = prepare(lambda x: (y := -x, y[:1], y, x[1:], np.zeros(2), np.zeros(2), ops.neg(ONE), -x, x[0]))
    for _ in range(2):
        for result in (results := f(x := ONE.copy()))[:-1]:
            result += 7
        yield results, x
    first, second = prepare(lambda x: ((y := ops.concat([x, x]))[:3], y[1:]))(ONE)
    first += 1
    yield second


@pytest.mark.parametrize("width", [32, 40_000])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_change_from_outside_is_never_half_seen(width, sparse):
    w, b, table = np.ones((20, width), np.float32), np.zeros(20, np.float32), np.zeros((9000, 20), np.float32)

    def function(x, rows):
        return ops.linear(x, w, b) + ops.index_select(table, rows) + ops.sum(w, 1)

    f, calls = replayed(function), [(np.ones((n, width), np.float32), np.arange(1, n + 1)) for n in (1, 2)]
    before = [function(*x).tolist() for x in calls]
    assert f(*calls[0]).tolist() == before[0]
    w[(3, 5) if sparse else ...] *= 2
    b += 100
    table[1] += 1000
    assert f(*calls[0]).tolist() == before[0]
    assert f(*calls[1]).tolist() == function(*calls[1]).tolist()


@pytest.mark.parametrize("dtype", ["f32", "f64", "f16", "bf16", "i64", "u8"])
@pytest.mark.parametrize(
    "method",
    [
        lambda x: x != 0,
        lambda x: (x > 1) & ~(x >= 3) | (x == 0),
        lambda x: x.astype(np.float32),
        lambda x: x.astype("i4"),
        lambda x: np.array([x.T.astype(np.float64).strides, x[:, None, ::-1].swapaxes(0, 2).astype("i2").strides[::2]]),
        lambda x: x.T.astype(np.float32),
        lambda x: x.astype(bool).sum(0),
        lambda x: x.sum(),
        lambda x: x.mean(1, keepdims=True),
        lambda x: x.max(0),
        lambda x: x.argmin(),
        lambda x: x[None].squeeze(),
        lambda x: x.T.flatten(),
        lambda x: x.T.ravel(),
        lambda x: 2 - x,
        lambda x: np.broadcast_to(x, (2, 2, 3)),
        lambda x: x * 0.1,
        lambda x: x // 2 + x % 2,
        lambda x: x + np.ones(3),
        lambda x: np.float32(3) * x,
        lambda x: abs(-x),
        lambda x: (x > 0).all(1),
        lambda x: np.split(x, 3, 1),
        lambda x: x @ x.T,
        lambda x: np.moveaxis(np.expand_dims(x, 0), 0, 2),
        lambda x: x[0, 1] + 1,
        lambda x: isinstance(x, np.ndarray),
        lambda x: x.view(f"u{x.itemsize}"),
        lambda x: x == 0.1,
        lambda x: x / 4,
    ],
)
def test_methods_and_operators_mean_what_they_do_on_arrays(method, dtype):
    x = np.array([[0, 1, 2], [3, 4, 5]]).astype(DTYPES.get(dtype) or f"{dtype[0]}{int(dtype[1:]) // 8}")
    assert described(replayed(method)(x)) == described(method(x))


@scenario
def test_assignment_and_scalars_that_are_copies(prepare):
    def f(x, positions):
        first, position = x[0, 0], positions[0] + 1
        x[0], x[1, 1:], x[1, 0] = x[1] * 2, x[1, :-1], 9
        positions += 1
        first += 1
        return first, ops.write_slice(x * 1, x[:1, :1], (0, position)), position

    x, positions = np.arange(6.0).reshape(3, 2).T, np.array([0])
    yield prepare(f)(x, positions), x, positions


def test_a_plan_keeps_nothing_alive():
    class Model:
        @replayed
        def __call__(self, x):
            return ops.linear(x, self.w)

    model, x = Model(), new(2, 300)
    model.w = new(300, 300)
    references = [weakref.ref(y) for y in (model, model.w, x, model(x))]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


W = new(8, 2)


@replayed(fuse=False, memory_budget=4096)
def decorated(x, gain=2):
    return ops.relu(ops.linear(x, W)) * gain


class Owner:
    def __init__(self):
        self.w, self.forward = W.copy(), replayed(self.layer)

    def layer(self, x):
        return ops.linear(x, self.w)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_function_can_be_copied(copier):
    partial = replayed(functools.partial(ops.linear, w=ops.pack(W)), table=default_table())
    for f in (decorated, partial, Owner().forward, replayed(ops.neg)):
        assert_same_bits(f(ONE), copier(f)(ONE))
    assert [step.op for step in copier(decorated).plan(ONE).steps] == ["linear", "relu", "mul"]


@posix
def test_a_child_forked_during_a_trace_works():
    program = """
        import os, threading, numpy as np, fuelcpu
        inside, forked, parent = threading.Event(), threading.Event(), os.getpid()
        wait = lambda: inside.set() or forked.wait(30)

        @fuelcpu.compile(pure=True)
        def f(x):
            if len(x) == 1:
                wait()
            return fuelcpu.ops.neg(x)

        thread = threading.Thread(target=f, args=[np.ones(1)])
        thread.start()
        inside.wait(30)
        if not (child := os.fork()):
            results = []
            other = threading.Thread(target=lambda: results.append(fuelcpu.ops.neg(f(np.ones(2)))))
            other.start(), other.join(30)
            os._exit(int(results[0].tolist() != [1, 1]))
        forked.set(), thread.join()
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program) == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.measures_memory
def test_memory_follows_the_largest_plan():
    program = """
        import numpy as np, fuelcpu
        from fuelcpu import ops
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) >> 8
        w, x = np.ones((2048, 2048), np.float32), np.ones((512, 2048), np.float32)

        @fuelcpu.compile(pure=True)
        def f(x):
            made = ops.linear(x[:1], ops.pack(w)) + ops.linear(x[:1], w * 2)
            y = ops.softmax(ops.softmax(ops.softmax(x) + np.ones_like(w[: len(x)])))
            return ops.sum(y) + ops.sum(made + ops.linear(x[:1], w))

        for rows in range(512, 504, -1):
            f(x[:rows])
        before = resident()
        for rows in range(504, 464, -1):
            f(x[:rows])
        print(resident() - before)
    """
    assert int(run_python(program)) < 32
